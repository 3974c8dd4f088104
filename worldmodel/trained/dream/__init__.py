"""Imagined beside real: what a stored model has learned."""
