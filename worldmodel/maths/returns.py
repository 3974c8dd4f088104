"""Targets and weights along rollouts of H steps from B starts."""

import jax.numpy as jnp
from jax import Array


def survival_weights(continuation: Array) -> Array:
    """The chance that the episode still runs at each step: 1, c₀, c₀c₁, … [H, B] to [H, B]."""
    return jnp.cumprod(jnp.concatenate([jnp.ones_like(continuation[:1]), continuation[:-1]]), axis=0)


def value_of(q: Array, action: Array) -> Array:
    """Q [..., A] at `action` [...]."""
    chosen = action[..., None] == jnp.arange(q.shape[-1]).reshape((1,) * action.ndim + (-1,))
    return jnp.where(chosen, q, 0).sum(axis=-1)


def q_learning_targets(reward: Array, discount: Array, next_q: Array, choosing_q: Array | None = None) -> Array:
    """r + discount · max Q(s′): [H, B], from Q [H, B, A]. Double DQN takes the argmax of `choosing_q`."""
    next_value = next_q.max(axis=-1) if choosing_q is None else value_of(next_q, choosing_q.argmax(axis=-1))
    return reward + discount * next_value
