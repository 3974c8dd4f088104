"""What the model-based agent gives a learner, and needs of it. A learner sees features, never observations."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from environments.task import Task
from worldmodel.maths.pytrees import Hyper, Metrics, Params, PyTree
from worldmodel.models.rollouts import Policy, Rollout
from worldmodel.networks.one_hot import Features
from worldmodel.replay.ring import Transition


class Experience(NamedTuple):
    """What one step of a learner learns from. Its windows hold features in place of observations."""

    rollout: Rollout  # of the exploring policy as it was when the update began, from each row of `starts` in turn
    starts: Transition  # real windows [B, K, ...]
    real: Transition  # `agent.real_batch_size` fresh windows, or else `starts`
    # (policy, key) to a new rollout, which `jax.grad` can pass through. None if there is no model but replay.
    imagine: Callable[[Policy, Array], Rollout] | None = None


class Learner(ABC):
    """Masks [..., A] say which actions are legal. They are None if the task has none.

    Four methods are optional:
        value(params, features, action_mask): the expected discounted return [...], for planners and dreams.
        logits(params, hyper, features, action_mask): those of the exploring policy [B, A], for tree search.
        initial_state(params): the training state that goes with parameters which `init_from` loads.
        feature_loss(params, state, hyper, experience, features): what `agent.value_gradient` trains the model on.
    """

    def __init__(self, options: Any, task: Task) -> None:
        self.options = options
        self.task = task

    @abstractmethod
    def init(self, key: Array, features: Features) -> tuple[Params, PyTree]:
        """The parameters that acting needs, and the state that only training does."""

    @abstractmethod
    def act(
        self, params: Params, hyper: Hyper, features: Features, key: Array, explore: bool, action_mask: Array | None
    ) -> Array:
        """Actions [B, ...] for features [B, F]. Whatever takes them clips them, and replaces illegal ones."""

    @abstractmethod
    def update(
        self, params: Params, state: PyTree, hyper: Hyper, experience: Experience, updates: Array, key: Array
    ) -> tuple[Params, PyTree, Metrics]:
        """One step, after `updates` earlier ones."""

    def on_rows(self, params: Params, rows: Transition) -> Params:
        """See new real rows [E, ...] once. Their observations are None, unless they are the features."""
        return params
