"""What the model-based agent needs of a learner."""

from typing import Any, Protocol

from jax import Array

from worldmodel.models.contract import Metrics, Rollout
from worldmodel.networks.mlp import Params
from worldmodel.networks.one_hot import Features
from worldmodel.networks.optimiser import Hyper


class Learner(Protocol):
    """It sees only features, and never sends a gradient into the model."""

    def init(self, key: Array, features: Features) -> tuple[Params, Any]:
        """The parameters that acting needs, and the state that only training does."""

    def act(self, params: Params, hyper: Hyper, features: Features, key: Array, explore: bool) -> Array:
        """Actions [B, ...] for features [B, F]."""

    def update(
        self, params: Params, state: Any, hyper: Hyper, rollout: Rollout, updates: Array
    ) -> tuple[Params, Any, Metrics]:
        """One step, after `updates` earlier ones."""
