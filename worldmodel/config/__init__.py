"""The schema, reading, the paper's flat format, and presets. Needs no JAX."""
