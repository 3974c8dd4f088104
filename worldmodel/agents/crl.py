"""Contrastive RL (Eysenbach et al., 2022): an action is as good as its energy f(φ(s, a), ψ(g)) with the goal."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from environments.task import Task
from worldmodel.agents.contract import AgentState
from worldmodel.agents.soft import SoftAgent
from worldmodel.config.options.model_free import CRLOptions
from worldmodel.maths import contrastive
from worldmodel.maths.pytrees import Hyper, Metrics, Params
from worldmodel.maths.replicas import from_all_replicas
from worldmodel.networks.layers import MLP
from worldmodel.networks.observations import flatten
from worldmodel.replay.goals import FutureGoals, goal_of
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows
from worldmodel.runtime.expectations import scalar_function

# FlatNCE is 1 whatever the logits, so the loss with the same gradient is logged in its place.
_LOGGED_AS = {"flatnce": "infonce", "flatnce_backward": "infonce_backward"}


class CRL(SoftAgent):
    def __init__(self, options: CRLOptions, task: Task) -> None:
        self.goal = goal_of(task, "agent.kind: crl")
        super().__init__(options, options.network, task)
        self.encoder = MLP(options.network, options.repr_dim)
        self.sampler = FutureGoals(options.batch_size, self.goal)
        if options.energy in contrastive.DISTANCES and options.loss in ("binary", "sppo"):
            message = (
                f"the {options.loss} loss wants positive energies for true pairs, which {options.energy} never gives"
            )
            warnings.warn(message, stacklevel=2)

    def init_critic(self, key: Array, obs: Array, action: Array) -> Params:
        sa_key, g_key = jax.random.split(key)
        return {
            "state_action": self.encoder.init(sa_key, self.goal.state(obs), action),
            "goal": self.encoder.init(g_key, self.goal.commanded(obs)),
        }

    def update(self, state: AgentState, batch: Transition, updates: Array, key: Array) -> tuple[AgentState, Metrics]:
        alpha_key, goal_key, actor_key = jax.random.split(key, 3)
        (params, hyper, _), rows = state, as_rows(batch)
        obs, action = flatten(rows.obs), self.actions.to_unit(rows.action)  # the sampler put in a future goal

        goals, swapped = self.goal.commanded(obs), jax.random.uniform(goal_key, (len(obs), 1)) < hyper["random_goals"]
        actor_obs = self.goal.replaced(obs, jnp.where(swapped, jnp.roll(goals, 1, axis=0), goals))

        def value(action: Array) -> Array:
            phi, psi = self.represent(params["critic"], obs, action)
            return jax.vmap(self._energy())(phi, jnp.where(swapped, jnp.roll(psi, 1, axis=0), psi))

        losses = {
            "alpha": lambda alpha: self.alpha_loss(alpha, params["actor"], hyper, obs, alpha_key),
            "critic": lambda critic: self.critic_loss(critic, hyper, obs, action),
            "actor": lambda actor: self.actor.loss(actor, self.alpha(params), actor_obs, value, actor_key),
        }
        return self.descend(state, losses)

    def critic_loss(self, critic: Params, hyper: Hyper, obs: Array, action: Array) -> tuple[Array, Metrics]:
        phi, psi = from_all_replicas(self.represent(critic, obs, action))  # a split run keeps all its negatives
        logits = contrastive.all_pairs(self._energy(), phi, psi)
        l2_penalty = hyper["l2_penalty"] * (jnp.square(phi).mean() + jnp.square(psi).mean())
        rows = contrastive.row_logsumexp(logits, self.options.resubs)
        penalties = hyper["logsumexp_penalty"] * jnp.square(rows).mean() + l2_penalty
        loss = logged = self._function("loss", contrastive.losses(self.options.resubs), logits.shape)(logits)
        if name := _LOGGED_AS.get(str(self.options.loss)):
            logged = contrastive.losses(resubs=False)[name](logits)

        metrics = contrastive.logit_metrics(logits) | {"critic_loss": logged + penalties, "l2_penalty": l2_penalty}
        for name, representation in (("sa", phi), ("g", psi)):
            norms = jnp.linalg.norm(representation, axis=1)
            metrics |= {f"{name}_repr_mean": norms.mean(), f"{name}_repr_std": norms.std()}
        return loss + penalties, metrics

    def represent(self, critic: Params, obs: Array, action: Array) -> tuple[Array, Array]:
        """φ(s, a) and ψ(g), each [B, D]."""
        phi = self.encoder(critic["state_action"], self.goal.state(obs), action)
        return phi, self.encoder(critic["goal"], self.goal.commanded(obs))

    def _energy(self) -> contrastive.Energy:
        return self._function("energy", contrastive.ENERGIES, (self.options.repr_dim,), (self.options.repr_dim,))

    def _function(self, option: str, built_in: Mapping[str, Any], *shapes: tuple[int, ...]) -> Callable[..., Array]:
        """The chosen energy or loss. Only an update looks it up, so playing a stored run imports no user's code."""
        chosen = getattr(self.options, option)
        return built_in.get(str(chosen)) or scalar_function(f"agent.{option}", chosen, *shapes)
