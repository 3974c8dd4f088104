"""The kinds of latent variable. Each reads a network's output [..., outputs] as a distribution."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from worldmodel.config.options.models import LatentModelOptions, LatentVariableOptions
from worldmodel.maths.distributions import (
    SMALLEST_STD,
    categorical_entropy,
    categorical_kl,
    gaussian_entropy,
    gaussian_kl,
    mix_with_uniform,
    sample_categorical,
    straight_through,
)
from worldmodel.maths.pytrees import Distribution
from worldmodel.networks.layers import STD_ACTIVATIONS
from worldmodel.networks.one_hot import Features, OneHot, dense


class Latents(ABC):
    outputs: int  # of the network that gives the distribution
    size: int  # of a flat sample

    @abstractmethod
    def prior(self, output: Array) -> Distribution: ...

    def posterior(self, output: Array) -> Distribution:
        return self.prior(output)

    @abstractmethod
    def uninformed(self, like: Distribution) -> Distribution:
        """Uniform, or N(0, I)."""

    @abstractmethod
    def sample(self, key: Array, distribution: Distribution) -> Features:
        """[..., size], in the cheapest form: for acting and imagining, where no gradient is needed."""

    @abstractmethod
    def sample_with_gradient(self, key: Array, distribution: Distribution) -> Features:
        """[..., size]."""

    def differentiable_sample(self, key: Array, distribution: Distribution) -> Array:
        """`sample_with_gradient`, as a plain array."""
        return dense(self.sample_with_gradient(key, distribution))

    @abstractmethod
    def entropies(self, distribution: Distribution) -> Array:
        """The entropy of each variable, [..., N]."""

    @abstractmethod
    def kls(self, q: Distribution, p: Distribution) -> Array:
        """KL(q ‖ p) of each variable, [..., N]."""

    def kl(self, q: Distribution, p: Distribution) -> Array:
        return self.kls(q, p).sum(axis=-1)


class CategoricalLatents(Latents):
    """A distribution is its logits [..., N, C], before they are mixed with the uniform one."""

    def __init__(self, options: LatentVariableOptions) -> None:
        self.num_classes = options.num_classes
        self.unimix = options.unimix
        self.outputs = self.size = options.num_latents * options.num_classes

    def prior(self, output: Array) -> Array:
        return output.reshape(*output.shape[:-1], -1, self.num_classes)

    def uninformed(self, like: Array) -> Array:
        # One row, to be broadcast: XLA takes seconds to fold the softmax of a large constant.
        return jnp.zeros((1,) * (like.ndim - 1) + (self.num_classes,))

    def sample(self, key: Array, distribution: Array) -> OneHot:
        return OneHot(sample_categorical(key, distribution, self.unimix), self.num_classes)

    def sample_with_gradient(self, key: Array, distribution: Array) -> OneHot:
        classes = self.sample(key, stop_gradient(distribution)).classes
        relaxed = straight_through(classes, distribution, self.unimix)
        return OneHot(classes, self.num_classes, relaxed.reshape(*classes.shape[:-1], self.size))

    def entropies(self, distribution: Array) -> Array:
        return categorical_entropy(self.mixed(distribution))

    def kls(self, q: Array, p: Array) -> Array:
        return categorical_kl(self.mixed(q), self.mixed(p))

    def mixed(self, distribution: Array) -> Array:
        return mix_with_uniform(distribution, self.unimix)


class Normal(NamedTuple):
    mean: Array  # [..., N]
    std: Array  # [..., N]


class GaussianLatents(Latents):
    """`tanh_gaussian` squashes the sample. That is a bijection, so the KL stays the Gaussians'."""

    def __init__(self, options: LatentVariableOptions, std_act: str, min_stds: tuple[float, float]) -> None:
        """`min_stds` are added to the prior's σ and the posterior's."""
        self.options = options
        self.size = options.num_latents
        self.outputs = 2 * options.num_latents
        self._positive = STD_ACTIVATIONS[std_act]
        self._min_stds = min_stds

    def prior(self, output: Array) -> Normal:
        return self._normal(output, self._min_stds[0])

    def posterior(self, output: Array) -> Normal:
        return self._normal(output, self._min_stds[1])

    def uninformed(self, like: Normal) -> Normal:
        return Normal(jnp.zeros_like(like.mean), jnp.ones_like(like.std))

    def sample(self, key: Array, distribution: Normal) -> Array:
        sample = distribution.mean + distribution.std * jax.random.normal(key, distribution.mean.shape)
        return jnp.tanh(sample) if self.options.latent == "tanh_gaussian" else sample

    sample_with_gradient = sample

    def entropies(self, distribution: Normal) -> Array:
        return gaussian_entropy(distribution.std)

    def kls(self, q: Normal, p: Normal) -> Array:
        return gaussian_kl(*q, *p)

    def _normal(self, output: Array, min_std: float) -> Normal:
        mean, raw_std = jnp.split(output, 2, axis=-1)
        return Normal(mean, jnp.maximum(self._positive(raw_std), SMALLEST_STD) + min_std)


def make_latents(options: LatentVariableOptions) -> Latents:
    if options.latent == "categorical":
        return CategoricalLatents(options)
    if isinstance(options, LatentModelOptions):  # the paper's tuned settings depend on a prior with no `min_std`
        return GaussianLatents(options, options.std_act, (0.0, options.min_std))
    return GaussianLatents(options, "sigmoid2", (0.1, 0.1))
