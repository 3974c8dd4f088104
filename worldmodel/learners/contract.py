"""What the model-based agent needs of a learner."""

from typing import Any, NamedTuple, Protocol

from jax import Array

from worldmodel.models.contract import Metrics, Rollout
from worldmodel.networks.layers import Params
from worldmodel.networks.one_hot import Features
from worldmodel.networks.optimiser import Hyper


class RealSteps(NamedTuple):
    """What really followed a rollout's starts, which are the last K rows of B windows."""

    rewards: Array  # [B, K]
    terminated: Array  # [B, K]
    truncated: Array  # [B, K]
    next_features: Features  # [B × K, F], from before any reset


class Learner(Protocol):
    """It sees only features, and never sends a gradient into the model."""

    def init(self, key: Array, features: Features) -> tuple[Params, Any]:
        """The parameters that acting needs, and the state that only training does."""

    def initial_state(self, params: Params) -> Any:
        """That state, for parameters that `init_from` loads."""

    def act(self, params: Params, hyper: Hyper, features: Features, key: Array, explore: bool) -> Array:
        """Actions [B, ...] for features [B, F]. Continuous ones are clipped by whatever takes them."""

    def value(self, params: Params, features: Features) -> Array:
        """The expected discounted return, [...]. Only planners and dreams ask for it."""

    def logits(self, params: Params, hyper: Hyper, features: Features) -> Array:
        """Of the exploring policy over discrete actions, [B, A]. Only planners ask for it."""

    def update(
        self, params: Params, state: Any, hyper: Hyper, rollout: Rollout, updates: Array, real: RealSteps
    ) -> tuple[Params, Any, Metrics]:
        """One step, after `updates` earlier ones."""
