"""Contrastive RL (Eysenbach et al., 2022): an action is as good as its energy f(φ(s, a), ψ(g)) with the goal."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from environments.task import Task
from worldmodel.agents.continuous import ContinuousAgent
from worldmodel.agents.contract import AgentState
from worldmodel.config.options.model_free import CRLOptions
from worldmodel.maths import contrastive
from worldmodel.maths.pytrees import Hyper, Metrics, Params
from worldmodel.maths.replicas import from_all_replicas
from worldmodel.models.contract import TimeStep
from worldmodel.networks.actor_and_critics import SquashedActor, alpha_of
from worldmodel.networks.layers import MLP
from worldmodel.networks.observations import flatten
from worldmodel.networks.optimiser import init_optimiser
from worldmodel.replay.goals import FutureGoals, goal_of
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows
from worldmodel.runtime.user_code import scalar_function

# FlatNCE is 1 whatever the logits, so the loss with the same gradient is logged in its place.
_LOGGED_AS = {"flatnce": "infonce", "flatnce_backward": "infonce_backward"}


class CRL(ContinuousAgent):
    def __init__(self, options: CRLOptions, task: Task) -> None:
        self.goal = goal_of(task, "agent.kind: crl")
        super().__init__(options, task)
        self.actor = SquashedActor(options.network, self.actions.size)
        self.encoder = MLP(options.network, options.repr_dim)
        self.sampler = FutureGoals(options.batch_size, self.goal)
        if options.energy in contrastive.DISTANCES and options.loss in ("binary", "sppo"):
            message = (
                f"the {options.loss} loss wants positive energies for true pairs, which {options.energy} never gives"
            )
            warnings.warn(message, stacklevel=2)

    def init(self, key: Array, hyper: Hyper) -> AgentState:
        actor_key, critic_key = jax.random.split(key)
        sa_key, g_key = jax.random.split(critic_key)
        obs, action = jnp.zeros((1, self.inputs.size)), jnp.zeros((1, self.actions.size))
        critic = {
            "state_action": self.encoder.init(sa_key, self.goal.state(obs), action),
            "goal": self.encoder.init(g_key, self.goal.commanded(obs)),
        }
        params = {"actor": self.actor.init(actor_key, obs), "critic": critic}
        if not self.options.disable_entropy:
            params["alpha"] = {"log": jnp.zeros(())}
        optimisers = {name: init_optimiser(part, self.options.optimiser) for name, part in params.items()}
        return AgentState(params, hyper, optimisers)

    def act(self, state: AgentState, carry: None, timestep: TimeStep, key: Array, explore: bool) -> tuple[None, Array]:
        noisy = explore or not self.options.eval_greedy
        action, _ = self.actor.sample(state.params["actor"], flatten(timestep.obs), key, noisy)
        return None, self.for_environment(action)

    def update(self, state: AgentState, batch: Transition, updates: Array, key: Array) -> tuple[AgentState, Metrics]:
        alpha_key, goal_key, actor_key = jax.random.split(key, 3)
        (params, hyper, _), rows = state, as_rows(batch)
        obs, action = flatten(rows.obs), self.actions.to_unit(rows.action)  # the sampler put in a future goal

        goals, swapped = self.goal.commanded(obs), jax.random.uniform(goal_key, (len(obs), 1)) < hyper["random_goals"]
        actor_obs = self.goal.replaced(obs, jnp.where(swapped, jnp.roll(goals, 1, axis=0), goals))

        def value(action: Array) -> Array:
            phi, psi = self.represent(params["critic"], obs, action)
            return jax.vmap(self._energy())(phi, jnp.where(swapped, jnp.roll(psi, 1, axis=0), psi))

        # Every loss sees the other parts as they were before the update.
        state, metrics = self.descend(state, "critic", lambda critic: self.critic_loss(critic, hyper, obs, action))
        loss = partial(self.actor.loss, alpha=alpha_of(params), obs=actor_obs, value=value, key=actor_key)
        state, actor_metrics = self.descend(state, "actor", loss)
        if "alpha" not in params:
            return state, metrics | actor_metrics
        entropy = -self.actor.sample(params["actor"], obs, alpha_key)[1].mean()
        loss = partial(self.actor.temperature_loss, entropy=entropy, target=hyper["target_entropy"])
        state, alpha_metrics = self.descend(state, "alpha", loss)
        return state, metrics | actor_metrics | alpha_metrics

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
