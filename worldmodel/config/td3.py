"""The options of TD3, and of ReBRAC, which is the same agent with other defaults."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from worldmodel.config.hindsight import HindsightOptions
from worldmodel.config.networks import AdamOptions, NetworkOptions, OptimiserOptions, SACNetworkOptions
from worldmodel.config.section import Component, Number, Probability, Size, Weight, Whole, with_defaults


class TD3FamilyOptions(Component):
    implementation = "worldmodel.agents.td3:TD3"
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
    actor_network: NetworkOptions = SACNetworkOptions()
    critic_network: NetworkOptions = SACNetworkOptions()
    optimiser: OptimiserOptions = AdamOptions()

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if self.her and self.use_calibration:
            yield (
                "use_calibration",
                "cannot be used with hindsight replay: a stored return is that of the original goal",
            )


class TD3Options(TD3FamilyOptions):
    """Twin delayed DDPG, for continuous actions."""

    kind: Literal["td3"] = "td3"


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
