"""The distributions over actions that an actor's output [..., outputs] stands for."""

import jax
import jax.numpy as jnp
from jax import Array

from environments import Box
from worldmodel.maths.distributions import (
    categorical_entropy,
    gaussian_entropy,
    gaussian_nll,
    mix_with_uniform,
    sample_categorical,
)
from worldmodel.maths.returns import value_of
from worldmodel.networks.actions import ActionScale


class SoftmaxPolicy:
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
