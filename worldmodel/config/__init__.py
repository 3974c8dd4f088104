"""Configs: what they can say, how they are loaded, and how they are described. Needs no JAX."""
