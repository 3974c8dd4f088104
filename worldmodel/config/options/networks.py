"""The options of networks, their scalar heads and their optimisers."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from worldmodel.config.options.section import TRACED, OnlyIf, Positive, Probability, Section, Size, Whole, with_defaults

Decay = Annotated[float, Field(ge=0, le=0.9999999), TRACED]
Layers = Annotated[Whole, Field(ge=0, le=256)]
Encoder = Literal["mlp", "conv", "image"]


class NetworkOptions(Section):
    hidden_layers: Layers = Field(3, description="Hidden layers of each MLP.")
    hidden_units: Size = Field(200, description="Units in each hidden layer.")
    activation: Literal["elu", "relu", "silu"] = Field("elu", description="The hidden layers' activation.")
    norm: Literal["none", "rms", "layer", "static_layer", "spectral"] = Field(
        "none", description="Of each hidden layer (`static_layer` learns nothing), or of every weight matrix."
    )
    norm_position: Annotated[Literal["before", "after"], OnlyIf("norm", ("rms", "layer", "static_layer"))] = Field(
        "before", description="Before or after the activation."
    )
    init: Literal["haiku", "lecun_normal", "lecun", "torch", "edac"] = Field(
        "haiku",
        description="Weights are truncated normal (the first two) or uniform, with a variance of 0.77, 1, 1, 1/3 and "
        "1/3 over the fan-in. `edac` also starts hidden biases at 0.1, and the output layer near 0.",
    )


class ImageOptions(Section):
    """Convolutions that halve an image until it is about 4 × 4, and their mirror image in a decoder."""

    depth: Whole = Field(8, ge=1, le=512, description="The layers have 2, 3 and then 4 times this many channels.")
    patch: Literal[2, 4] = Field(
        2, description="The first layer's stride. 4 skips a layer, and is about 3 times as fast."
    )


SharedEncoder = Annotated[
    Literal["mlp", "image"], Field(description="`image`: the critics train one, which the actor reads too.")
]
Image = Annotated[ImageOptions, OnlyIf("encoder", ("image",))]


def _by_method(adamw: float, laprop: float) -> Callable[[dict[str, Any]], float]:
    return lambda options: laprop if options.get("method") == "laprop" else adamw


class OptimiserOptions(Section):
    method: Literal["adamw", "laprop"] = Field(
        "adamw", description="`laprop` normalises the gradient before averaging it, and clips each tensor's."
    )
    b1: Decay = Field(0.9, description="The decay of the mean gradient.")
    b2: Decay = Field(
        default_factory=_by_method(0.99, 0.999),
        description="The decay of the squared gradient: 0.99, or 0.999 for `laprop`.",
    )
    eps: Positive = Field(
        default_factory=_by_method(1e-5, 1e-20), description="Added to the denominator: 1e-5, or 1e-20 for `laprop`."
    )
    weight_decay: Probability = Field(
        default_factory=_by_method(1e-6, 0.0),
        description="The share taken off each weight, not scaled by the step size: 1e-6, or 0 for `laprop`.",
    )
    clip_norm: float | None = Field(None, gt=0, le=1e30, description="The largest norm of the whole gradient.")
    warm_up: Whole = Field(0, ge=0, le=10**9, description="Updates over which the step size rises from 0.")
    halving: Size | None = Field(None, description="After n updates, the step size is divided by 1 + n / halving.")


class HeadOptions(Section):
    loss: Literal["mse", "twohot"] = Field("mse", description="One output, or a distribution over bins.")
    bins: Annotated[Whole, OnlyIf("loss", ("twohot",))] = Field(127, ge=3, le=65535, description="An odd number.")
    limit: Annotated[float, OnlyIf("loss", ("twohot",))] = Field(
        10.0, gt=0, le=80, description="The outer bins are at ±symexp(limit)."
    )

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if self.bins % 2 == 0:
            yield "bins", f"must be odd, so that one bin is at 0, not {self.bins}"


_DREAMER_LAYERS = {"hidden_units": 64, "activation": "silu", "norm": "rms", "init": "lecun_normal"}
RSSMNetworkOptions = with_defaults(NetworkOptions, hidden_layers=1, **_DREAMER_LAYERS)
ActorCriticNetworkOptions = with_defaults(NetworkOptions, hidden_layers=2, **_DREAMER_LAYERS)
DreamerOptimiserOptions = with_defaults(OptimiserOptions, method="laprop", warm_up=100)
TwoHotOptions = with_defaults(HeadOptions, loss="twohot")
AdamOptions = with_defaults(OptimiserOptions, b2=0.999, eps=1e-8, weight_decay=0.0)
SACNetworkOptions = with_defaults(NetworkOptions, hidden_layers=2, hidden_units=256, activation="relu", init="lecun")
NormalisedNetworkOptions = with_defaults(
    NetworkOptions, hidden_layers=2, hidden_units=128, activation="relu", norm="rms", init="lecun_normal"
)
EnsembleNetworkOptions = with_defaults(
    NetworkOptions, hidden_layers=2, hidden_units=128, activation="silu", init="lecun_normal"
)
DecayedAdamOptions = with_defaults(AdamOptions, weight_decay=1e-5)
_CRLLayers = with_defaults(NetworkOptions, hidden_layers=2, hidden_units=256, activation="silu", init="torch")


class ResidualNetworkOptions(_CRLLayers):  # type: ignore[valid-type, misc]
    """The design of the actor and both encoders, which share no weights."""

    blocks: Layers = Field(0, description="Residual blocks, which follow the `hidden_layers` plain ones.")
    block_layers: Layers | None = Field(None, description="Layers in each block. Null: 2.")

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if self.blocks and not self.hidden_layers:
            yield "hidden_layers", "must be at least 1, to bring the input to the blocks' width"
        if self.block_layers is not None and not (self.blocks and self.block_layers):
            yield "block_layers", "must be at least 1" if self.blocks else "has no effect when there are no blocks"
