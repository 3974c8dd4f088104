"""The multilayer perceptron behind every policy, value function and model part."""

from jax import Array

from worldmodel.config.options.networks import NetworkOptions
from worldmodel.networks.layers import Linear, Network, hidden_layers
from worldmodel.networks.layers import Params as Params
from worldmodel.networks.one_hot import Features


class MLP(Network):
    """From inputs [..., width] with the same leading axes to [..., outputs]."""

    def __init__(
        self, options: NetworkOptions, outputs: int, output_scale: float = 1.0, edac_limit: float = 0.003
    ) -> None:
        def forward(*inputs: Features) -> Array:
            hidden = hidden_layers(options, *inputs)
            return Linear(options, outputs, output_scale, edac_limit)(*hidden)

        super().__init__(forward)
