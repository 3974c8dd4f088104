"""The options of the learners, and of the planners that act for them."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from worldmodel.config.options.networks import (
    ActorCriticNetworkOptions,
    DecayedAdamOptions,
    DreamerOptimiserOptions,
    Encoder,
    HeadOptions,
    Image,
    ImageOptions,
    NetworkOptions,
    NormalisedNetworkOptions,
    OptimiserOptions,
    SharedEncoder,
    TwoHotOptions,
)
from worldmodel.config.options.section import (
    Component,
    Number,
    OnlyIf,
    Positive,
    Probability,
    Section,
    Size,
    Weight,
    Whole,
    with_defaults,
)


class OffPolicyOptions(Component):
    """What the learners that can mix real rows with imagined ones have in common."""

    kind: str
    normalize_data: bool = Field(
        False, description="Divide rewards by their running size, and standardise features that are observations."
    )
    reward_size: Annotated[float, OnlyIf("normalize_data", (True,))] = Field(
        0.2, ge=1e-6, le=1e6, description="The root mean square that rewards are scaled to."
    )
    scale_rows: Annotated[Size | None, OnlyIf("normalize_data", (True,))] = Field(
        None, description="Scale observations by this many first rows, and squash outliers. Null: by all, and clip."
    )
    anchors: Whole = Field(
        0, ge=0, le=64, description="Also read a grid as it looks from this many single objects, such as the player."
    )
    real_n_step: Size | None = Field(
        None, description="Learn from real rows too, by returns of this many steps. Null: from rollouts alone."
    )
    rollout_lambda: float = Field(0.0, ge=0, le=1, description="The λ of the returns along rollouts. 0 is one step.")
    eval_averaging: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Evaluate an average of the policy's weights, which moves this far in each update. Null: the last.",
    )


class DQNOptions(OffPolicyOptions):
    """Q-learning, for discrete actions."""

    implementation = "worldmodel.learners.dqn:DQN"
    kind: Literal["dqn"] = "dqn"
    lr: Weight = Field(2e-4, description="Q's step size.")
    gamma: Probability = Field(0.9, description="The discount.")
    exploration: Literal["softmax", "epsilon_greedy"] = Field(
        "softmax", description="The policy of training, real and imagined."
    )
    temperature: Annotated[Positive, OnlyIf("exploration", ("softmax",))] = Field(
        0.1, description="Actions are drawn from softmax(Q / temperature)."
    )
    epsilon: Annotated[Probability, OnlyIf("exploration", ("epsilon_greedy",))] = Field(
        0.1, description="The chance of a uniform action."
    )
    double: bool = Field(False, description="Double DQN: the online network chooses the next action.")
    dueling: bool = Field(False, description="Q is a value of the state, plus advantages whose mean is 0.")
    gap_increase: float = Field(
        0.0,
        ge=0,
        lt=1,
        description="An action's target loses this share of its gap to the best, so noise reorders fewer.",
    )
    use_target: bool = Field(True, description="Bootstrap from a copy of Q instead of Q itself.")
    target_period: Annotated[Size, OnlyIf("use_target", (True,))] = Field(100, description="Updates between copies.")
    target_tau: Annotated[float, OnlyIf("use_target", (True,))] = Field(
        1.0, gt=0, le=1, description="How far the copy then moves towards Q."
    )
    encoder: Encoder = Field("mlp", description="Puts convolutions before the MLP: `conv` for a grid, or `image`.")
    image: Image = ImageOptions()
    network: NetworkOptions = NetworkOptions()
    optimiser: OptimiserOptions = OptimiserOptions()


_SoftDefaults = with_defaults(OffPolicyOptions, normalize_data=True, real_n_step=3, rollout_lambda=0.9)


class SACLearnerOptions(_SoftDefaults):  # type: ignore[valid-type, misc]
    """Soft actor-critic, for continuous actions, on real and imagined rows."""

    implementation = "worldmodel.learners.sac:SAC"
    kind: Literal["sac"] = "sac"
    actor_lr: Weight = Field(1e-3, description="The actor's step size.")
    critic_lr: Weight = Field(1e-3, description="The critics' step size.")
    alpha_lr: Weight = Field(3e-3, description="The step size of log α, which starts at log 0.01.")
    gamma: Probability = Field(0.99, description="The discount.")
    tau: Probability = Field(0.05, description="How far the target critics move towards the critics in each update.")
    target_entropy: Number = Field(-0.5, description="For each dimension of the actions.")
    num_critics: Whole = Field(2, ge=1, le=64, description="The mean of their values is used.")
    pessimism: Probability = Field(0.0, description="Moves that value from the critics' mean to their smallest.")
    through_model: bool = Field(
        False, description="The actor's gradient passes through the model's rollouts, and not only through the critics."
    )
    actor_stride: Annotated[Size, OnlyIf("through_model", (False,))] = Field(
        2, description="The actor learns on one in this many of the critics' rows."
    )
    encoder: SharedEncoder = "mlp"
    image: Image = ImageOptions()
    network: NetworkOptions = NormalisedNetworkOptions()
    optimiser: OptimiserOptions = DecayedAdamOptions()


class ActorCriticOptions(Component):
    """Dreamer's actor-critic, for discrete or continuous actions."""

    implementation = "worldmodel.learners.actor_critic:ActorCritic"
    kind: Literal["actor_critic"] = "actor_critic"
    actor_lr: Weight = Field(3e-4, description="The actor's step size.")
    critic_lr: Weight = Field(3e-4, description="The critic's step size.")
    gamma: Probability = Field(0.99, description="The discount.")
    return_lambda: Probability = Field(0.95, description="The λ of the λ-returns.")
    entropy_weight: Weight = Field(3e-3, description="Weight of the policy's entropy.")
    unimix: float | None = Field(
        None, ge=0, lt=1, description="The share of a discrete policy that is uniform. Null: 0.01."
    )
    weighting: bool = Field(True, description="Weight imagined steps by their discounted chance of being reached.")
    return_norm: bool = Field(True, description="Divide advantages by the returns' spread, where it exceeds 1.")
    slow_target: bool = Field(False, description="Bootstrap from the slow critic instead of the critic.")
    tau: Probability = Field(0.02, description="How far the slow critic moves towards the critic.")
    target_period: Size = Field(1, description="Updates between those moves.")
    slow_weight: Weight = Field(1.0, description="Weight of the critic's pull towards the slow critic.")
    replay_weight: Weight = Field(0.3, description="Weight of the critic's loss on the real rows.")
    eval_greedy: bool = Field(False, description="Evaluate the policy's mode instead of its samples.")
    network: NetworkOptions = ActorCriticNetworkOptions()
    optimiser: OptimiserOptions = DreamerOptimiserOptions()
    critic_head: HeadOptions = TwoHotOptions()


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


class GradientPlannerOptions(Component, PlannerOptions):
    """Plans that follow the gradient of their return through the model, for continuous actions."""

    implementation = "worldmodel.planners.gradient:GradientPlanner"
    kind: Literal["gradient"] = "gradient"
    horizon: Count = Field(16, description="Steps in each plan.")
    policy_samples: Count = Field(3, description="Plans that the learner's policy proposes, beside the last one.")
    iterations: Count = Field(10, description="Gradient steps for each decision.")
    step_size: Positive = Field(0.3, description="Of the first of those, in actions whose bounds are ±1.")
    std: Weight = Field(0.1, description="Of the noise that explores.")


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
