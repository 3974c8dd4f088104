"""What SAC and contrastive RL share: a squashed Gaussian policy, its temperature α, and how an update is applied."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from environments import Box
from environments.task import Task, TaskState
from worldmodel.agents.contract import AgentState
from worldmodel.config.networks import NetworkOptions
from worldmodel.config.soft_agents import SoftAgentOptions
from worldmodel.errors import InputError
from worldmodel.maths.distributions import squashed_gaussian
from worldmodel.models.base import flatten
from worldmodel.models.contract import Metrics, Percept
from worldmodel.networks.actions import ActionScale, within_bounds
from worldmodel.networks.mlp import MLP, Params
from worldmodel.networks.optimiser import Hyper, init_optimiser, optimiser_step
from worldmodel.replay.ring import Transition


class SoftAgent(ABC):
    """Its parameters are `actor`, `critic` and `alpha` (log α). Its networks see actions in [−1, 1]."""

    def __init__(self, options: SoftAgentOptions, actor_network: NetworkOptions, task: Task) -> None:
        if not isinstance(task.action_space, Box):
            raise InputError(
                f"agent.kind: {options.kind} needs continuous actions, and this environment's are discrete; "
                "use model_based"
            )
        self.options: Any = options
        self.task = task
        self.obs_size = math.prod(task.obs_spec.shape)
        self.actions = ActionScale(task.action_space)
        self.actor = MLP(actor_network, 2 * self.actions.size)

    @abstractmethod
    def init_critic(self, key: Array, obs: Array, action: Array) -> Params: ...

    def init(self, key: Array, hyper: Hyper) -> AgentState:
        actor_key, critic_key = jax.random.split(key)
        obs, action = jnp.zeros((1, self.obs_size)), jnp.zeros((1, self.actions.size))
        params = {"actor": self.actor.init(actor_key, obs), "critic": self.init_critic(critic_key, obs, action)}
        params |= {} if self.options.disable_entropy else {"alpha": {"log": jnp.zeros(())}}
        return AgentState(
            params, hyper, {name: init_optimiser(x, self.options.optimiser) for name, x in params.items()}
        )

    def initial_carry(self, num_envs: int) -> None:
        return None

    def extras(self, simulator: TaskState) -> None:
        return None

    def on_rows(self, state: AgentState, rows: Transition) -> AgentState:
        return state

    def inputs(self, params: Params, obs: Array) -> Array:
        """Observations [B, ...] as the networks take them, [B, O]."""
        return flatten(obs)

    def act(self, state: AgentState, carry: None, percept: Percept, key: Array, explore: bool) -> tuple[None, Array]:
        output = self.actor(state.params["actor"], self.inputs(state.params, percept.obs))
        noise = jax.random.normal(key, (len(output), self.actions.size)) * (explore or not self.options.eval_greedy)
        return None, within_bounds(self.task.action_space, self.actions.from_unit(squashed_gaussian(output, noise)[0]))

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
        params, hyper, training = dict(state.params), state.hyper, dict(state.training)
        metrics: Metrics = {}
        for name in filter(params.__contains__, losses):
            gradients, found = jax.grad(losses[name], has_aux=True)(state.params[name])
            params[name], training[name] = optimiser_step(
                params[name], training[name], gradients, hyper | {"lr": hyper[f"{name}_lr"]}, self.options.optimiser
            )
            metrics |= found
        return AgentState(params, hyper, training), metrics
