"""DQN on the transitions of a rollout, real or imagined."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from environments.task import Task
from worldmodel.config.options.learners import DQNOptions
from worldmodel.learners.contract import RealSteps
from worldmodel.maths.distributions import sample_categorical
from worldmodel.maths.returns import q_learning_targets, survival_weights, value_of
from worldmodel.models.base import without_first, without_last
from worldmodel.models.contract import Metrics, Rollout
from worldmodel.networks.actions import discrete_actions
from worldmodel.networks.conv import ConvMLP, grid_of
from worldmodel.networks.layers import Network, Params
from worldmodel.networks.mlp import MLP
from worldmodel.networks.one_hot import Features
from worldmodel.networks.optimiser import Hyper, init_optimiser, optimiser_step


class DQNState(NamedTuple):
    target: Params | None  # None where Q is its own target
    optimiser: optax.OptState


class DQN:
    Options = DQNOptions

    def __init__(self, options: DQNOptions, task: Task) -> None:
        self.options = options
        self.episodic = task.episodic
        self.num_actions = discrete_actions(task.action_space, "agent.learner: dqn", instead="actor_critic").n
        self.q: Network = MLP(options.network, self.num_actions)
        if options.encoder == "conv":
            self.q = ConvMLP(options.network, grid_of(task.obs_spec.shape, "agent.learner.encoder"), self.num_actions)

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
        """The squared TD error of all H × B steps, each weighted by the chance that its episode still runs."""
        following = without_first(rollout.features)
        targets = q_learning_targets(
            rollout.rewards,
            hyper["gamma"] * rollout.continuations,
            next_q=self.q(target["q"], following),
            choosing_q=self.q(params["q"], following) if self.options.double else None,
        )
        chosen = value_of(self.q(params["q"], without_last(rollout.features)), rollout.actions)
        weights = survival_weights(rollout.continuations) if self.episodic else 1.0
        loss = jnp.mean(weights * jnp.square(chosen - jax.lax.stop_gradient(targets)))
        return loss, {"q_loss": loss, "q_mean": chosen[0].mean()}
