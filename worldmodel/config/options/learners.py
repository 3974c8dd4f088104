"""The options of the learners."""

from typing import Annotated, Literal

from pydantic import Field

from worldmodel.config.options.networks import (
    ActorCriticNetworkOptions,
    DreamerOptimiserOptions,
    Encoder,
    HeadOptions,
    NetworkOptions,
    OptimiserOptions,
    TwoHotOptions,
)
from worldmodel.config.options.section import Component, OnlyIf, Positive, Probability, Size, Weight


class DQNOptions(Component):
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
    use_target: bool = Field(True, description="Bootstrap from a copy of Q instead of Q itself.")
    target_period: Annotated[Size, OnlyIf("use_target", (True,))] = Field(100, description="Updates between copies.")
    encoder: Encoder = Field("mlp", description="`conv` puts convolutions before the MLP, if Q sees a grid.")
    network: NetworkOptions = NetworkOptions()
    optimiser: OptimiserOptions = OptimiserOptions()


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
