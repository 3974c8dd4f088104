"""DQN (Mnih et al., 2015) on the transitions of a rollout, real or imagined, as Young et al. (2022) train it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from environments.task import Task
from worldmodel.config.options.learners import DQNOptions
from worldmodel.learners.contract import RealSteps
from worldmodel.maths.distributions import sample_categorical
from worldmodel.maths.pytrees import Hyper, Metrics, Params, without_first, without_last
from worldmodel.maths.returns import survival_weights, value_of
from worldmodel.models.contract import Rollout
from worldmodel.networks.actions import discrete_actions
from worldmodel.networks.observations import encoder
from worldmodel.networks.one_hot import Features
from worldmodel.networks.optimiser import init_optimiser, optimiser_step


class DQNState(NamedTuple):
    target: Params | None  # None where Q is its own target
    optimiser: optax.OptState


class DQN:
    Options = DQNOptions

    def __init__(self, options: DQNOptions, task: Task) -> None:
        self.options = options
        self.episodic = task.episodic
        self.num_actions = discrete_actions(task.action_space, "agent.learner: dqn", instead="actor_critic").n
        self.q = encoder("agent.learner.encoder", options.encoder, options.network, task, self.num_actions)

    def init(self, key: Array, features: Features) -> tuple[Params, DQNState]:
        params = {"q": self.q.init(key, features)}
        return params, self.initial_state(params)

    def initial_state(self, params: Params) -> DQNState:
        target = jax.tree.map(jnp.copy, params) if self.options.use_target else None
        return DQNState(target, init_optimiser(params, self.options.optimiser))

    def act(self, params: Params, hyper: Hyper, features: Features, key: Array, explore: bool) -> Array:
        if explore:
            return sample_categorical(key, self.logits(params, hyper, features))
        return self.q(params["q"], features).argmax(axis=-1).astype(jnp.int32)

    def logits(self, params: Params, hyper: Hyper, features: Features) -> Array:
        q = self.q(params["q"], features)
        if self.options.exploration == "softmax":
            return q / hyper["temperature"]
        greedy = jax.nn.one_hot(q.argmax(axis=-1), self.num_actions)
        return jnp.log(jnp.maximum(hyper["epsilon"] / self.num_actions + (1 - hyper["epsilon"]) * greedy, 1e-30))

    def value(self, params: Params, features: Features) -> Array:
        return self.q(params["q"], features).max(axis=-1)

    def update(
        self,
        params: Params,
        state: DQNState,
        hyper: Hyper,
        rollout: Rollout,
        updates: Array,
        real: RealSteps | None = None,
    ) -> tuple[Params, DQNState, Metrics]:
        target = state.target
        if target is not None:
            target = jax.lax.cond(updates % self.options.target_period == 0, lambda: params, lambda: state.target)
        gradients, metrics = jax.grad(self.loss, has_aux=True)(params, target or params, hyper, rollout)
        params, optimiser = optimiser_step(params, state.optimiser, gradients, hyper, self.options.optimiser)
        return params, DQNState(target, optimiser), metrics

    def loss(self, params: Params, target: Params, hyper: Hyper, rollout: Rollout) -> tuple[Array, Metrics]:
        """The mean over all H × B steps of wₜ · (Q(sₜ, aₜ) − sg(rₜ + γ · cₜ · maxₐ Q_target(sₜ₊₁, a)))².

        On an episodic task, wₜ = c₀ ⋯ cₜ₋₁ is the chance that the episode still runs. Otherwise it is 1.
        """
        next_features = without_first(rollout.features)
        targets = q_learning_targets(
            rollout.rewards,
            hyper["gamma"] * rollout.continuations,
            next_q=self.q(target["q"], next_features),
            choosing_q=self.q(params["q"], next_features) if self.options.double else None,
        )
        chosen = value_of(self.q(params["q"], without_last(rollout.features)), rollout.actions)
        weights = survival_weights(rollout.continuations) if self.episodic else 1.0
        loss = jnp.mean(weights * jnp.square(chosen - jax.lax.stop_gradient(targets)))
        return loss, {"q_loss": loss, "q_mean": chosen[0].mean()}


def q_learning_targets(reward: Array, discount: Array, next_q: Array, choosing_q: Array | None = None) -> Array:
    """r + discount · max Q(s′): [H, B], from Q [H, B, A]. Double DQN takes the argmax of `choosing_q`."""
    next_value = next_q.max(axis=-1) if choosing_q is None else value_of(next_q, choosing_q.argmax(axis=-1))
    return reward + discount * next_value
