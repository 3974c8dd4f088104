"""Networks that predict one number: a reward, or a value."""

import jax.numpy as jnp
from jax import Array

from worldmodel.config.options.networks import HeadOptions, NetworkOptions
from worldmodel.maths.two_hot import Bins
from worldmodel.networks.layers import MLP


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
