"""What SAC and contrastive RL share: a squashed Gaussian policy, its temperature α, and how an update is applied."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from environments.task import Task
from worldmodel.agents.continuous import ContinuousAgent
from worldmodel.agents.contract import AgentState
from worldmodel.config.options.model_free import SoftAgentOptions
from worldmodel.config.options.networks import NetworkOptions
from worldmodel.maths.pytrees import Hyper, Metrics, Params
from worldmodel.models.contract import TimeStep
from worldmodel.networks.actor_and_critics import SquashedActor
from worldmodel.networks.optimiser import init_optimiser


class SoftAgent(ContinuousAgent, ABC):
    """Its parameters are `actor`, `critic` and `alpha` (log α)."""

    def __init__(self, options: SoftAgentOptions, actor_network: NetworkOptions, task: Task) -> None:
        super().__init__(options, task)
        self.actor = SquashedActor(actor_network, self.actions.size)

    @abstractmethod
    def init_critic(self, key: Array, obs: Array, action: Array) -> Params: ...

    def init(self, key: Array, hyper: Hyper) -> AgentState:
        actor_key, critic_key = jax.random.split(key)
        obs, action = jnp.zeros((1, self.inputs.size)), jnp.zeros((1, self.actions.size))
        params = {"actor": self.actor.init(actor_key, obs), "critic": self.init_critic(critic_key, obs, action)}
        params |= {} if self.options.disable_entropy else {"alpha": {"log": jnp.zeros(())}}
        optimisers = {name: init_optimiser(part, self.options.optimiser) for name, part in params.items()}
        return AgentState(params | self.inputs.init(), hyper, optimisers)

    def act(self, state: AgentState, carry: None, timestep: TimeStep, key: Array, explore: bool) -> tuple[None, Array]:
        obs, noisy = self.inputs(state.params, timestep.obs), explore or not self.options.eval_greedy
        return None, self.for_environment(self.actor.sample(state.params["actor"], obs, key, noisy)[0])

    def alpha(self, params: Params) -> Array | float:
        return jnp.exp(params["alpha"]["log"]) if "alpha" in params else 0.0

    def alpha_loss(self, alpha: Params, actor: Params, hyper: Hyper, obs: Array, key: Array) -> tuple[Array, Metrics]:
        return self.actor.temperature_loss(
            alpha, -self.actor.sample(actor, obs, key)[1].mean(), hyper["target_entropy"]
        )

    def descend(self, state: AgentState, losses: dict[str, Callable[[Params], Any]]) -> tuple[AgentState, Metrics]:
        """A step for each part on its own loss. Every loss sees the other parts as they were before."""
        before = state.params
        metrics: Metrics = {}
        for part in filter(before.__contains__, losses):
            gradients, found = jax.grad(losses[part], has_aux=True)(before[part])
            state, metrics = self.stepped(state, part, gradients), metrics | found
        return state, metrics
