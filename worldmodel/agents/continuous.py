"""What the model-free agents share: continuous actions, an actor and a critic, and no memory."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from environments.task import Task
from worldmodel.agents.contract import Agent, AgentState
from worldmodel.maths.pytrees import Metrics, Params
from worldmodel.maths.scales import Scale, deviation, no_moments, update_moments
from worldmodel.models.statistics import STATISTICS
from worldmodel.networks.actions import ActionScale, continuous_actions, within_bounds
from worldmodel.networks.observations import flatten
from worldmodel.networks.optimiser import descend
from worldmodel.replay.ring import Transition

DATASET_PADDING = 1e-3  # added to a dataset's deviations, as ReBRAC does


class ContinuousAgent(Agent):
    """Its networks see actions in [−1, 1]."""

    def __init__(self, options: Any, task: Task) -> None:
        super().__init__(options, task)
        self.actions = ActionScale(continuous_actions(task.action_space, f"agent.kind: {options.kind}", "model_based"))
        self.inputs = Normaliser(options, task)

    def on_rows(self, state: AgentState, rows: Transition) -> AgentState:
        return self.inputs.on_rows(state, rows)

    def on_dataset(self, state: AgentState, rows: Transition) -> AgentState:
        return self.inputs.on_rows(state, rows, freeze=True)

    def for_environment(self, unit_action: Array) -> Array:
        return within_bounds(self.task.action_space, self.actions.from_unit(unit_action))

    def descend(self, state: AgentState, part: str, loss: Callable[[Params], Any]) -> tuple[AgentState, Metrics]:
        params, hyper, training = state
        params, training, metrics, _ = descend(part, loss, params, training, hyper, self.options.optimiser)
        return AgentState(params, hyper, training), metrics


class Normaliser:
    """Flattens observations, and with `normalize_states` scales them by a dataset's statistics, or by running ones."""

    def __init__(self, options: Any, task: Task) -> None:
        self.enabled = getattr(options, "normalize_states", False)
        self.size = math.prod(task.obs_spec.shape)
        self._goal = task.goal if getattr(options, "her", None) else None

    def init(self) -> dict[str, Params]:
        return {STATISTICS: no_moments(self.size) | {"frozen": jnp.zeros(())}} if self.enabled else {}

    def __call__(self, params: Params, obs: Array) -> Array:
        """[B, ...] to [B, size]."""
        if not self.enabled:
            return flatten(obs)
        moments = params[STATISTICS]
        rounding = jnp.maximum(1e-6 * jnp.abs(moments["mean"]), 1e-9)
        padding = DATASET_PADDING * moments["frozen"]
        return Scale(moments["mean"], deviation(moments) + padding, rounding + padding).standardised(flatten(obs))

    def on_rows(self, state: AgentState, rows: Transition, freeze: bool = False) -> AgentState:
        if not self.enabled:
            return state
        obs, goal, moments = flatten(rows.obs), self._goal, state.params[STATISTICS]
        if goal:  # hindsight will ask the networks for achieved goals as well
            obs = jnp.concatenate([obs, goal.replaced(obs, goal.achieved(flatten(rows.next_obs)))])
        counted = moments["frozen"] == 0
        moments = update_moments(moments, obs, counted) | {"frozen": jnp.maximum(moments["frozen"], freeze)}
        return state._replace(params=state.params | {STATISTICS: moments})
