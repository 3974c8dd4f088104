"""Likelihoods, divergences and samples. Classes lie on the last axis."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.random import define_prng_impl

from worldmodel.maths.kernels import inverse_cdf

SMALLEST_STD = 1e-6

DEVIATIONS = 1.645  # from a normal value's mean to either end of its 90% interval


def bernoulli_nll(logits: Array, target: Array) -> Array:
    """−log p(target), elementwise. Targets are clipped, since outside [0, 1] it has no lower bound."""
    return jax.nn.softplus(logits) - logits * jnp.clip(target, 0, 1)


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


def gaussian_entropy(std: Array) -> Array:
    """Elementwise."""
    return jnp.log(std) + 0.5 * math.log(2 * math.pi * math.e)


def squashed_gaussian(output: Array, noise: Array) -> tuple[Array, Array]:
    """tanh(μ + σ·noise) [..., A] and its log-density [...], from a network's (μ, v) [..., 2A]."""
    mean, raw_std = jnp.split(output, 2, axis=-1)
    std = jax.nn.softplus(raw_std) + 0.001
    x = mean + std * noise
    log_slope = 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))  # of tanh, and finite where it rounds to ±1
    return jnp.tanh(x), -(gaussian_nll(jnp.zeros(()), 1.0, noise) + jnp.log(std) + log_slope).sum(axis=-1)


def categorical_entropy(logits: Array) -> Array:
    """[..., C] to [...]."""
    log_p = jax.nn.log_softmax(logits)
    return -jnp.sum(jnp.exp(log_p) * log_p, axis=-1)


def mix_with_uniform(logits: Array, share: float) -> Array:
    """The logits of (1 − share)·softmax + share/C, which rules no class out."""
    return jnp.log((1 - share) * jax.nn.softmax(logits) + share / logits.shape[-1]) if share else logits


def sample_categorical(key: Array, logits: Array, unimix: float = 0.0) -> Array:
    """Classes [...] for `mix_with_uniform` of logits [..., C], from one uniform number each; Gumbel noise takes C."""
    uniform, classes = jax.random.uniform(key, logits.shape[:-1]), logits.shape[-1]
    if not unimix:
        return inverse_cdf(logits, uniform)
    any_class = jnp.minimum((uniform * (classes / unimix)).astype(jnp.int32), classes - 1)
    return jnp.where(uniform < unimix, any_class, inverse_cdf(logits, (uniform - unimix) / (1 - unimix)))


def straight_through(classes: Array, logits: Array, unimix: float = 0.0) -> Array:
    """One-hot `classes` [..., C], with the gradient of the probabilities."""
    probabilities = (1 - unimix) * jax.nn.softmax(logits)
    return jax.nn.one_hot(classes, logits.shape[-1]) + (probabilities - jax.lax.stop_gradient(probabilities))


_MEDIANS = define_prng_impl(
    key_shape=(1,),
    seed=lambda _: jnp.zeros(1, jnp.uint32),
    split=lambda key, shape: jnp.broadcast_to(key, (*shape, 1)),
    fold_in=lambda key, _: key,
    random_bits=lambda _, width, shape: jnp.full(shape, 2 ** (width - 1), f"uint{width}"),
    name="medians",
    tag="medians",
)


def quiet_key() -> Array:
    """A random key that draws no noise: every uniform number from it is ½, and so every normal one 0."""
    return jax.random.key(0, impl=_MEDIANS)
