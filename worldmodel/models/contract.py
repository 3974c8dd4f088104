"""What the model-based agent needs of a model."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from jax import Array

from environments import Box, Discrete
from environments.task import TaskState, zero_action
from worldmodel.networks.layers import Params
from worldmodel.networks.one_hot import Features
from worldmodel.networks.optimiser import Hyper
from worldmodel.replay.ring import Transition

Metrics = dict[str, Array]
Policy = Callable[[Array, Features], Array]  # (key, features [B, F]) to actions [B]

# The entry of a model's parameters that is kept by `on_rows`, not by the optimiser.
STATISTICS = "statistics"


class Percept(NamedTuple):
    """What E environments show an agent before it acts."""

    obs: Array  # [E, ...]
    last_action: Array  # [E, ...], meaningless where `first`
    first: Array  # [E], true at the start of an episode
    extras: Any = None  # what the agent stores of the simulator's state; None where that is not at hand

    @staticmethod
    def at_start(obs: Array, actions: Box | Discrete) -> "Percept":
        return Percept(obs, jnp.repeat(zero_action(actions)[None], len(obs), axis=0), jnp.ones(len(obs), bool))


class Rollout(NamedTuple):
    """H steps from B starts. Reward and continuation t belong to the step from features t to t + 1."""

    features: Features  # [H + 1, B, F]
    actions: Array  # [H, B, ...], as the policy drew them: continuous ones may lie outside their bounds
    rewards: Array  # [H, B]
    continuations: Array  # [H, B], the chance of not terminating


class Model(Protocol):
    def init(self, key: Array) -> dict[str, Params]: ...

    def initial_carry(self, num_envs: int) -> Any:
        """What the model remembers between real steps."""

    def observe(self, params: Params, carry: Any, percept: Percept, key: Array) -> tuple[Any, Features]:
        """The next carry, and the features [E, F] on which the learner acts."""

    def extras(self, state: TaskState) -> Any:
        """What to store with a row, given the simulator's state [E, ...] before its action."""

    def on_rows(self, params: Params, rows: Transition) -> Params:
        """Update the statistics with new real rows [E, ...]."""

    def follow(self, params: Params, windows: Transition, key: Array) -> Transition:
        """Real windows [B, L, ...], with whatever each row needs of its history put into `extras`."""

    def starts(self, params: Params, rows: Transition, key: Array) -> Any:
        """The states from which to roll out, one for each followed row [B, ...]."""

    def arrivals(self, params: Params, rows: Transition, key: Array) -> Features:
        """The features [B, F] after each followed row's next observation."""

    def rollout(self, params: Params, starts: Any, policy: Policy, horizon: int, key: Array) -> Rollout: ...


@runtime_checkable
class LearnedModel(Model, Protocol):
    def window_loss(
        self, params: Params, hyper: Hyper, windows: Transition, key: Array
    ) -> tuple[Array, tuple[Metrics, Transition]]:
        """The mean loss of real windows [B, L, ...], its terms, and the windows as it followed them."""

    def differentiable_states(self, params: Params, rows: Transition, key: Array) -> tuple[Array, Array, Array]:
        """For extra losses, each [B, F]: a followed row's state, its next one, and the model's guess at that."""
