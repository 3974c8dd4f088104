"""What models share: the defaults of one without memory, and the scan that imagines."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from environments.task import Task, TaskState, zero_action
from worldmodel.models.contract import Percept, Policy, Rollout
from worldmodel.networks.actions import action_input
from worldmodel.networks.layers import Params
from worldmodel.networks.one_hot import Features, dense
from worldmodel.replay.ring import Transition


def flatten(obs: Array) -> Array:
    """[B, ...] to float32 [B, O]."""
    return obs.reshape(len(obs), -1).astype(jnp.float32)


class BasicModel:
    """No memory, no parameters, and the flat observation as features, unless a subclass says otherwise."""

    def __init__(self, options: Any, task: Task) -> None:
        self.options = options
        self.task = task
        self.obs_size = math.prod(task.obs_spec.shape)

    def init(self, key: Array) -> dict[str, Params]:
        return {}

    def initial_carry(self, num_envs: int) -> Any:
        return None

    def observe(self, params: Params, carry: Any, percept: Percept, key: Array) -> tuple[Any, Features]:
        return carry, self.encode(params, percept.obs, key)

    def encode(self, params: Params, obs: Array, key: Array) -> Features:
        return flatten(obs)

    def extras(self, state: TaskState) -> Any:
        return None

    def on_rows(self, params: Params, rows: Transition) -> Params:
        return params

    def follow(self, params: Params, windows: Transition, key: Array) -> Transition:
        return windows

    def starts(self, params: Params, rows: Transition, key: Array) -> Any:
        return self.encode(params, rows.obs, key)

    def arrivals(self, params: Params, rows: Transition, key: Array) -> Features:
        return self.encode(params, rows.next_obs, key)


class ImaginingModel(BasicModel, ABC):
    """A model that can be stepped under any action, and so rolled out under any policy."""

    knows_terminal_obs = True

    @abstractmethod
    def step(self, params: Params, state: Any, action: Array, key: Array) -> Any:
        """The next state [B, ...]."""

    @abstractmethod
    def outcomes(self, params: Params, states: Any, actions: Array, next_states: Any) -> tuple[Array, Array]:
        """Rewards and continuations of steps with any leading axes."""

    def features(self, state: Any) -> Features:
        return state

    def present_state(self, carry: Any, features: Features, percept: Percept) -> Any:
        """Where a planner starts, given what `observe` has just returned."""
        return features

    def decode(self, params: Params, features: Features) -> Array:
        """The expected observation, flat: [..., O]."""
        return dense(features)

    def rollout(self, params: Params, starts: Any, policy: Policy, horizon: int, key: Array) -> Rollout:
        return self._unroll(params, starts, lambda _, key, features: policy(key, features), horizon, key)

    def imagine(self, params: Params, starts: Any, actions: Array, key: Array) -> Rollout:
        """A rollout under given actions [H, B, ...]."""
        return self._unroll(params, starts, lambda step, *_: actions[step], len(actions), key)

    def action_input(self, action: Array) -> Features:
        return action_input(self.task.action_space, action)

    def no_action(self) -> Array:
        """[1, ...], for initialising networks."""
        return zero_action(self.task.action_space)[None]

    def _unroll(
        self, params: Params, starts: Any, choose: Callable[[Array, Array, Features], Array], horizon: int, key: Array
    ) -> Rollout:
        def advance(state: Any, inputs: tuple[Array, Array]) -> tuple[Any, Any]:
            step, keys = inputs
            action = choose(step, keys[0], self.features(state))
            following = self.step(params, state, action, keys[1])
            return following, (action, following)

        inputs = jnp.arange(horizon), jax.random.split(key, (horizon, 2))
        _, (actions, next_states) = jax.lax.scan(advance, starts, inputs)
        states = jax.tree.map(lambda first, rest: jnp.concatenate([first[None], rest]), starts, next_states)
        # Nothing in the scan needs the outcomes, so their networks run once on all H × B rows.
        rewards, continuations = self.outcomes(params, without_last(states), actions, next_states)
        return Rollout(self.features(states), actions, rewards, continuations)


def without_last(sequence: Any) -> Any:
    return jax.tree.map(lambda x: x[:-1], sequence)


def without_first(sequence: Any) -> Any:
    return jax.tree.map(lambda x: x[1:], sequence)
