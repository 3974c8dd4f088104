"""The options of networks, their scalar heads and their optimisers."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from worldmodel.config.section import TRACED, OnlyIf, Positive, Probability, Section, Size, Whole, with_defaults

Decay = Annotated[float, Field(ge=0, le=0.9999999), TRACED]
Layers = Annotated[Whole, Field(ge=0, le=256)]
Encoder = Literal["mlp", "conv"]


class NetworkOptions(Section):
    hidden_layers: Layers = Field(3, description="Hidden layers of each MLP.")
    hidden_units: Size = Field(200, description="Units in each hidden layer.")
    activation: Literal["elu", "relu", "silu"] = Field("elu", description="The hidden layers' activation.")
    norm: Literal["none", "rms"] = Field("none", description="Normalises each hidden layer before its activation.")
    init: Literal["haiku", "lecun_normal"] = Field(
        "haiku", description="Weights are truncated normal, with variance 0.77 / fan-in (`haiku`) or 1 / fan-in."
    )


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
