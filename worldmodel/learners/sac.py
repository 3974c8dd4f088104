"""Soft actor-critic (Haarnoja et al., 2018) on real and imagined rows, as in MBPO (Janner et al., 2019).

An imagined step's target is a λ-return along the rest of its rollout (Feinberg et al., 2018). With `through_model`,
the actor ascends such a return by its gradient through the model (Heess et al., 2015; Amos et al., 2021).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from environments.task import Task
from worldmodel.config.options.learners import SACLearnerOptions
from worldmodel.learners.contract import Experience
from worldmodel.learners.off_policy import OffPolicyLearner, networks_of
from worldmodel.maths.pytrees import Hyper, Metrics, Params, indexed
from worldmodel.maths.returns import lambda_returns, survival_weights
from worldmodel.models.rollouts import Drawn, Rollout
from worldmodel.networks.actions import ActionScale, continuous_actions
from worldmodel.networks.actor_and_critics import Critics, SquashedActor, alpha_of
from worldmodel.networks.images import TRUNK, Trunk
from worldmodel.networks.one_hot import Features, dense
from worldmodel.networks.optimiser import Descent, descend, init_optimiser
from worldmodel.replay.samplers import as_rows

Optimisers = dict[str, optax.OptState]


class SACState(NamedTuple):
    target: Params  # of the critics
    optimisers: Optimisers


class Rows(NamedTuple):
    """What the critics learn from, each [N, ...]."""

    inputs: Array
    actions: Array  # in [−1, 1]
    targets: Array
    weights: Array


class SAC(OffPolicyLearner):
    Options = SACLearnerOptions
    acting_network = "actor"
    first_alpha: float | None = 0.01  # None drops the entropy bonus
    centres_entropy = True

    def __init__(self, options: SACLearnerOptions, task: Task) -> None:
        super().__init__(options, task)
        self.actions = ActionScale(continuous_actions(task.action_space, "agent.learner: sac", instead="dqn"))
        self.actor = SquashedActor(options.network, self.actions.size, output_scale=0.01)
        self.critics = Critics(options.network, options.num_critics, output_scale=0.1)
        self.trunk = Trunk(options.image, self.images) if self.images else None

    def init(self, key: Array, features: Features) -> tuple[Params, SACState]:
        actor_key, critic_key, trunk_key = jax.random.split(key, 3)
        inputs = dense(self.blank_inputs(features))
        trunk = {TRUNK: self.trunk.init(trunk_key, inputs)} if self.trunk else {}
        inputs = self._embedded(trunk, inputs)
        networks = {
            "actor": self.actor.init(actor_key, inputs),
            "critic": self.critics.init(critic_key, inputs, jnp.zeros((len(inputs), self.actions.size))) | trunk,
        }
        if self.first_alpha:
            networks["alpha"] = {"log": jnp.full((), math.log(self.first_alpha), jnp.float32)}
        params = self.with_own_parts(networks, features)
        return params, self.initial_state(params)

    def initial_state(self, params: Params) -> SACState:
        optimisers = {name: init_optimiser(part, self.options.optimiser) for name, part in networks_of(params).items()}
        return SACState(jax.tree.map(jnp.copy, params["critic"]), optimisers)

    def act(
        self, params: Params, hyper: Hyper, features: Features, key: Array, explore: bool, action_mask: Any = None
    ) -> Array:
        inputs = self._embedded(params["critic"], self.scaled_inputs(params, features))
        return self.actions.from_unit(self.actor.sample(self.acting_params(params, explore), inputs, key, explore)[0])

    def value(self, params: Params, features: Features, action_mask: Any = None) -> Array:
        inputs = self._embedded(params["critic"], self.scaled_inputs(params, features))
        rows = inputs.reshape(-1, inputs.shape[-1])
        mode, _ = self.actor.sample(params["actor"], rows, jax.random.key(0), noisy=False)
        values = self.critics(params["critic"], rows, mode).mean(axis=0)
        return values.reshape(inputs.shape[:-1]) * self.value_unit(params)

    def update(
        self, params: Params, state: SACState, hyper: Hyper, experience: Experience, updates: Array, key: Array
    ) -> tuple[Params, SACState, Metrics]:
        """A step for the critics and one for the actor, and then one for α."""
        step = partial(descend, hyper=hyper, options=self.options.optimiser)
        learn = self._through_model if self.options.through_model and experience.imagine else self._through_critics
        params, optimisers, metrics = learn(step, params, state, hyper, experience, key)

        if "alpha" in params:
            loss = partial(
                self.actor.temperature_loss, entropy=metrics["actor_entropy"], target=hyper["target_entropy"]
            )
            params, optimisers, found, _ = step("alpha", loss, params, optimisers)
            metrics |= found

        metrics["q_mean"] *= self.value_unit(params)
        target = optax.incremental_update(params["critic"], state.target, hyper["tau"])
        return self.with_average(params, updates), SACState(target, optimisers), metrics

    def _through_critics(
        self,
        step: Callable[..., Descent],
        params: Params,
        state: SACState,
        hyper: Hyper,
        experience: Experience,
        key: Array,
    ) -> tuple[Params, Optimisers, Metrics]:
        """The critics learn from the given rollout, and then the actor from the new critics."""
        batches = self.scaled_batches(params, hyper, experience)
        actor_key, *keys = jax.random.split(key, len(batches) + 1)
        rows = _joined([self.rows_of(params, state.target, hyper, *pair) for pair in zip(batches, keys, strict=True)])
        embedded = rows._replace(inputs=self._embedded(params["critic"], rows.inputs))
        inputs, _, _, weights = indexed(embedded, np.s_[:: self.options.actor_stride])

        params, optimisers, metrics, _ = step("critic", partial(self.critic_loss, rows=rows), params, state.optimisers)

        q = partial(self._q, params["critic"], hyper, inputs)
        loss = partial(self.actor.loss, alpha=alpha_of(params), obs=inputs, value=q, key=actor_key, weights=weights)
        params, optimisers, found, _ = step("actor", loss, params, optimisers)
        return params, optimisers, metrics | found

    def _through_model(
        self,
        step: Callable[..., Descent],
        params: Params,
        state: SACState,
        hyper: Hyper,
        experience: Experience,
        key: Array,
    ) -> tuple[Params, Optimisers, Metrics]:
        """The actor learns from a rollout of its own, and then the critics from the same one."""
        actor_key, real_key = jax.random.split(key)
        real = [
            self.rows_of(params, state.target, hyper, x, real_key) for x in self.real_batches(params, hyper, experience)
        ]

        def actor_loss(actor: Params) -> tuple[Array, tuple[Metrics, Rows]]:
            return self.imagined_loss(params | {"actor": actor}, state.target, hyper, experience.imagine, actor_key)

        params, optimisers, (metrics, imagined), _ = step("actor", actor_loss, params, state.optimisers)

        critic_loss = partial(self.critic_loss, rows=_joined([imagined, *real]))
        params, optimisers, found, _ = step("critic", critic_loss, params, optimisers)
        return params, optimisers, metrics | found

    def imagined_loss(
        self, params: Params, target: Params, hyper: Hyper, imagine: Any, key: Array
    ) -> tuple[Array, tuple[Metrics, Rows]]:
        """The mean over starts of α · log π(a₀ | s₀) − (1 − λ) · Q_target(s₀, a₀) − λ · R₀, and the critics' rows.

        R is the λ-return of `rows_of`, along a rollout whose every action and state depends on the actor's parameters.
        Each λ is scaled by the trust in its step. With no trust at all, this is the loss of plain SAC.
        """

        def policy(key: Array, features: Features) -> Drawn:
            inputs = self._embedded(params["critic"], self.scaled_inputs(params, features))
            action, log_probability = self.actor.sample(params["actor"], inputs, key)
            return Drawn(self.actions.from_unit(action), log_probability)

        rollout_key, last_key = jax.random.split(key)
        unscaled = imagine(policy, rollout_key)
        last = policy(last_key, indexed(unscaled.features, -1))
        rollout = self.scaled_rollout(params, unscaled)
        inputs = dense(rollout.features)
        actions = self.actions.to_unit(jnp.concatenate([rollout.actions, last.actions[None]]))
        log_probabilities = jnp.concatenate([rollout.log_probabilities, last.log_probabilities[None]])

        flat_inputs, flat_actions = as_rows((inputs, actions))
        values = self._q(target, hyper, self._embedded(params["critic"], flat_inputs), flat_actions)
        values = values.reshape(log_probabilities.shape)
        returns = self._returns(params, hyper, rollout, values[1:], log_probabilities[1:])
        share = self.options.rollout_lambda * rollout.trust[0]
        loss = jnp.mean(alpha_of(params) * log_probabilities[0] - (1 - share) * values[0] - share * returns[0])

        metrics = {"actor_loss": loss, "actor_entropy": -rollout.log_probabilities.mean()} | rollout.metrics()
        return loss, (metrics, Rows(inputs[0], actions[0], returns[0], rollout.trust[0]))

    def rows_of(self, params: Params, target: Params, hyper: Hyper, rollout: Rollout, key: Array) -> Rows:
        """All H × B steps, with the targets Rₜ = rₜ + γcₜ · (hₜ₊₁ + (1 − λ) · Q_target(sₜ₊₁, a) + λ · Rₜ₊₁).

        a is drawn afresh, and h = −α · (log π(a | s) + target entropy). That is 0 on average, so values stay
        returns, and entropy is no reason to keep an episode going or to end it. Without `centres_entropy`,
        as in the agent `sac`, h = −α · log π(a | s).
        """
        features, shape = dense(rollout.features), rollout.rewards.shape
        inputs, next_inputs = as_rows((features[:-1], features[1:]))
        next_inputs = self._embedded(params["critic"], next_inputs)
        action, log_probability = self.actor.sample(params["actor"], next_inputs, key)
        next_values = self._q(target, hyper, next_inputs, action)
        returns = self._returns(params, hyper, rollout, next_values.reshape(shape), log_probability.reshape(shape))
        taken = jnp.clip(self.actions.to_unit(rollout.actions), -1, 1).reshape(action.shape)
        return Rows(inputs, taken, returns.ravel(), rollout.weighted(survival_weights(rollout.continuations)).ravel())

    def _returns(
        self, params: Params, hyper: Hyper, rollout: Rollout, next_values: Array, next_log_probabilities: Array
    ) -> Array:
        """[H, B], given those [H, B] of the action that follows each step."""
        discounts, surprise = hyper["gamma"] * rollout.continuations, -next_log_probabilities
        if self.centres_entropy:
            surprise -= hyper["target_entropy"] * self.actions.size
        rewards = rollout.rewards + discounts * alpha_of(params) * surprise
        return lambda_returns(rewards, discounts, next_values, rollout.lambdas(self.options.rollout_lambda))

    def critic_loss(self, critic: Params, rows: Rows) -> tuple[Array, Metrics]:
        q = self.critics(critic, self._embedded(critic, rows.inputs), rows.actions)
        loss = 0.5 * jnp.mean(rows.weights[None] * jnp.square(q - rows.targets[None]))
        return loss, {"critic_loss": loss, "q_mean": q.mean()}

    def _embedded(self, critic: Params, inputs: Features) -> Array:
        return self.trunk(critic[TRUNK], dense(inputs)) if self.trunk else dense(inputs)

    def _q(self, critic: Params, hyper: Hyper, inputs: Array, action: Array) -> Array:
        q = self.critics(critic, inputs, action)
        return (1 - hyper["pessimism"]) * q.mean(axis=0) + hyper["pessimism"] * q.min(axis=0)


def _joined(parts: list[Rows]) -> Rows:
    return jax.tree.map(lambda *each: jnp.concatenate(each), *parts)
