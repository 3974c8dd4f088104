"""Likelihoods, divergences and samples. Classes lie on the last axis."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from worldmodel.maths.platform import on_cpu


def bernoulli_nll(logits: Array, target: Array) -> Array:
    """−log p(target), elementwise."""
    return jax.nn.softplus(logits) - logits * target


def gaussian_nll(mean: Array, std: Array | float, target: Array) -> Array:
    """−log p(target), elementwise."""
    return 0.5 * jnp.square((target - mean) / std) + jnp.log(std) + 0.5 * math.log(2 * math.pi)


def gaussian_kl(mean_q: Array, std_q: Array, mean_p: Array, std_p: Array) -> Array:
    """KL(q ‖ p), elementwise."""
    return jnp.log(std_p / std_q) + (std_q**2 + (mean_q - mean_p) ** 2) / (2 * std_p**2) - 0.5


def categorical_kl(logits_q: Array, logits_p: Array) -> Array:
    """KL(q ‖ p): [..., C] to [...]."""
    log_q, log_p = jax.nn.log_softmax(logits_q), jax.nn.log_softmax(logits_p)
    return jnp.sum(jnp.exp(log_q) * (log_q - log_p), axis=-1)


def sample_categorical(key: Array, logits: Array) -> Array:
    """Classes [...] for logits [..., C], from one uniform number each where Gumbel noise takes C."""
    return inverse_cdf(logits, jax.random.uniform(key, logits.shape[:-1]))


def inverse_cdf(logits: Array, uniform: Array) -> Array:
    """The class [...] in whose share of [0, 1) `uniform` [...] falls."""
    mass = cumulative_sum(jnp.exp(logits - logits.max(axis=-1, keepdims=True)))
    passed = mass <= uniform[..., None] * mass[..., -1:]
    return jnp.minimum(passed.sum(axis=-1, dtype=jnp.int32), logits.shape[-1] - 1)


def cumulative_sum(x: Array) -> Array:
    """`cumsum` over the last axis. For a short axis, the CPU is faster multiplying by a triangle of ones."""
    size = x.shape[-1]
    if on_cpu() and size <= 64:
        return (x.reshape(-1, size) @ np.triu(np.ones((size, size), x.dtype))).reshape(x.shape)
    return jnp.cumsum(x, axis=-1)


def straight_through(classes: Array, logits: Array) -> Array:
    """One-hot `classes` [..., C], with the gradient of the probabilities."""
    probabilities = jax.nn.softmax(logits)
    return jax.nn.one_hot(classes, logits.shape[-1]) + (probabilities - jax.lax.stop_gradient(probabilities))
