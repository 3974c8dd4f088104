"""The two models that are not learned: the simulator itself, and experience replay."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from environments.batch import select
from environments.task import Task, TaskState
from worldmodel.config.options.models import PerfectModelOptions
from worldmodel.errors import InputError
from worldmodel.maths.pytrees import Params
from worldmodel.models.contract import ImaginingModel, Model, TimeStep
from worldmodel.models.rollouts import Rollout
from worldmodel.networks.actions import within_bounds
from worldmodel.networks.observations import flatten
from worldmodel.networks.one_hot import Features
from worldmodel.replay.ring import Transition


class Simulated(NamedTuple):
    """A state, with the result of the step that led to it."""

    task: TaskState
    obs: Array
    reward: Array
    terminated: Array


class PerfectModel(ImaginingModel):
    """It starts from the simulator's states, which replay stores."""

    def __init__(self, options: PerfectModelOptions, task: Task) -> None:
        if task.on_host:
            raise InputError(
                "agent.model.kind: perfect must store and restart the simulator's states, "
                "which a Gymnasium environment keeps to itself"
            )
        super().__init__(options, task)

    def extras(self, state: TaskState) -> TaskState:
        return state

    def starts(self, params: Params, rows: Transition, key: Array) -> Simulated:
        zeros = jnp.zeros_like(rows.reward)
        return Simulated(rows.extras, flatten(rows.obs), zeros, zeros.astype(bool))

    def present_state(self, carry: None, features: Features, timestep: TimeStep) -> Simulated:
        if timestep.extras is None:
            raise InputError(
                "a planner in the perfect model needs the simulator's state, not only an observation; "
                'use evaluate_run, or the learner alone: load_policy(..., overrides={"agent.planner": None})'
            )
        return Simulated(timestep.extras, flatten(timestep.obs), jnp.zeros(len(timestep.obs)), timestep.first & False)

    def step(self, params: Params, state: Simulated, action: Array, key: Array) -> Simulated:
        action = within_bounds(self.task.action_space, action)
        outcome = self.task.batch(len(action)).step(key, state.task, action)
        next_state = Simulated(outcome.state, flatten(outcome.obs), outcome.reward, outcome.terminated)
        # Past its end a simulator may return anything, even NaN, so the rollout stays where it ended.
        return select(state.terminated, state._replace(reward=jnp.zeros_like(state.reward)), next_state)

    def outcomes(
        self, params: Params, states: Simulated, actions: Array, next_states: Simulated
    ) -> tuple[Array, Array]:
        return next_states.reward, 1.0 - next_states.terminated

    def features(self, state: Simulated) -> Array:
        return state.obs


class ReplayModel(Model):
    """Its state is a stored row, and its only rollout the real step that followed."""

    def starts(self, params: Params, rows: Transition, key: Array) -> Transition:
        return rows._replace(obs=flatten(rows.obs), next_obs=flatten(rows.next_obs))

    def features(self, state: Transition) -> Array:
        return state.obs

    def rollout(self, params: Params, starts: Transition, *_: Any) -> Rollout:
        return Rollout.of(starts)
