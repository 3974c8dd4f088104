"""What the model-free agents share: continuous actions, an actor and a critic, and no memory."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from environments.task import Task
from worldmodel.agents.contract import Agent, AgentState
from worldmodel.agents.normaliser import Normaliser
from worldmodel.config.options.networks import NetworkOptions
from worldmodel.maths.pytrees import Hyper, Params
from worldmodel.networks.actions import ActionScale, continuous_actions, within_bounds
from worldmodel.networks.layers import MLP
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


class Critics:
    """K separately initialised Q networks."""

    def __init__(self, options: NetworkOptions, count: int) -> None:
        self._network = MLP(options, 1)
        self._count = count

    def init(self, key: Array, obs: Array, action: Array) -> Params:
        keys = jax.random.split(key, self._count)
        return {f"q{number}": self._network.init(key, obs, action) for number, key in enumerate(keys)}

    def __call__(self, params: Params, obs: Array, action: Array) -> Array:
        """[K, B]."""
        return jnp.stack([self._network(params[f"q{number}"], obs, action)[:, 0] for number in range(self._count)])
