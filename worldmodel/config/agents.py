"""The options of agents, models and learners. A new kind joins its union here."""

from typing import Annotated, Any, Literal

from pydantic import Field

from worldmodel.config.section import (
    TRACED,
    Component,
    OnlyIf,
    Positive,
    Probability,
    Section,
    Size,
    Weight,
    Whole,
)

Decay = Annotated[float, Field(ge=0, le=0.9999999), TRACED]
IF_GAUSSIAN = OnlyIf("latent", ("gaussian", "tanh_gaussian"))
IF_IMAGINING = OnlyIf("model.kind", ("perfect", "observation", "latent"))
IF_LEARNED = OnlyIf("model.kind", ("observation", "latent"))


class NetworkOptions(Section):
    hidden_layers: Whole = Field(3, ge=0, le=256, description="Hidden layers of each MLP.")
    hidden_units: Size = Field(200, description="Units in each hidden layer.")
    activation: Literal["elu", "relu", "silu"] = Field("elu", description="The hidden layers' activation.")


class OptimiserOptions(Section):
    b1: Decay = Field(0.9, description="Adam's decay of the mean gradient.")
    b2: Decay = Field(0.99, description="Adam's decay of the squared gradient.")
    eps: Positive = Field(1e-5, description="Added to Adam's denominator.")
    weight_decay: Probability = Field(1e-6, description="The share taken off each weight, not scaled by `lr`.")


class ReplayModelOptions(Component):
    """The stored transitions themselves."""

    implementation = "worldmodel.models.replay:ReplayModel"
    kind: Literal["replay"] = "replay"


class PerfectModelOptions(Component):
    """The true simulator, started from stored states."""

    implementation = "worldmodel.models.perfect:PerfectModel"
    kind: Literal["perfect"] = "perfect"


class LearnedModelOptions(Component):
    kind: str
    lr: Weight = Field(2e-4, description="The model's step size.")
    obs_loss: Literal["bernoulli", "gaussian"] | None = Field(
        None, description="The observations' likelihood. Null: Bernoulli for bool, else Gaussian."
    )
    obs_weight: Weight = Field(1.0, description="Weight of the observation loss.")
    reward_weight: Weight = Field(1.0, description="Weight of the reward loss.")
    continuation_weight: Weight = Field(1.0, description="Weight of the continuation loss.")
    network: NetworkOptions = NetworkOptions()
    optimiser: OptimiserOptions = OptimiserOptions()


class ObservationModelOptions(LearnedModelOptions):
    """A learned model of the next observation."""

    implementation = "worldmodel.models.observation:ObservationModel"
    kind: Literal["observation"] = "observation"
    next_obs: Literal["sample", "mode"] | None = Field(
        None, description="How rollouts draw observations. Null: sample if Bernoulli, else mode."
    )


class LatentModelOptions(LearnedModelOptions):
    """A learned model of a categorical, Gaussian or tanh-Gaussian latent state."""

    implementation = "worldmodel.models.latent:LatentModel"
    kind: Literal["latent"] = "latent"
    latent: Literal["categorical", "gaussian", "tanh_gaussian"] = Field(
        "categorical", description="The kind of latent variable."
    )
    num_latents: Size = Field(32, description="Latent variables.")
    num_classes: Annotated[Size, OnlyIf("latent", ("categorical",))] = Field(
        32, description="Classes of each variable."
    )
    std_act: Annotated[Literal["softplus", "sigmoid", "sigmoid2"], IF_GAUSSIAN] = Field(
        "softplus", description="Makes σ positive; `sigmoid2` is 2·sigmoid(x/2)."
    )
    min_std: Annotated[float, IF_GAUSSIAN] = Field(0.0, ge=0, le=1e6, description="Added to the posterior's σ.")
    learn_obs_std: bool = Field(False, description="Learn a Gaussian decoder's σ instead of fixing it at 1.")
    kl_prior_weight: Weight = Field(0.8, description="Weight of the KL that trains the prior.")
    kl_posterior_weight: Weight = Field(0.2, description="Weight of the KL that trains the encoder.")
    entropy_weight: Weight = Field(0.0, description="Weight of the posterior's KL to uniform, or to N(0, I).")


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
    network: NetworkOptions = NetworkOptions()
    optimiser: OptimiserOptions = OptimiserOptions()


def _default_batch_size(options: dict[str, Any]) -> int:
    """Replay has no rollouts, so it takes as many rows as the others imagine."""
    return 320 if isinstance(options.get("model"), ReplayModelOptions) else 32


class ModelBasedOptions(Component):
    """A learner trained on the rollouts of a model."""

    implementation = "worldmodel.agents.model_based:ModelBasedAgent"
    kind: Literal["model_based"] = "model_based"
    model: ReplayModelOptions | PerfectModelOptions | ObservationModelOptions | LatentModelOptions = (
        LatentModelOptions()
    )
    learner: DQNOptions = DQNOptions()
    batch_size: Size = Field(
        default_factory=_default_batch_size, description="Real rows per update: 32, or 320 for `replay`."
    )
    horizon: Annotated[Size, IF_IMAGINING] = Field(10, description="Steps in each rollout.")
    rollout_batch_size: Annotated[Size | None, IF_LEARNED] = Field(
        None, description="Start rollouts from a fresh batch of this size. Null: from the model's batch."
    )
