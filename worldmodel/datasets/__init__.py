"""Reading recorded transitions. Nothing here imports JAX."""
