"""Networks that predict one number, a reward or a value, as its mean or as a distribution over bins."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from worldmodel.config.options.networks import HeadOptions, NetworkOptions
from worldmodel.networks.layers import MLP


def symlog(x: Array) -> Array:
    return jnp.sign(x) * jnp.log1p(jnp.abs(x))


def symexp(x: Array) -> Array:
    return jnp.sign(x) * jnp.expm1(jnp.abs(x))


class Bins:
    """Evenly spaced in symlog units, and exactly symmetric about 0."""

    def __init__(self, count: int, limit: float) -> None:
        half = np.expm1(np.linspace(0, limit, count // 2 + 1)[1:])
        self.values = np.concatenate([-half[::-1], [0], half]).astype(np.float32)
        self._spacing = limit / len(half)

    def two_hot(self, target: Array) -> tuple[Array, Array]:
        """The bin below each target [...], and the share of the one above with which their mean is the target."""
        count, values = len(self.values), jnp.asarray(self.values)
        below = jnp.clip(jnp.floor(symlog(target) / self._spacing).astype(jnp.int32) + count // 2, 0, count - 2)
        return below, jnp.clip((target - values[below]) / (values[below + 1] - values[below]), 0, 1)

    def cross_entropy(self, logits: Array, target: Array) -> Array:
        """[..., bins] and [...] to [...]."""
        below, share = self.two_hot(target)
        pair = jnp.take_along_axis(logits, jnp.stack([below, below + 1], axis=-1), axis=-1, mode="promise_in_bounds")
        largest, mass = _unnormalised(logits)
        return largest + jnp.log(mass.sum(axis=-1)) - (1 - share) * pair[..., 0] - share * pair[..., 1]

    def mean(self, logits: Array) -> Array:
        """[..., bins] to [...], and exactly 0 for equal logits.

        The bins sum to 0, so the outermost one's mass can be taken off all of them. That removes the huge
        terms of opposite signs, whose rounding errors would swamp a plain sum.
        """
        _, mass = _unnormalised(logits)
        return jnp.matmul(mass - mass[..., :1], self.values, precision="highest") / mass.sum(axis=-1)


def _unnormalised(logits: Array) -> tuple[Array, Array]:
    """The largest logit [...], and the softmax times a constant."""
    largest = jax.lax.stop_gradient(logits).max(axis=-1)
    return largest, jnp.exp(logits - largest[..., None])


class MeanHead(MLP):
    """Its one output is the prediction."""

    def __init__(self, network: NetworkOptions) -> None:
        super().__init__(network, 1)

    def mean(self, output: Array) -> Array:
        """[..., outputs] to [...]."""
        return output[..., 0]

    def loss(self, output: Array, target: Array) -> Array:
        """[..., outputs] and [...] to [...]."""
        return 0.5 * jnp.square(target - self.mean(output))


class TwoHotHead(MLP):
    """Its outputs are the logits of bins, so its gradients do not grow with the targets. It starts at exactly 0."""

    def __init__(self, network: NetworkOptions, options: HeadOptions) -> None:
        super().__init__(network, options.bins, output_scale=0.0)
        self.bins = Bins(options.bins, options.limit)

    def mean(self, output: Array) -> Array:
        return self.bins.mean(output)

    def loss(self, output: Array, target: Array) -> Array:
        return self.bins.cross_entropy(output, target)


def scalar_head(network: NetworkOptions, options: HeadOptions) -> MeanHead | TwoHotHead:
    return TwoHotHead(network, options) if options.loss == "twohot" else MeanHead(network)
