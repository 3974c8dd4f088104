"""The kinds of latent variable. Each reads a network's output [..., outputs] as a distribution."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from worldmodel.config.agents import LatentModelOptions
from worldmodel.maths.distributions import categorical_kl, gaussian_kl, sample_categorical, straight_through
from worldmodel.networks.activations import STD_ACTIVATIONS
from worldmodel.networks.one_hot import Features, OneHot

SMALLEST_STD = 1e-6


class Latents(Protocol):
    outputs: int  # of the network that gives the distribution
    size: int  # of a flat sample

    def prior(self, output: Array) -> Any: ...

    def posterior(self, output: Array) -> Any: ...

    def uninformed(self, like: Any) -> Any:
        """Uniform, or N(0, I)."""

    def sample(self, key: Array, distribution: Any) -> Features:
        """[..., size], in the cheapest form: for acting and imagining, where no gradient is needed."""

    def differentiable_sample(self, key: Array, distribution: Any) -> Array:
        """[..., size]."""

    def kl(self, q: Any, p: Any) -> Array:
        """KL(q ‖ p) summed over the variables, [...]."""


class CategoricalLatents:
    """A distribution is its logits [..., N, C]."""

    def __init__(self, options: LatentModelOptions) -> None:
        self.num_classes = options.num_classes
        self.outputs = self.size = options.num_latents * options.num_classes

    def prior(self, output: Array) -> Array:
        return output.reshape(*output.shape[:-1], -1, self.num_classes)

    posterior = prior

    def uninformed(self, like: Array) -> Array:
        return jnp.zeros_like(like)

    def sample(self, key: Array, distribution: Array) -> OneHot:
        return OneHot(sample_categorical(key, distribution), self.num_classes)

    def differentiable_sample(self, key: Array, distribution: Array) -> Array:
        sample = straight_through(sample_categorical(key, stop_gradient(distribution)), distribution)
        return sample.reshape(*sample.shape[:-2], self.size)

    def kl(self, q: Array, p: Array) -> Array:
        return categorical_kl(q, p).sum(axis=-1)


class Normal(NamedTuple):
    mean: Array  # [..., N]
    std: Array  # [..., N]


class GaussianLatents:
    """`tanh_gaussian` squashes the sample. That is a bijection, so the KL stays the Gaussians'."""

    def __init__(self, options: LatentModelOptions) -> None:
        self.options = options
        self.size = options.num_latents
        self.outputs = 2 * options.num_latents

    def prior(self, output: Array) -> Normal:
        mean, raw_std = jnp.split(output, 2, axis=-1)
        return Normal(mean, jnp.maximum(STD_ACTIVATIONS[self.options.std_act](raw_std), SMALLEST_STD))

    def posterior(self, output: Array) -> Normal:
        """Only the posterior has `min_std`: the paper's tuned settings depend on that."""
        mean, std = self.prior(output)
        return Normal(mean, std + self.options.min_std)

    def uninformed(self, like: Normal) -> Normal:
        return Normal(jnp.zeros_like(like.mean), jnp.ones_like(like.std))

    def sample(self, key: Array, distribution: Normal) -> Array:
        sample = distribution.mean + distribution.std * jax.random.normal(key, distribution.mean.shape)
        return jnp.tanh(sample) if self.options.latent == "tanh_gaussian" else sample

    differentiable_sample = sample

    def kl(self, q: Normal, p: Normal) -> Array:
        return gaussian_kl(*q, *p).sum(axis=-1)


def make_latents(options: LatentModelOptions) -> Latents:
    return CategoricalLatents(options) if options.latent == "categorical" else GaussianLatents(options)


def balanced_kl(latents: Latents, posterior: Any, prior: Any, prior_weight: Array, posterior_weight: Array) -> Array:
    """KL(posterior ‖ prior), [...], pulling on each side with that side's weight."""
    trains_prior = latents.kl(stop_gradient(posterior), prior)
    trains_posterior = latents.kl(posterior, stop_gradient(prior))
    return prior_weight * trains_prior + posterior_weight * trains_posterior
