"""Controlling a plant from its fitted model, and estimating beforehand how well that will go."""
