"""The run folder: writing it, and reading it safely. Needs no JAX."""
