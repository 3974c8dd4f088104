"""The options of the models."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from environments.names import import_object
from worldmodel.config.options.networks import (
    DreamerOptimiserOptions,
    Encoder,
    EnsembleNetworkOptions,
    HeadOptions,
    Image,
    ImageOptions,
    Layers,
    NetworkOptions,
    OptimiserOptions,
    RSSMNetworkOptions,
    TwoHotOptions,
)
from worldmodel.config.options.section import Component, OnlyIf, Positive, Section, Size, Weight, Whole, with_defaults

IF_GAUSSIAN = OnlyIf("latent", ("gaussian", "tanh_gaussian"))
IF_ONE_ROW = OnlyIf("history", (None,))
IF_CATEGORICAL = OnlyIf("latent", ("categorical",))


class ReplayModelOptions(Component):
    """The stored transitions themselves."""

    implementation = "worldmodel.models.baselines:ReplayModel"
    kind: Literal["replay"] = "replay"


class PerfectModelOptions(Component):
    """The true simulator, started from stored states."""

    implementation = "worldmodel.models.baselines:PerfectModel"
    kind: Literal["perfect"] = "perfect"


class ExtraLossOptions(Section):
    """What every extra loss takes."""

    weight: Weight = Field(1.0, description="Multiplies the loss.")


class ExtraLossesOptions(Section):
    """`{"label": {"kind": "module:name", "weight": 1.0}}`, with each loss's own options beside `weight` ◆."""

    model_config = ConfigDict(extra="allow")


class TrainedModelOptions(Section):
    lr: Weight = Field(2e-4, description="The model's step size.")
    optimiser: OptimiserOptions = OptimiserOptions()
    extra_losses: ExtraLossesOptions | None = None


class LearnedModelOptions(Component, TrainedModelOptions):
    kind: str
    obs_weight: Weight = Field(1.0, description="Weight of the observation loss.")
    reward_weight: Weight = Field(1.0, description="Weight of the reward loss.")
    continuation_weight: Weight = Field(1.0, description="Weight of the continuation loss.")
    network: NetworkOptions = NetworkOptions()
    reward_head: HeadOptions = HeadOptions()

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if self.network.norm == "spectral":
            yield "network.norm", "spectral is for the networks of learners and model-free agents"


_EnsembleDefaults = with_defaults(
    LearnedModelOptions,
    lr=2e-3,
    network=EnsembleNetworkOptions(),
    optimiser=with_defaults(OptimiserOptions, eps=1e-8, weight_decay=2e-5)(),
    reward_head=with_defaults(TwoHotOptions, bins=31, limit=6.0)(),
)


class MemoryOptions(Section):
    """A recurrent memory of the episode so far, for observations that are not the whole state."""

    units: Size = Field(32, description="The size of the memory.")
    latents: Size = Field(16, description="The numbers read from it, which the members see.")
    recent_rows: Size = Field(4, description="The latents also read this many of the newest rows directly.")
    shown: bool = Field(True, description="The learner sees the memory itself, beside the latents.")
    noise: float = Field(0.3, gt=0, le=100, description="The deviation of the latents in training.")
    kl_weight: float = Field(0.01, ge=0, le=1e6, description="Weight of their KL, which draws idle ones to 0.")
    jitter: float = Field(
        0.0, ge=0, le=100, description="In training it reads each change with noise, of up to this many deviations."
    )
    stride: Size = Field(1, description="A forecast is learned from one in this many rows of a window.")
    steps: Size = Field(1, description="The steps of each such forecast.")


class EnsembleOptions(_EnsembleDefaults):  # type: ignore[valid-type, misc]
    """Several probabilistic models of the next observation, in any units. Where they disagree, it is trusted less."""

    implementation = "worldmodel.models.ensemble:Ensemble"
    kind: Literal["ensemble"] = "ensemble"
    members: Whole = Field(3, ge=2, le=64, description="Networks, which differ in their initial weights.")
    head_units: Size = Field(64, description="Units in each hidden layer of the reward and continuation heads.")
    final_reward: bool = Field(False, description="The reward of a step that terminates has a head of its own.")
    linear: Annotated[bool, IF_ONE_ROW] = Field(
        False, description="Each member adds a linear function of its inputs to its network's mean."
    )
    huber: Annotated[float, IF_ONE_ROW] = Field(
        1.0, gt=0, le=1e6, description="Errors count by their square up to this, in deviations of an entry's change."
    )
    average: bool = Field(False, description="Imagine by the members' mean, and not by one drawn for each step.")
    noise: Weight = Field(1.0, description="Multiplies the predicted deviations of real-valued entries, in rollouts.")
    shocks: Annotated[float | None, IF_ONE_ROW] = Field(
        None,
        ge=1,
        le=100,
        description="Once an episode has terminated, one imagined step in ten has this many times the noise. "
        "It grows to that over `bonus_steps`.",
    )
    least_chance: float = Field(
        0.0, ge=0, le=0.5, description="What is less likely of an entry is never imagined, as one of many would slip."
    )
    margin: Annotated[float, IF_ONE_ROW] = Field(
        0.0,
        ge=0,
        le=100,
        description="A real-valued entry may be imagined beyond the range that it has had, by this share of it.",
    )
    scale_rows: Annotated[Size | None, IF_ONE_ROW] = Field(
        None, description="Scale observations by this many first rows, and squash outliers. Null: by all, and clip."
    )
    max_disagreement: Weight = Field(
        5.0, description="A step is half trusted where members disagree this many times as much as on real rows."
    )
    bonus: Weight = Field(
        0.0, description="Imagined reward for each unit of disagreement above the usual, in typical rewards."
    )
    bonus_steps: Positive = Field(10_000.0, description="The bonus falls to 0 as the model sees this many real rows.")
    penalty: Weight = Field(0.0, description="As `bonus`, but subtracted, and for good: for learning from a dataset.")
    memory: Annotated[MemoryOptions | None, IF_ONE_ROW] = None
    encoder: Annotated[Literal["image"] | None, IF_ONE_ROW] = Field(
        None, description="`image`: members predict keypoints of each picture. It needs a `memory`."
    )
    image: Image = ImageOptions()
    keypoints: Annotated[Whole, OnlyIf("encoder", ("image",))] = Field(
        16, ge=1, le=1024, description="The points that are followed in each image."
    )
    history: Whole | None = Field(
        None,
        ge=1,
        le=256,
        description="For a dataset with hidden state: read this many rows, and learn from the errors of forecasts "
        "over the rest of each window. Null: one row, and one step.",
    )

    def conflicts(self) -> Iterator[tuple[str, str]]:
        yield from super().conflicts()
        if self.encoder and not self.memory:
            yield "encoder", "needs agent.model.memory, as one picture shows no speeds; {} has the usual sizes"

    def build(self, task: Any, **more: Any) -> Any:
        if self.history:
            return import_object("worldmodel.models.history:HistoryEnsemble")(self, task, **more)
        if self.encoder:
            return import_object("worldmodel.models.pixel_ensemble:PixelEnsemble")(self, task, **more)
        if self.memory:
            return import_object("worldmodel.models.latent_ensemble:LatentEnsemble")(self, task, **more)
        return super().build(task, **more)


_StateSpaceDefaults = with_defaults(
    LearnedModelOptions,
    lr=0.01,
    network=with_defaults(EnsembleNetworkOptions, hidden_layers=2, hidden_units=32)(),
    optimiser=with_defaults(OptimiserOptions, b2=0.999, eps=1e-8, weight_decay=0.0, clip_norm=15.0)(),
    reward_head=with_defaults(TwoHotOptions, bins=31, limit=6.0)(),
)


class StateSpaceOptions(_StateSpaceDefaults):  # type: ignore[valid-type, misc]
    """What `fit` makes of a table: small state-space models, which it blends with two simple forecasts."""

    implementation = "worldmodel.models.state_space:StateSpace"
    kind: Literal["state_space"] = "state_space"
    members: Whole = Field(10, ge=2, le=64, description="Half of them plan, and the others judge the result.")
    history: Whole = Field(20, ge=2, le=256, description="The rows from which each infers its state.")
    hidden_states: Whole = Field(4, ge=1, le=256, description="The entries of that state, besides the observations.")
    prior_weight: Weight = Field(0.001, description="Weight of the squared weights, which keeps it nearly linear.")
    ignored: list[Annotated[Whole, Field(ge=0)]] = Field(
        [], description="The inputs that it does not read, counted from 0 over the actions and then the inputs."
    )


_GridDefaults = with_defaults(
    LearnedModelOptions,
    lr=4e-3,
    network=with_defaults(NetworkOptions, hidden_layers=1, hidden_units=64, activation="relu", init="lecun_normal")(),
    optimiser=with_defaults(OptimiserOptions, eps=1e-8, weight_decay=1e-5, clip_norm=5.0, warm_up=100, halving=3000)(),
    reward_head=with_defaults(TwoHotOptions, bins=11, limit=0.69315)(),
)


class GridModelOptions(_GridDefaults):  # type: ignore[valid-type, misc]
    """For grids of zeros and ones: one small network at every cell. `network` is that of the two heads."""

    implementation = "worldmodel.models.grid:GridModel"
    kind: Literal["grid"] = "grid"
    history: Whole = Field(24, ge=2, le=24, description="Frames that each cell remembers, with the present one.")
    cell_units: Whole = Field(32, ge=8, le=4096, multiple_of=8, description="Features of each cell.")
    summary_units: Size = Field(64, description="Features of the whole grid, which every cell hears.")
    blocks: Layers = Field(1, description="Each lets a cell see one cell further, beyond its 3 × 3 patch.")
    priority_share: float = Field(
        0.5, ge=0, le=0.99, description="The share of its rows that are drawn by their last loss, not uniformly."
    )
    least_chance: float = Field(0.02, ge=0, le=0.5, description="What is less likely is never imagined.")
    max_doubt: Weight = Field(
        3.0, description="A rollout is trusted up to a frame that was drawn with more nats than this, beyond its event."
    )
    bonus: Weight = Field(
        0.0, description="Imagined reward for an entry that was never set before, in largest rewards."
    )
    bonus_steps: Positive = Field(10_000.0, description="The bonus falls to 0 as the model sees this many real rows.")


class ScalableModelOptions(LearnedModelOptions):
    is_scalable: ClassVar[bool] = True

    normalize_data: bool = Field(
        False,
        description="Learn observations and rewards in units of their running size, not in their own. "
        "Unless it is given, training turns it on wherever observations have units.",
    )


class ObservationModelOptions(ScalableModelOptions):
    """A learned model of the next observation."""

    implementation = "worldmodel.models.observation:ObservationModel"
    kind: Literal["observation"] = "observation"
    obs_loss: Literal["bernoulli", "gaussian"] | None = Field(
        None, description="The observations' likelihood. Null: Bernoulli for bool, else Gaussian."
    )
    next_obs: Literal["sample", "mode"] | None = Field(
        None, description="How rollouts draw observations. Null: sample if Bernoulli, else mode."
    )


class LatentVariableOptions(ScalableModelOptions):
    """What the one-step latent model and the RSSM have in common."""

    obs_loss: Annotated[Literal["bernoulli", "gaussian", "symlog"] | None, OnlyIf("encoder", ("mlp", "conv"))] = Field(
        None,
        description="`symlog` also squashes the encoder's input. "
        "Null: Bernoulli for bool, else Gaussian (`symlog` in the RSSM).",
    )
    encoder: Encoder = Field(
        "mlp",
        description="Of the decoder too. `conv` is for small grids, with sides of 7 or more; `image` for pictures.",
    )
    image: Image = ImageOptions()
    latent: Literal["categorical", "gaussian", "tanh_gaussian"] = Field(
        "categorical", description="The kind of latent variable."
    )
    num_latents: Size = Field(32, description="Latent variables.")
    num_classes: Annotated[Size, IF_CATEGORICAL] = Field(32, description="Classes of each variable.")
    unimix: Annotated[float, IF_CATEGORICAL] = Field(
        0.0, ge=0, lt=1, description="The share of each distribution that is uniform."
    )
    kl_prior_weight: Weight = Field(0.8, description="Weight of the KL that trains the prior.")
    kl_posterior_weight: Weight = Field(0.2, description="Weight of the KL that trains the encoder.")
    entropy_weight: Weight = Field(0.0, description="Weight of the posterior's KL to uniform, or to N(0, I).")


class LatentModelOptions(LatentVariableOptions):
    """A learned model of a categorical, Gaussian or tanh-Gaussian latent state."""

    implementation = "worldmodel.models.latent:LatentModel"
    kind: Literal["latent"] = "latent"
    std_act: Annotated[Literal["softplus", "sigmoid", "sigmoid2"], IF_GAUSSIAN] = Field(
        "softplus", description="Makes σ positive; `sigmoid2` is 2·sigmoid(x/2)."
    )
    min_std: Annotated[float, IF_GAUSSIAN] = Field(0.0, ge=0, le=1e6, description="Added to the posterior's σ.")
    learn_obs_std: bool = Field(False, description="Learn a Gaussian decoder's σ instead of fixing it at 1.")
    terminal_mask: Literal["reconstruction", "kl"] = Field(
        "reconstruction", description="The loss that a row skips if it ends its episode. The default is the paper's."
    )


_RSSMDefaults = with_defaults(
    LatentVariableOptions,
    lr=1e-3,
    num_latents=8,
    num_classes=8,
    unimix=0.01,
    kl_prior_weight=1.0,
    kl_posterior_weight=0.1,
    network=RSSMNetworkOptions(),
    optimiser=DreamerOptimiserOptions(),
    reward_head=TwoHotOptions(),
)


class RSSMOptions(_RSSMDefaults):  # type: ignore[valid-type, misc]
    """Dreamer's recurrent state-space model, which remembers."""

    implementation = "worldmodel.models.rssm:RSSM"
    kind: Literal["rssm"] = "rssm"
    core: Literal["block", "gru"] = Field("block", description="DreamerV3's block-diagonal GRU, or a plain one.")
    recurrent_units: Size = Field(64, description="The size of the deterministic state h.")
    blocks: Annotated[Size, OnlyIf("core", ("block",))] = Field(1, description="It must divide `recurrent_units`.")
    encoder_layers: Annotated[Layers, OnlyIf("encoder", ("mlp", "image"))] = Field(
        2, description="Hidden layers of the encoder and the decoder of vectors; `network` sets the others'."
    )
    prior_layers: Layers | None = Field(None, description="Hidden layers of the prior. Null: as in `network`.")
    head_input: Literal["arrival", "departure"] = Field(
        "arrival", description="Reward and continuation read (h′, z′), or (h′, z)."
    )
    stored_states: bool = Field(
        False, description="Start each window from the state kept in replay, so that a memory can outlast it."
    )
    free_nats: Weight = Field(1.0, description="A state's KL trains nothing while it is below this.")

    def conflicts(self) -> Iterator[tuple[str, str]]:
        yield from super().conflicts()
        if self.core == "block" and self.recurrent_units % self.blocks:
            yield "blocks", f"must divide recurrent_units ({self.recurrent_units}), and {self.blocks} does not"
