"""Tasks for reinforcement learning as pure functions. Importing this package does not import JAX."""

from environments.contract import Box, Discrete, EnvError, Environment, MultiBinary, MultiDiscrete, Step
from environments.goal import Goal

__all__ = ["Box", "Discrete", "EnvError", "Environment", "Goal", "MultiBinary", "MultiDiscrete", "Step"]
