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
from worldmodel.maths.distributions import squashed_gaussian
from worldmodel.maths.pytrees import Hyper, Metrics, Params
from worldmodel.models.contract import TimeStep
from worldmodel.networks.layers import MLP
from worldmodel.networks.optimiser import init_optimiser


class SoftAgent(ContinuousAgent, ABC):
    """Its parameters are `actor`, `critic` and `alpha` (log α)."""

    def __init__(self, options: SoftAgentOptions, actor_network: NetworkOptions, task: Task) -> None:
        super().__init__(options, task)
        self.actor = MLP(actor_network, 2 * self.actions.size, edac_limit=0.001)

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
        output = self.actor(state.params["actor"], self.inputs(state.params, timestep.obs))
        noise = jax.random.normal(key, (len(output), self.actions.size)) * (explore or not self.options.eval_greedy)
        return None, self.for_environment(squashed_gaussian(output, noise)[0])

    def sample(self, actor: Params, obs: Array, key: Array) -> tuple[Array, Array]:
        """Actions [B, A] through which a gradient passes, and their log-probabilities [B]."""
        return squashed_gaussian(self.actor(actor, obs), jax.random.normal(key, (len(obs), self.actions.size)))

    def alpha(self, params: Params) -> Array | float:
        return jnp.exp(params["alpha"]["log"]) if "alpha" in params else 0.0

    def actor_loss(
        self, actor: Params, alpha: Array | float, obs: Array, value: Callable[[Array], Array], key: Array
    ) -> tuple[Array, Metrics]:
        """`value` scores actions [B, A]."""
        action, log_probability = self.sample(actor, obs, key)
        loss = jnp.mean(alpha * log_probability - value(action))
        return loss, {"actor_loss": loss, "actor_entropy": -log_probability.mean()}

    def alpha_loss(self, alpha: Params, actor: Params, hyper: Hyper, obs: Array, key: Array) -> tuple[Array, Metrics]:
        surplus = -self.sample(actor, obs, key)[1].mean() - hyper["target_entropy"] * self.actions.size
        loss = jnp.exp(alpha["log"]) * surplus
        return loss, {"alpha_loss": loss, "alpha": jnp.exp(alpha["log"])}

    def descend(self, state: AgentState, losses: dict[str, Callable[[Params], Any]]) -> tuple[AgentState, Metrics]:
        """A step for each part on its own loss. Every loss sees the other parts as they were before."""
        before = state.params
        metrics: Metrics = {}
        for part in filter(before.__contains__, losses):
            gradients, found = jax.grad(losses[part], has_aux=True)(before[part])
            state, metrics = self.stepped(state, part, gradients), metrics | found
        return state, metrics
