"""The options of the planners."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from worldmodel.config.options.section import Component, Positive, Section, Size, Weight, Whole

Count = Annotated[Whole, Field(ge=1, le=100_000)]


class PlannerOptions(Section):
    in_training: bool = Field(True, description="Search to collect experience too, not only in evaluations.")


class MCTSOptions(Component, PlannerOptions):
    """Gumbel MuZero's tree search, for discrete actions."""

    implementation = "worldmodel.planners.mcts:MCTS"
    kind: Literal["mcts"] = "mcts"
    simulations: Count = Field(32, description="Nodes added to the tree for each decision.")
    rollout_steps: Whole = Field(
        0, ge=0, le=10_000, description="Steps of the learner's policy from each leaf, before its value is asked."
    )
    max_depth: Size | None = Field(None, description="Of the tree. Null: no limit.")
    value_scale: Positive = Field(0.1, description="How much the values found outweigh the learner's policy.")


class MPPIOptions(Component, PlannerOptions):
    """Model-predictive path integral control, for continuous actions."""

    implementation = "worldmodel.planners.mppi:MPPI"
    kind: Literal["mppi"] = "mppi"
    horizon: Count = Field(16, description="Steps in each sequence of actions.")
    samples: Count = Field(128, description="Sequences scored in each iteration.")
    policy_samples: Whole = Field(8, ge=0, description="How many of them the learner's policy proposes.")
    iterations: Count = Field(2, description="Times that the distribution is refitted for each decision.")
    temperature: Positive = Field(0.1, description="Of the sequences' weights, in standard deviations of the returns.")
    std: Weight = Field(1.0, description="Of the first iteration's actions, whose bounds are ±1.")
    min_std: Weight = Field(0.1, description="Of later iterations' actions, and of the noise that explores.")

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if self.policy_samples >= self.samples:
            yield "policy_samples", f"must be below samples ({self.samples}), not {self.policy_samples}"
