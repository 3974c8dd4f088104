"""Haiku modules, and their optimiser."""
