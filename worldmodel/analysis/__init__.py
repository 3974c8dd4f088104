"""Statistics, tables and plots. Needs no JAX."""
