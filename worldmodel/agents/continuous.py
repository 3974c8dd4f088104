"""What the model-free agents share: continuous actions, an actor and a critic, and no memory."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from environments.task import Task
from worldmodel.agents.contract import Agent, AgentState
from worldmodel.maths.moments import no_moments, update_moments
from worldmodel.maths.pytrees import Hyper, Params
from worldmodel.models.contract import STATISTICS
from worldmodel.networks.actions import ActionScale, continuous_actions, within_bounds
from worldmodel.networks.images import TRUNK, TRUNK_UNITS, Trunk, images_of, scaled
from worldmodel.networks.observations import flatten
from worldmodel.networks.optimiser import optimiser_step
from worldmodel.replay.ring import Transition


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

    def stepped(self, state: AgentState, part: str, gradients: Params) -> AgentState:
        """The state after `part` of the parameters has taken an optimiser step, at the step size `{part}_lr`."""
        hyper: Hyper = state.hyper | {"lr": state.hyper[f"{part}_lr"]}
        params, optimiser = optimiser_step(
            state.params[part], state.training[part], gradients, hyper, self.options.optimiser
        )
        return AgentState(state.params | {part: params}, state.hyper, state.training | {part: optimiser})


class Normaliser:
    """Flattens observations, and with `normalize_states` scales them by a dataset's statistics, or by running ones.

    With an image encoder, it gives that one's features.
    """

    def __init__(self, options: Any, task: Task) -> None:
        self.enabled = getattr(options, "normalize_states", False)
        self.size = math.prod(task.obs_spec.shape)
        self._images = images_of(task, "agent.encoder") if getattr(options, "encoder", None) == "image" else None
        self._trunk = Trunk(options.image, self._images) if self._images else None
        self.size, self._obs_size = TRUNK_UNITS if self._trunk else self.size, self.size
        self._goal = task.goal if getattr(options, "her", None) else None

    def init(self) -> dict[str, Params]:
        return {STATISTICS: no_moments(self.size) | {"frozen": jnp.zeros(())}} if self.enabled else {}

    def init_encoder(self, key: Array) -> Params:
        """To be kept among the critics' parameters, as their loss trains it."""
        if not self._trunk:
            return {}
        return {TRUNK: self._trunk.init(jax.random.fold_in(key, 2), jnp.zeros((1, self._obs_size)))}

    def __call__(self, params: Params, obs: Array) -> Array:
        """[B, ...] to [B, size]."""
        if self._trunk and self._images:
            return self._trunk(params["critic"][TRUNK], scaled(self._images, flatten(obs)))
        if not self.enabled:
            return flatten(obs)
        moments = params[STATISTICS]
        deviation = jnp.sqrt(jnp.maximum(moments["variance"], 0))
        scale = jnp.where(moments["frozen"], deviation + 1e-3, jnp.clip(deviation, 1e-6, 1e6))
        # An entry that has never changed, beyond rounding, has no scale yet; its first change stays as it is.
        varies = deviation > jnp.maximum(1e-6 * jnp.abs(moments["mean"]), 1e-9)
        return (flatten(obs) - moments["mean"][None]) / jnp.where(varies, scale, 1)[None]

    def on_rows(self, state: AgentState, rows: Transition, freeze: bool = False) -> AgentState:
        if not self.enabled:
            return state
        obs, goal, moments = flatten(rows.obs), self._goal, state.params[STATISTICS]
        if goal:  # hindsight will ask the networks for achieved goals as well
            obs = jnp.concatenate([obs, goal.replaced(obs, goal.achieved(flatten(rows.next_obs)))])
        counted = moments["frozen"] == 0
        moments = update_moments(moments, obs, counted) | {"frozen": jnp.maximum(moments["frozen"], freeze)}
        return state._replace(params=state.params | {STATISTICS: moments})
