"""The simulator itself as a model, started from the simulator states stored in replay."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from environments.batch import TaskBatch
from environments.task import TaskState, select
from worldmodel.models.base import ImaginingModel, flatten
from worldmodel.networks.actions import within_bounds
from worldmodel.networks.mlp import Params
from worldmodel.replay.ring import Transition


class Simulated(NamedTuple):
    """A state, with the result of the step that led to it."""

    task: TaskState
    obs: Array
    reward: Array
    terminated: Array


class PerfectModel(ImaginingModel):
    def extras(self, state: TaskState) -> TaskState:
        return state

    def starts(self, params: Params, rows: Transition, key: Array) -> Simulated:
        zeros = jnp.zeros_like(rows.reward)
        return Simulated(rows.extras, flatten(rows.obs), zeros, zeros.astype(bool))

    def step(self, params: Params, state: Simulated, action: Array, key: Array) -> Simulated:
        action = within_bounds(self.task.action_space, action)
        outcome = TaskBatch(self.task, len(action)).step(key, state.task, action)
        following = Simulated(outcome.state, flatten(outcome.obs), outcome.reward, outcome.terminated)
        # Past its end a simulator may return anything, even NaN, so the rollout stays where it ended.
        return select(state.terminated, state._replace(reward=jnp.zeros_like(state.reward)), following)

    def outcomes(
        self, params: Params, states: Simulated, actions: Array, next_states: Simulated
    ) -> tuple[Array, Array]:
        return next_states.reward, 1.0 - next_states.terminated

    def features(self, state: Simulated) -> Array:
        return state.obs
