"""What the model-based agent needs of a learner."""

from typing import Any, NamedTuple, Protocol

from jax import Array

from environments.spaces.masks import first_legal
from worldmodel.compatibility import offering
from worldmodel.maths.pytrees import Hyper, Metrics, Params, PyTree
from worldmodel.models.contract import Rollout
from worldmodel.networks.one_hot import Features
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows


class RealSteps(NamedTuple):
    rewards: Array  # [B, K]
    terminated: Array  # [B, K]
    truncated: Array  # [B, K]
    next_features: Features  # [B × K, F], from before any reset
    windows: Any = None  # the same rows as a `Transition` [B, K, ...], with features in place of observations

    @staticmethod
    def of(windows: Transition) -> "RealSteps":
        next_features = as_rows(windows).next_obs
        return RealSteps(windows.reward, windows.terminated, windows.truncated, next_features, windows=windows)


class Learner(Protocol):
    """It sees only features, and never sends a gradient into the model.

    `act`, `value` and `logits` may add an argument `action_mask`: [..., A], or None if the task has no masks.
    """

    def init(self, key: Array, features: Features) -> tuple[Params, PyTree]:
        """The parameters that acting needs, and the state that only training does."""

    def initial_state(self, params: Params) -> PyTree:
        """The training state that goes with parameters which `init_from` loads."""

    def act(self, params: Params, hyper: Hyper, features: Features, key: Array, explore: bool) -> Array:
        """Actions [B, ...] for features [B, F]. Continuous ones are clipped by whatever takes them."""

    def value(self, params: Params, features: Features) -> Array:
        """The expected discounted return, [...]. Only planners and dreams ask for it."""

    def logits(self, params: Params, hyper: Hyper, features: Features) -> Array:
        """The exploring policy's logits over discrete actions, [B, A]. Only planners ask for them."""

    def update(
        self, params: Params, state: PyTree, hyper: Hyper, rollout: Rollout, updates: Array, real: RealSteps
    ) -> tuple[Params, PyTree, Metrics]:
        """One step, after `updates` earlier ones.

        A learner that adds an argument `key` is given a fresh one. One that adds `replay` is given real windows
        [B, L, ...], with features in place of observations. One that has a method `on_rows(params, rows)` sees each
        new real row once, with None for its observations unless they are the features.
        """


def legal_actions(
    learner: Learner, params: Params, hyper: Hyper, features: Features, key: Array, explore: bool, mask: Array | None
) -> Array:
    """`learner.act`. One that knows nothing of masks has each illegal choice made the first legal one."""
    return first_legal(offering(learner.act, action_mask=mask)(params, hyper, features, key, explore), mask)
