"""The options of SAC and contrastive RL, which share a policy with a learned temperature."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from worldmodel.config.hindsight import HindsightOptions
from worldmodel.config.networks import (
    AdamOptions,
    NetworkOptions,
    OptimiserOptions,
    ResidualNetworkOptions,
    SACNetworkOptions,
)
from worldmodel.config.section import TRACED, Component, Number, OnlyIf, PlugIn, Probability, Size, Weight, Whole

LOSSES = (
    *("infonce", "infonce_backward", "symmetric_infonce", "flatnce", "flatnce_backward"),
    *("binary", "dpo", "ipo", "sppo", "fb"),
)
ENERGIES = ("l2", "l2_no_sqrt", "l1", "dot", "cos")

IF_ENTROPY = OnlyIf("disable_entropy", (False,))


class SoftAgentOptions(Component):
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
    kind: Literal["sac"] = "sac"
    gamma: Probability = Field(0.99, description="The discount.")
    tau: Probability = Field(0.005, description="How far the target critics move towards the critics in each update.")
    num_critics: Whole = Field(2, ge=1, le=64, description="The smallest of their values is used.")
    reward_scale: Number = Field(1.0, description="Multiplies the rewards that the critics learn from.")
    normalize_states: bool = Field(False, description="Scale observations by their running mean and deviation.")
    her: HindsightOptions | None = None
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
