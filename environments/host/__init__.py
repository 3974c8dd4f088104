"""Ordinary Python environments. Only `task` imports JAX."""
