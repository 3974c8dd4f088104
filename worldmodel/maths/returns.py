"""Targets and weights along rollouts of H steps from B starts."""

import jax
import jax.numpy as jnp
from jax import Array


def survival_weights(continuation: Array) -> Array:
    """The chance that the episode still runs at each step: 1, c₀, c₀c₁, … [H, B] to [H, B]."""
    return jnp.cumprod(jnp.concatenate([jnp.ones_like(continuation[:1]), continuation[:-1]]), axis=0)


def value_of(q: Array, action: Array) -> Array:
    """Q [..., A] at `action` [...]."""
    chosen = action[..., None] == jnp.arange(q.shape[-1]).reshape((1,) * action.ndim + (-1,))
    return jnp.where(chosen, q, 0).sum(axis=-1)


def lambda_returns(rewards: Array, discounts: Array, next_values: Array, lambdas: Array | float) -> Array:
    """Rₜ = rₜ + discountₜ·((1 − λₜ)·Vₜ₊₁ + λₜ·Rₜ₊₁), from R_H = V_H. All are [H, B]; λ may be a scalar."""

    def step_back(following: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        known, share = step
        return (value := known + share * following), value

    steps = rewards + discounts * (1 - lambdas) * next_values, discounts * lambdas
    return jax.lax.scan(step_back, next_values[-1], steps, reverse=True)[1]
