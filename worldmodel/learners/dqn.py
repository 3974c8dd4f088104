"""DQN (Mnih et al., 2015) on the transitions of a rollout, real or imagined, as Young et al. (2022) train it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from environments.batch import select
from environments.spaces.masks import or_all
from environments.task import Task
from worldmodel.config.options.learners import DQNOptions
from worldmodel.learners.contract import Experience
from worldmodel.learners.off_policy import OffPolicyLearner, networks_of
from worldmodel.maths.distributions import sample_categorical
from worldmodel.maths.kernels import on_cpu
from worldmodel.maths.pytrees import Hyper, Metrics, Params, indexed, weighted_mean, without_first, without_last
from worldmodel.maths.returns import lambda_returns, survival_weights, value_of
from worldmodel.models.rollouts import Rollout
from worldmodel.networks.actions import discrete_actions, only_legal
from worldmodel.networks.layers import Network
from worldmodel.networks.observations import encoder
from worldmodel.networks.one_hot import Features
from worldmodel.networks.optimiser import descend, init_optimiser


class DQNState(NamedTuple):
    target: Params | None  # None where Q is its own target
    optimisers: dict[str, optax.OptState]


class Dueling:
    """Q = V + A − mean A (Wang et al., 2016), from a network whose first output is V."""

    def __init__(self, network: Network) -> None:
        self._network, self.init = network, network.init

    def __call__(self, params: Params, features: Features) -> Array:
        value, advantages = jnp.split(self._network(params, features), [1], axis=-1)
        return value + advantages - advantages.mean(axis=-1, keepdims=True)


class DQN(OffPolicyLearner):
    Options = DQNOptions
    acting_network = "q"

    def __init__(self, options: DQNOptions, task: Task) -> None:
        super().__init__(options, task)
        self.episodic = task.episodic
        self.num_actions = discrete_actions(task.action_space, "agent.learner: dqn", instead="sac or actor_critic").n
        outputs = self.num_actions + options.dueling
        network = encoder("agent.learner.encoder", options, options.network, task, outputs)
        self.q: Any = Dueling(network) if options.dueling else network

    def init(self, key: Array, features: Features) -> tuple[Params, DQNState]:
        params = self.with_own_parts({"q": self.q.init(key, self.blank_inputs(features))}, features)
        return params, self.initial_state(params)

    def initial_state(self, params: Params) -> DQNState:
        target = jax.tree.map(jnp.copy, networks_of(params)) if self.options.use_target else None
        return DQNState(target, {"q": init_optimiser(params["q"], self.options.optimiser)})

    def act(
        self, params: Params, hyper: Hyper, features: Features, key: Array, explore: bool, action_mask: Any = None
    ) -> Array:
        if explore:
            logits = self.logits(params, hyper, features, action_mask)
            return sample_categorical(key, only_legal(logits, action_mask))
        q = self.q(self.acting_params(params, explore), self.scaled_inputs(params, features))
        return only_legal(q, action_mask).argmax(axis=-1).astype(jnp.int32)

    def logits(self, params: Params, hyper: Hyper, features: Features, action_mask: Any = None) -> Array:
        q = self.q(params["q"], self.scaled_inputs(params, features))
        if self.options.exploration == "softmax":
            return only_legal(q / hyper["temperature"], action_mask)
        greedy = jax.nn.one_hot(only_legal(q, action_mask).argmax(axis=-1), self.num_actions)
        legal = self.num_actions if action_mask is None else or_all(action_mask).sum(axis=-1, keepdims=True)
        chances = hyper["epsilon"] / legal + (1 - hyper["epsilon"]) * greedy
        return only_legal(jnp.log(jnp.maximum(chances, 1e-30)), action_mask)

    def value(self, params: Params, features: Features, action_mask: Any = None) -> Array:
        q = self.q(params["q"], self.scaled_inputs(params, features))
        return only_legal(q, action_mask).max(axis=-1) * self.value_unit(params)

    def update(
        self, params: Params, state: DQNState, hyper: Hyper, experience: Experience, updates: Array, key: Array
    ) -> tuple[Params, DQNState, Metrics]:
        networks = networks_of(params)
        target = state.target and self._moved_target(networks, state.target, updates)
        batches = self.scaled_batches(params, hyper, experience)

        def mean_loss(q: Params) -> tuple[Array, Metrics]:
            """Every row counts the same, real or imagined."""
            losses = [self.loss({"q": q}, target or networks, hyper, batch) for batch in batches]
            return weighted_mean(losses, [batch.rewards.size for batch in batches])

        params, optimisers, metrics, _ = descend(
            "q", mean_loss, params, state.optimisers, hyper, self.options.optimiser
        )
        if "q_mean" in metrics:
            metrics["q_mean"] *= self.value_unit(params)
        return self.with_average(params, updates), DQNState(target, optimisers), metrics

    def _moved_target(self, networks: Params, target: Params, updates: Array) -> Params:
        tau, due = self.options.target_tau, updates % self.options.target_period == 0
        moved = networks if tau == 1 else optax.incremental_update(networks, target, tau)
        return jax.lax.cond(due, lambda: moved, lambda: target) if on_cpu() else select(due, moved, target)

    def loss(self, params: Params, target: Params, hyper: Hyper, rollout: Rollout) -> tuple[Array, Metrics]:
        """The mean over all H × B steps of wₜ · (Q(sₜ, aₜ) − sg(Rₜ))², with Rₜ = rₜ + γ · cₜ · maxₐ Q_target(sₜ₊₁, a).

        On an episodic task, wₜ = c₀ ⋯ cₜ₋₁ is the chance that the episode still runs. Otherwise it is 1.
        With `rollout_lambda`, Rₜ is Watkins's λ-return, which follows the rollout while its actions are greedy.
        Rₜ loses gap_increase · (maxₐ Q(sₜ, a) − Q(sₜ, aₜ)), which keeps the best policy (Bellemare et al., 2016).
        """
        options, discounts = self.options, hyper["gamma"] * rollout.continuations
        next_features, next_masks = without_first((rollout.features, rollout.action_masks))
        q = self.q(params["q"], without_last(rollout.features))
        next_q, choosing_q = only_legal(self.q(target["q"], next_features), next_masks), None
        if options.double:
            last_q = self.q(params["q"], indexed(rollout.features, np.s_[-1:]))
            choosing_q = only_legal(jnp.concatenate([q[1:], last_q]), next_masks)
        targets = q_learning_targets(rollout.rewards, discounts, next_q, choosing_q)
        if options.rollout_lambda and len(targets) > 1:
            greedy = (next_q if choosing_q is None else choosing_q).argmax(axis=-1)
            lambdas = rollout.lambdas(options.rollout_lambda) * (greedy == jnp.roll(rollout.actions, -1, axis=0))
            targets = lambda_returns(rollout.rewards, discounts, value_of(next_q, greedy), lambdas)
        chosen = value_of(q, rollout.actions)
        if options.gap_increase:
            best = only_legal(q, without_last(rollout.action_masks)).max(axis=-1)
            targets -= options.gap_increase * jnp.maximum(best - chosen, 0)
        weights = rollout.weighted(survival_weights(rollout.continuations) if self.episodic else jnp.ones_like(chosen))
        loss = jnp.mean(weights * jnp.square(chosen - jax.lax.stop_gradient(targets)))
        return loss, {"q_loss": loss, "q_mean": chosen[0].mean()}


def q_learning_targets(reward: Array, discount: Array, next_q: Array, choosing_q: Array | None = None) -> Array:
    """r + discount · max Q(s′): [H, B], from Q [H, B, A]. Double DQN takes the argmax of `choosing_q`."""
    next_value = next_q.max(axis=-1) if choosing_q is None else value_of(next_q, choosing_q.argmax(axis=-1))
    return reward + discount * next_value
