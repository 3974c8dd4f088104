"""Ordinary Python environments, stepped from inside a compiled loop. Only `task` imports JAX."""
