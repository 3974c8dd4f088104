"""The actor-critic of Hafner et al. (2023), "Mastering Diverse Domains through World Models" (DreamerV3).

λ-returns along imagined rollouts train a critic, and an actor by REINFORCE.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.lax import stop_gradient

from environments import Box, Discrete
from environments.task import Task
from worldmodel.config.options.learners import ActorCriticOptions
from worldmodel.errors import InputError
from worldmodel.learners.contract import Experience, Learner
from worldmodel.maths.distributions import (
    categorical_entropy,
    gaussian_entropy,
    gaussian_nll,
    mix_with_uniform,
    sample_categorical,
)
from worldmodel.maths.pytrees import Hyper, Metrics, Params, indexed
from worldmodel.maths.replicas import from_all_replicas
from worldmodel.maths.returns import lambda_returns, survival_weights, value_of
from worldmodel.models.rollouts import Rollout
from worldmodel.networks.actions import ActionScale, only_legal
from worldmodel.networks.heads import scalar_head
from worldmodel.networks.layers import MLP
from worldmodel.networks.one_hot import Features
from worldmodel.networks.optimiser import descend, init_optimiser
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows

DEFAULT_UNIMIX = 0.01


class ActorCriticState(NamedTuple):
    slow_critic: Params
    return_range: Array  # [2]: running 5th and 95th percentiles
    optimisers: dict[str, optax.OptState]


class Targets(NamedTuple):
    """Constants of both losses, each [H, B]."""

    returns: Array
    values: Array
    weights: Array
    replayed: Any = None  # [B]: the returns along the real rows


class ActorCritic(Learner):
    Options = ActorCriticOptions

    def __init__(self, options: ActorCriticOptions, task: Task) -> None:
        super().__init__(options, task)
        self.policy: SoftmaxPolicy | NormalPolicy
        if isinstance(space := task.action_space, Discrete):
            self.policy = SoftmaxPolicy(space.n, DEFAULT_UNIMIX if options.unimix is None else options.unimix)
        elif options.unimix:
            raise InputError("agent.learner.unimix: has no effect, as this environment's actions are continuous")
        else:
            self.policy = NormalPolicy(space)
        self.actor = MLP(options.network, self.policy.outputs, output_scale=0.01)
        self.critic = scalar_head(options.network, options.critic_head)

    def init(self, key: Array, features: Features) -> tuple[Params, ActorCriticState]:
        actor_key, critic_key = jax.random.split(key)
        params = {"actor": self.actor.init(actor_key, features), "critic": self.critic.init(critic_key, features)}
        return params, self.initial_state(params)

    def initial_state(self, params: Params) -> ActorCriticState:
        optimisers = {name: init_optimiser(part, self.options.optimiser) for name, part in params.items()}
        return ActorCriticState(jax.tree.map(jnp.copy, params["critic"]), jnp.zeros(2), optimisers)

    def act(
        self, params: Params, hyper: Hyper, features: Features, key: Array, explore: bool, action_mask: Any = None
    ) -> Array:
        policy, output = self._distribution(params["actor"], features, action_mask)
        return policy.mode(output) if self.options.eval_greedy and not explore else policy.sample(key, output)

    def logits(self, params: Params, hyper: Hyper, features: Features, action_mask: Any = None) -> Array:
        policy, output = self._distribution(params["actor"], features, action_mask)
        assert isinstance(policy, SoftmaxPolicy), "continuous actions have no logits"
        return mix_with_uniform(output, policy.unimix)

    def value(self, params: Params, features: Features, action_mask: Any = None) -> Array:
        return self._value(params["critic"], features)

    def update(
        self, params: Params, state: ActorCriticState, hyper: Hyper, experience: Experience, updates: Array, key: Array
    ) -> tuple[Params, ActorCriticState, Metrics]:
        step, rollout = partial(descend, hyper=hyper, options=self.options.optimiser), experience.rollout

        def critic_loss(critic: Params) -> tuple[Array, tuple[Targets, Metrics]]:
            return self.critic_loss(critic, state.slow_critic, hyper, rollout, experience.starts)

        params, optimisers, (targets, metrics), critic_norm = step("critic", critic_loss, params, state.optimisers)

        return_range = track_percentiles(state.return_range, from_all_replicas(targets.returns))
        scale = jnp.maximum(return_range[1] - return_range[0], 1) if self.options.return_norm else jnp.ones(())

        def actor_loss(actor: Params) -> tuple[Array, Metrics]:
            return self.actor_loss(actor, hyper, rollout, targets, scale)

        params, optimisers, actor_metrics, actor_norm = step("actor", actor_loss, params, optimisers)

        tau = jnp.where((updates + 1) % self.options.target_period == 0, hyper["tau"], 0)
        slow_critic = optax.incremental_update(params["critic"], state.slow_critic, tau)
        metrics |= actor_metrics | {"critic_grad_norm": critic_norm, "actor_grad_norm": actor_norm}
        return params, ActorCriticState(slow_critic, return_range, optimisers), metrics

    def critic_loss(
        self, critic: Params, slow_critic: Params, hyper: Hyper, rollout: Rollout, real: Transition
    ) -> tuple[Array, tuple[Targets, Metrics]]:
        """The mean of wₜ · L(sₜ, Rₜ) over imagined steps, plus replay_weight times the mean of L over real ones.

        L(s, R) = −log p(R | s) − slow_weight · log p(V_slow(s) | s). R is the λ-return, and wₜ = γc₀ ⋯ γcₜ₋₁.
        """
        output = self.critic(critic, rollout.features)
        slow_values = self._value(slow_critic, rollout.features)
        values = slow_values if self.options.slow_target else stop_gradient(self.critic.mean(output))

        discounts = hyper["gamma"] * rollout.continuations
        returns = lambda_returns(rollout.rewards, discounts, values[1:], rollout.lambdas(hyper["return_lambda"]))
        weights = rollout.weighted(survival_weights(discounts) if self.options.weighting else jnp.ones_like(discounts))
        pull = hyper["slow_weight"] * self.critic.loss(output, slow_values)
        # Slicing the losses, not the outputs, lets the mean and both losses share one softmax.
        losses = self.critic.loss(output, jnp.concatenate([returns, values[-1:]])) + pull
        imagined_loss = jnp.mean(weights * losses[:-1])

        values_after = self._value(slow_critic if self.options.slow_target else critic, as_rows(real).next_obs)
        replayed = replay_returns(real, stop_gradient(values_after), returns[0], hyper)
        replay_loss = jnp.mean(self.critic.loss(output[0], replayed) + pull[0])

        loss = imagined_loss + hyper["replay_weight"] * replay_loss
        metrics = {
            "critic_loss": loss,
            "critic_replay_loss": replay_loss,
            "value_mean": values[0].mean(),
            "rollout_weight": weights.mean(),
        }
        return loss, (Targets(returns, values[:-1], weights, replayed), metrics)

    def feature_loss(
        self, params: Params, state: ActorCriticState, hyper: Hyper, experience: Experience, features: Array
    ) -> Array:
        """The critic's weighted loss on the real rows, as a function of their features [B × K, F]."""
        critic, rollout = params["critic"], experience.rollout
        _, (targets, _) = self.critic_loss(critic, state.slow_critic, hyper, rollout, experience.starts)
        output = self.critic(critic, features)
        slow_values = self._value(state.slow_critic, indexed(rollout.features, 0))
        pull = hyper["slow_weight"] * self.critic.loss(output, slow_values)
        return hyper["replay_weight"] * jnp.mean(self.critic.loss(output, targets.replayed) + pull)

    def actor_loss(
        self, actor: Params, hyper: Hyper, rollout: Rollout, targets: Targets, scale: Array
    ) -> tuple[Array, Metrics]:
        """The mean of −wₜ · (log π(aₜ | sₜ) · (Rₜ − V(sₜ)) / scale + entropy_weight · H[π(· | sₜ)]).

        The scale is the running distance between the returns' 5th and 95th percentiles, and at least 1.
        """
        policy, output = self._distribution(actor, rollout.features, rollout.action_masks)
        output = output[:-1]  # slicing the features would copy them all
        advantages = (targets.returns - targets.values) / scale
        entropy = policy.entropy(output)
        objective = policy.log_probability(output, rollout.actions) * advantages + hyper["entropy_weight"] * entropy
        loss = -jnp.mean(targets.weights * objective)
        return loss, {"actor_loss": loss, "actor_entropy": entropy.mean(), "return_scale": scale}

    def _distribution(
        self, actor: Params, features: Features, mask: Array | None
    ) -> tuple["SoftmaxPolicy | NormalPolicy", Array]:
        """The actor's output, and what it stands for. Under a mask, the uniform share is mixed into the output."""
        output, policy = self.actor(actor, features), self.policy
        if mask is None or not isinstance(policy, SoftmaxPolicy):
            return policy, output
        mixed = mix_with_uniform(only_legal(output, mask), policy.unimix)
        return SoftmaxPolicy(policy.outputs, 0.0), only_legal(mixed, mask)

    def _value(self, critic: Params, features: Features) -> Array:
        return self.critic.mean(self.critic(critic, features))


def replay_returns(real: Transition, values_after: Array, imagined_returns: Array, hyper: Hyper) -> Array:
    """λ-returns along the real rows, which bootstrap from the return imagined from the next row.

    Where an episode or the window ends there is no next row, so they take the value of the state after the step.
    The windows are [B, K]. The other arguments and the result are [B × K], in the order of the starts.
    """
    windows = real.reward.shape
    ends = (real.terminated | real.truncated).at[:, -1].set(True)
    next_values = jnp.where(ends, values_after.reshape(windows), jnp.roll(imagined_returns.reshape(windows), -1, 1))
    steps = real.reward, hyper["gamma"] * ~real.terminated, next_values, hyper["return_lambda"] * ~ends
    return lambda_returns(*(x.T for x in steps)).T.ravel()


def track_percentiles(low_and_high: Array, returns: Array) -> Array:
    """Move [2] a hundredth of the way to the 5th and 95th percentiles of `returns`."""
    return low_and_high + 0.01 * (jnp.percentile(returns, jnp.array([5.0, 95.0])) - low_and_high)


class SoftmaxPolicy:
    """The distribution over discrete actions that an actor's output [..., outputs] stands for."""

    def __init__(self, num_actions: int, unimix: float) -> None:
        self.outputs = num_actions
        self.unimix = unimix

    def sample(self, key: Array, output: Array) -> Array:
        return sample_categorical(key, output, self.unimix)

    def mode(self, output: Array) -> Array:
        return output.argmax(axis=-1).astype(jnp.int32)

    def log_probability(self, output: Array, action: Array) -> Array:
        return value_of(jax.nn.log_softmax(mix_with_uniform(output, self.unimix)), action)

    def entropy(self, output: Array) -> Array:
        return categorical_entropy(mix_with_uniform(output, self.unimix))


class NormalPolicy:
    """Independent normals around a mean within the bounds. Samples are not clipped, so their density is exact."""

    def __init__(self, space: Box) -> None:
        self.scale = ActionScale(space)
        self.outputs = 2 * self.scale.size

    def sample(self, key: Array, output: Array) -> Array:
        mean, std = self.mean_and_std(output)
        return self.scale.from_unit(mean + std * jax.random.normal(key, mean.shape))

    def mode(self, output: Array) -> Array:
        return self.scale.from_unit(self.mean_and_std(output)[0])

    def log_probability(self, output: Array, action: Array) -> Array:
        return -gaussian_nll(*self.mean_and_std(output), self.scale.to_unit(action)).sum(axis=-1)

    def entropy(self, output: Array) -> Array:
        return gaussian_entropy(self.mean_and_std(output)[1]).sum(axis=-1)

    def mean_and_std(self, output: Array) -> tuple[Array, Array]:
        x, y = jnp.split(output, 2, axis=-1)
        return jnp.tanh(x), 0.1 + 0.9 * jax.nn.sigmoid(y + 2)
