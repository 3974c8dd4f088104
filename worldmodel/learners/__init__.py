"""Policies that learn from a model's rollouts."""
