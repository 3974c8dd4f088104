"""The options of the model-free agents: SAC, contrastive RL, TD3, and ReBRAC, which is TD3 with other defaults."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from worldmodel.config.options.capabilities import AgentOptions, Problems
from worldmodel.config.options.networks import (
    AdamOptions,
    Image,
    ImageOptions,
    NetworkOptions,
    OptimiserOptions,
    ResidualNetworkOptions,
    SACNetworkOptions,
    SharedEncoder,
)
from worldmodel.config.options.replay import HindsightOptions
from worldmodel.config.options.section import (
    TRACED,
    Component,
    Number,
    OnlyIf,
    PlugIn,
    Probability,
    Size,
    Weight,
    Whole,
    with_defaults,
)

LOSSES = (
    *("infonce", "infonce_backward", "symmetric_infonce", "flatnce", "flatnce_backward"),
    *("binary", "dpo", "ipo", "sppo", "fb"),
)
ENERGIES = ("l2", "l2_no_sqrt", "l1", "dot", "cos")

IF_ENTROPY = OnlyIf("disable_entropy", (False,))


class ContinuousAgentOptions(Component, AgentOptions):
    def needs_discrete(self) -> bool | None:
        return False

    def conflicts(self) -> Iterator[tuple[str, str]]:
        for name in ("normalize_states", "actor_obs_key", "critic_obs_key", "her"):
            if getattr(self, "encoder", None) == "image" and getattr(self, name, None):
                yield name, "cannot be used with the image encoder, which scales and joins all entries itself"


class SoftAgentOptions(ContinuousAgentOptions):
    steps_per_update = 16
    splits_over_devices = True

    kind: str
    batch_size: Size = Field(256, description="Rows per update.")
    actor_lr: Weight = Field(3e-4, description="The actor's step size.")
    critic_lr: Weight = Field(3e-4, description="The critic's step size.")
    disable_entropy: bool = Field(False, description="Drop the entropy bonus. Actions are still sampled.")
    alpha_lr: Annotated[Weight, IF_ENTROPY] = Field(3e-4, description="The step size of log α, which starts at 0.")
    target_entropy: Annotated[Number, IF_ENTROPY] = Field(-0.5, description="For each dimension of the actions.")
    eval_greedy: bool = Field(True, description="Evaluate the policy's mode instead of its samples.")
    optimiser: OptimiserOptions = AdamOptions()


class SACOptions(SoftAgentOptions):
    """Soft actor-critic, for continuous actions, with hindsight replay if wanted."""

    implementation = "worldmodel.agents.sac:SAC"
    joins_populations = True

    kind: Literal["sac"] = "sac"
    gamma: Probability = Field(0.99, description="The discount.")
    tau: Probability = Field(0.005, description="How far the target critics move towards the critics in each update.")
    num_critics: Whole = Field(2, ge=1, le=64, description="The smallest of their values is used.")
    reward_scale: Number = Field(1.0, description="Multiplies the rewards that the critics learn from.")
    normalize_states: bool = Field(False, description="Scale observations by their running mean and deviation.")
    her: HindsightOptions | None = None
    encoder: SharedEncoder = "mlp"
    image: Image = ImageOptions()
    actor_network: NetworkOptions = SACNetworkOptions()
    critic_network: NetworkOptions = SACNetworkOptions()


class CRLOptions(SoftAgentOptions):
    """Contrastive RL, which reaches goals with continuous actions and uses no rewards."""

    implementation = "worldmodel.agents.crl:CRL"
    kind: Literal["crl"] = "crl"
    gamma: Annotated[float, TRACED] = Field(
        0.99, ge=1e-30, le=0.9999999, description="A goal j steps ahead is drawn with a weight of γ^j."
    )
    repr_dim: Size = Field(64, description="The size of φ(s, a) and ψ(g).")
    energy: Annotated[Any, PlugIn(ENERGIES)] = Field("l2", description="The score f(φ, ψ).")
    loss: Annotated[Any, PlugIn(LOSSES)] = Field("symmetric_infonce", description="The contrastive loss.")
    resubs: bool = Field(True, description="Keep the positive in InfoNCE's sums, and in the penalty's.")
    logsumexp_penalty: Weight = Field(0.1, description="Weight of the rows' squared logsumexp.")
    l2_penalty: Weight = Field(0.0, description="Weight of the representations' mean squares.")
    random_goals: Probability = Field(0.0, description="The chance that the actor trains on another row's goal.")
    network: ResidualNetworkOptions = ResidualNetworkOptions()

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if self.batch_size < 2:
            yield "batch_size", "must be at least 2, as the other rows are each row's negatives"


class TD3FamilyOptions(ContinuousAgentOptions):
    implementation = "worldmodel.agents.td3:TD3"
    steps_per_update = 1
    splits_over_devices = joins_populations = reads_dataset_extras = True

    kind: str
    batch_size: Size = Field(256, description="Rows per update.")
    actor_lr: Weight = Field(3e-4, description="The actor's step size.")
    critic_lr: Weight = Field(3e-4, description="The critics' step size.")
    gamma: Probability = Field(0.99, description="The discount.")
    tau: Probability = Field(0.005, description="How far the targets move in each update of the actor.")
    num_critics: Whole = Field(2, ge=1, le=64, description="Targets take the smallest of their values.")
    actor_q: Literal["first", "min"] = Field("first", description="The critic that the actor climbs.")
    normalize_q: bool = Field(False, description="Divide the actor's Q by its mean magnitude.")
    policy_delay: Size = Field(2, description="Updates of the critics for each of the actor.")
    policy_noise: Weight = Field(0.2, description="σ of the noise on a target's action; actions span ±1.")
    noise_clip: Weight = Field(0.5, description="That noise's largest magnitude.")
    expl_noise: Weight = Field(0.1, description="σ of the noise on the actions taken in training.")
    actor_bc_coef: Weight = Field(0.0, description="Weight of the actor's squared distance from the stored action.")
    critic_bc_coef: Weight = Field(0.0, description="The same in the critics' targets, while training offline.")
    min_decay_coef: Probability = Field(
        0.5, description="Online, `actor_bc_coef` falls linearly to this share of itself."
    )
    use_calibration: bool = Field(False, description="A dataset row's target is at least its return-to-go.")
    reset_opts: bool = Field(False, description="Zero the optimisers' states when the offline phase ends.")
    normalize_states: bool = Field(False, description="By the dataset's mean and deviation, or else by running ones.")
    reward_scale: Number = Field(1.0, description="The critics learn from reward_scale · r + reward_shift.")
    reward_shift: Number = Field(0.0, description="See `reward_scale`.")
    actor_obs_key: str | None = Field(
        None, description="The entry of a dict observation that the actor sees. Null: all."
    )
    critic_obs_key: str | None = Field(None, description="The same for the critics.")
    her: HindsightOptions | None = None
    encoder: SharedEncoder = "mlp"
    image: Image = ImageOptions()
    actor_network: NetworkOptions = SACNetworkOptions()
    critic_network: NetworkOptions = SACNetworkOptions()
    optimiser: OptimiserOptions = AdamOptions()

    def conflicts(self) -> Iterator[tuple[str, str]]:
        yield from super().conflicts()
        if self.her and self.use_calibration:
            yield (
                "use_calibration",
                "cannot be used with hindsight replay: a stored return is that of the original goal",
            )

    def dataset_returns(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("gamma", "reward_scale", "reward_shift") if self.use_calibration}

    def conflicts_with(self, config: Any) -> Problems:
        yield from super().conflicts_with(config)
        if self.use_calibration and not config.dataset:
            yield "agent.use_calibration", "has no effect without a dataset"


class TD3Options(TD3FamilyOptions):
    """Twin delayed DDPG, for continuous actions."""

    kind: Literal["td3"] = "td3"

    def conflicts_with(self, config: Any) -> Problems:
        yield from super().conflicts_with(config)
        for name in ("critic_bc_coef", "reset_opts"):
            if getattr(self, name) and not config.offline_updates:
                yield f"agent.{name}", "has no effect without offline_updates"


_ReBRACActor = with_defaults(SACNetworkOptions, hidden_layers=3, init="edac")
_ReBRACCritic = with_defaults(_ReBRACActor, norm="layer", norm_position="after")
_ReBRACDefaults = with_defaults(
    TD3FamilyOptions,
    actor_q="min",
    normalize_q=True,
    expl_noise=0.0,
    actor_bc_coef=1.0,
    critic_bc_coef=1.0,
    actor_network=_ReBRACActor(),
    critic_network=_ReBRACCritic(),
)


class ReBRACOptions(_ReBRACDefaults):  # type: ignore[valid-type, misc]
    """TD3 held close to a dataset's actions, for learning offline and then fine-tuning."""

    kind: Literal["rebrac"] = "rebrac"

    def conflicts_with(self, config: Any) -> Problems:
        yield from super().conflicts_with(config)
        if not (config.dataset or config.offline_updates):
            yield "dataset.path", "required by rebrac"
