"""Ways to act by searching a model."""
