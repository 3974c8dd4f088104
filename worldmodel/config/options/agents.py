"""The options of the agents. A new kind of model or learner joins its union here."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from worldmodel.config.options.capabilities import AgentOptions, Problems
from worldmodel.config.options.learners import (
    ActorCriticOptions,
    DQNOptions,
    GradientPlannerOptions,
    MCTSOptions,
    MPPIOptions,
    SACLearnerOptions,
)
from worldmodel.config.options.models import (
    EnsembleOptions,
    GridModelOptions,
    LatentModelOptions,
    ObservationModelOptions,
    PerfectModelOptions,
    ReplayModelOptions,
    RSSMOptions,
    StateSpaceOptions,
)
from worldmodel.config.options.networks import EnsembleNetworkOptions, NetworkOptions, OptimiserOptions
from worldmodel.config.options.replay import HindsightOptions
from worldmodel.config.options.section import (
    ANY_PLUG_IN,
    Component,
    OnlyIf,
    PlugInOptions,
    Probability,
    Size,
    Weight,
    with_defaults,
)

LearnedModel = ObservationModelOptions | LatentModelOptions | RSSMOptions | EnsembleOptions | GridModelOptions
AnyModel = ReplayModelOptions | PerfectModelOptions | LearnedModel | PlugInOptions

_LEARNED = [options.model_fields["kind"].default for options in get_args(LearnedModel)]
IF_IMAGINING = OnlyIf("model.kind", ("perfect", *_LEARNED, ANY_PLUG_IN))
IF_LEARNED = OnlyIf("model.kind", (*_LEARNED, ANY_PLUG_IN))
IF_ONE_STEP_LEARNED = OnlyIf("model.kind", tuple(kind for kind in _LEARNED if kind != "rssm"))
IF_IMAGINE = OnlyIf("imagine", (True,))


def _kind(options: dict[str, Any], part: str) -> str:
    return options[part].value_at("kind") if part in options else ""


def _n_step(learner: Any) -> int:
    return getattr(learner, "real_n_step", None) or 1


def _history(model: Any) -> int:
    return (model.history or 1) if model and model.value_at("kind") in ("grid", "ensemble", "state_space") else 1


def _is_recurrent(model: Any) -> bool:
    kind = model and model.value_at("kind")
    return kind == "rssm" or (kind == "ensemble" and bool(model.in_effect("memory")))


def _window_too_short(length: int, model: Any) -> Problems:
    is_latent = model.value_at("kind") == "ensemble" and _is_recurrent(model)
    if is_latent and length <= (steps := model.memory.steps):
        yield "window_length", f"must be at least {steps + 1} for agent.model.memory to learn; 16 suits most tasks"
    if length < (history := _history(model)):
        yield "window_length", f"must be at least agent.model.history ({history}), not {length}"


def _conflicts_of_history(agent: Any, model: Any, config: Any) -> Problems:
    if model.value_at("kind") in ("ensemble", "state_space") and model.history:
        if not config.dataset:
            yield "agent.model.history", "needs a dataset, from which it takes its scales and its first linear fit"
        if agent.batch_size % (share := model.members * config.loop.devices_per_run):
            yield "agent.batch_size", f"must be a multiple of {share}, as each member learns from windows of its own"


class ModelBasedOptions(Component, AgentOptions):
    """A learner trained on the rollouts of a model."""

    implementation = "worldmodel.agents.model_based:ModelBasedAgent"
    splits_over_devices = loads_parts = foresees = True
    batch_options = ("batch_size", "rollout_batch_size", "learner_batch_size", "real_batch_size")

    kind: Literal["model_based"] = "model_based"
    imagine: bool = Field(True, description="False is the control: the same learner and updates, on real rows alone.")
    model: Annotated[AnyModel, IF_IMAGINE] = LatentModelOptions()
    learner: DQNOptions | ActorCriticOptions | SACLearnerOptions | PlugInOptions = DQNOptions()
    planner: Annotated[MCTSOptions | MPPIOptions | GradientPlannerOptions | PlugInOptions | None, IF_IMAGINE] = None
    # Replay has no rollouts, so it takes as many rows as the others imagine.
    batch_size: Size = Field(
        default_factory=lambda options: {"replay": 320, "rssm": 16}.get(_kind(options, "model"), 32),
        description="Windows of real rows per update: 32, or 320 for `replay` and 16 for `rssm`.",
    )
    window_length: Size = Field(
        default_factory=lambda options: max(
            16 if _is_recurrent(options.get("model")) else _history(options.get("model")),
            _n_step(options.get("learner")),
        ),
        description="Consecutive rows in each window: 1, 16 for `rssm` or with a `memory`, or the model's `history`; "
        "and at least the learner's `real_n_step`.",
    )
    window_starts: Annotated[Size | None, IF_IMAGINING] = Field(
        default_factory=lambda options: _n_step(options.get("learner")) if _kind(options, "model") == "grid" else None,
        description="Rollouts start from this many rows at the end of each window: null, for all. "
        "For `grid` it is 1, or the learner's `real_n_step`.",
    )
    horizon: Annotated[Size, IF_IMAGINING, IF_IMAGINE] = Field(
        default_factory=lambda options: 15 if _kind(options, "learner") == "actor_critic" else 10,
        description="Steps in each rollout: 10, or 15 for `actor_critic`.",
    )
    lead_in: Annotated[Size | None, IF_IMAGINING, IF_IMAGINE] = Field(
        None,
        description="Half of the rollouts start where the policy gets to in up to this many imagined steps. "
        "Null: all start at real rows.",
    )
    rollout_batch_size: Annotated[Size | None, IF_ONE_STEP_LEARNED] = Field(
        None, description="Start rollouts from a fresh batch of this size. Null: from the model's batch."
    )
    model_updates: Annotated[Size, IF_LEARNED, IF_IMAGINE] = Field(
        1, description="Gradient steps of the model in each update, each on a batch of its own."
    )
    model_averaging: Annotated[float | None, IF_LEARNED, IF_IMAGINE] = Field(
        None,
        gt=0,
        le=1,
        description="The model that is used and stored is a running mean of the trained weights, which moves by this "
        "share at each step. Null: it is the latest weights.",
    )
    learner_updates: Size = Field(1, description="Gradient steps of the learner on each update's rollouts.")
    learner_batch_size: Size | None = Field(
        None, description="Windows that each of those steps draws, with their rollouts. Null: it takes all."
    )
    real_batch_size: Size | None = Field(
        None,
        description="Fresh windows of real rows for each of those steps. Null: those that its rollouts start from.",
    )
    value_gradient: Annotated[bool, OnlyIf("model.kind", ("rssm",)), IF_IMAGINE] = Field(
        False, description="The critic's loss on real rows also trains the model, as in DreamerV3."
    )
    her: Annotated[HindsightOptions | None, OnlyIf("model.kind", ("replay",))] = None

    @property
    def used_model(self) -> Any:
        return self.model if self.imagine else ReplayModelOptions()

    def needs_discrete(self) -> bool | None:
        kinds = {part.value_at("kind") for part in (self.learner, self.in_effect("planner")) if part}
        if kinds & {"dqn", "mcts"}:
            return True
        return False if kinds & {"sac", "mppi"} else None

    def conflicts(self) -> Iterator[tuple[str, str]]:
        model, learner = self.value_at("used_model.kind"), self.value_at("learner.kind")
        sees_latents = model == "latent" or _is_recurrent(self.used_model)
        rows = "window_starts" if self.in_effect("window_starts") and not self.real_batch_size else "window_length"
        if learner in ("dqn", "sac") and _n_step(self.learner) > getattr(self, rows):
            yield "learner.real_n_step", f"must be at most agent.{rows} ({getattr(self, rows)})"
        if self.real_batch_size and learner != ANY_PLUG_IN and not getattr(self.learner, "real_n_step", None):
            yield "real_batch_size", "has no effect, as only a learner with a real_n_step learns from those rows"
        if self.in_effect("lead_in") and learner == "actor_critic":
            yield "lead_in", "is not for actor_critic, which pairs each rollout with the real row that it starts at"
        if model == "replay" and self.in_effect("planner"):
            yield "planner", "needs a model that imagines, and `replay` does not; the simulator is model.kind perfect"
        if (model, learner) == ("replay", "actor_critic"):
            reason = "it learns from rollouts of its own policy, and `replay` holds only the actions of older ones"
            yield "learner.kind", f"actor_critic needs a model that imagines: {reason}"
        if getattr(self.learner, "encoder", None) in ("conv", "image") and sees_latents:
            yield "learner.encoder", "Q sees latents here, not a grid; set agent.model.encoder instead"
        if self.in_effect("value_gradient") and (learner != "actor_critic" or self.model_updates > 1):
            yield "value_gradient", "needs the learner actor_critic, and one model update for each of its rollouts"
        yield from _window_too_short(self.window_length, self.used_model)
        if getattr(self.learner, "anchors", 0) and sees_latents:
            yield "learner.anchors", "the learner sees latents here, not a grid"
        if getattr(self.learner, "anchors", 0) and getattr(self.learner, "encoder", None) in ("conv", "image"):
            yield "learner.encoder", "must be mlp with agent.learner.anchors"
        if self.in_effect("her") and self.window_length > 1:
            yield "window_length", "must be 1 with hindsight replay, which relabels single rows"
        if (self.in_effect("window_starts") or 0) > self.window_length:
            yield "window_starts", f"must be at most window_length ({self.window_length}), not {self.window_starts}"

    def conflicts_with(self, config: Any) -> Problems:
        if config.loop.devices_per_run > 1 and self.value_at("learner.kind") == ANY_PLUG_IN:
            yield "loop.devices_per_run", "must be 1, as only our learners and their subclasses share their gradients"
        if self.used_model.kind == "perfect" and self.planner and config.eval.env:
            yield "eval.env", "cannot be searched with the perfect model, which simulates `env`"
        if self.used_model.kind == "perfect" and config.machine:
            yield "agent.model.kind", "perfect needs a simulator, which a machine has not"
        if self.used_model.kind == "perfect" and config.dataset:
            yield "agent.model.kind", "perfect starts from the simulator's states, which a dataset does not hold"
        yield from _conflicts_of_history(self, self.used_model, config)


class ModelOnlyOptions(Component, AgentOptions):
    """A model of a dataset, with no learner. `worldmodel fit` chooses these options."""

    implementation = "worldmodel.agents.model_only:ModelOnlyAgent"
    needs_rewards = has_policy = False
    takes_inputs = True

    kind: Literal["model_only"] = "model_only"
    model: (
        ObservationModelOptions | LatentModelOptions | RSSMOptions | EnsembleOptions | StateSpaceOptions | PlugInOptions
    ) = EnsembleOptions()
    batch_size: Size = Field(60, description="Windows of real rows per update.")
    window_length: Size = Field(16, description="Consecutive rows in each window.")
    check_every: Size = Field(
        100, description="Updates between checks of its forecasts on rows that it does not learn."
    )
    check_steps: Size = Field(50, description="The length of those forecasts.")
    averaging: Probability = Field(
        0.02, description="What is checked is an average of the weights, which moves this fast."
    )
    origin: list[float] | None = Field(
        None, description="Is subtracted from the observations in float64, so that a large meter's steps are learned."
    )

    def conflicts(self) -> Iterator[tuple[str, str]]:
        yield from _window_too_short(self.window_length, self.model)
        if self.origin and not getattr(self.model, "history", None):
            yield "origin", "needs an ensemble with a history"
        if getattr(self.model, "extra_losses", None) or getattr(self.model, "stored_states", False):
            yield "model", "extra_losses and stored_states need the agent model_based"

    def conflicts_with(self, config: Any) -> Problems:
        if config.env or config.steps:
            yield "agent.kind", "model_only has no policy, so it takes a dataset, no env, and 0 steps"
        yield from _conflicts_of_history(self, self.model, config)


class DPCOptions(Component, AgentOptions):
    """A plant's policy, which descends its cost through a fitted model. `worldmodel train --model` sets it up."""

    implementation = "worldmodel.agents.dpc:DPC"
    loads_parts = takes_inputs = solves_problems = foresees = True

    kind: Literal["dpc"] = "dpc"
    model: StateSpaceOptions = StateSpaceOptions()
    batch_size: Size = Field(20, description="Stretches of the log that are played in each update.")
    horizon: Size = Field(96, description="The steps of each.")
    lr: Weight = Field(0.003, description="The step size.")
    halving: Size = Field(300, description="It is divided by 1 + updates / halving.")
    online_lr: Weight = Field(0.0004, description="On a machine, the step size once that takes steps.")
    adaptation: Probability = Field(
        0.01, description="There, the share of the way to its best fit that the linear model moves in each update."
    )
    network: NetworkOptions = with_defaults(EnsembleNetworkOptions, hidden_units=96)()
    optimiser: OptimiserOptions = with_defaults(OptimiserOptions, eps=1e-8, weight_decay=0.0, clip_norm=1.0)()

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if self.batch_size % (half := self.model.members // 2):
            yield "batch_size", f"must be a multiple of {half}, as each member that plans has stretches of its own"

    def conflicts_with(self, config: Any) -> Problems:
        usual = StateSpaceOptions()
        of_training = "lr", "optimiser", *(name for name, _ in usual if name.endswith("_weight"))
        for name in ("extra_losses", "ignored", *(() if config.machine else of_training)):
            if getattr(self.model, name) != getattr(usual, name):
                yield f"agent.model.{name}", "has no effect, as the model stays as it was fitted"
        for name in ("online_lr", "adaptation"):
            if not config.machine and getattr(self, name) != DPCOptions.model_fields[name].default:
                yield f"agent.{name}", "has no effect without a machine"
        if (config.steps and not config.machine) or not (config.dataset and config.dataset.observations):
            yield "agent.kind", "dpc learns in the model of a table, so it takes that as its dataset, and 0 steps"
        elif config.env and config.dataset.inputs:
            yield "env", "cannot give this policy its inputs; use load_policy, or its assess"
        if config.machine and self.batch_size % self.model.members:
            yield "agent.batch_size", f"must be a multiple of {self.model.members}, as each member goes on learning"


class AutoOptions(ModelBasedOptions):
    """The recommended agent: a `model_based` one, chosen for the task. Any option of that kind overrules the choice."""

    kind: Literal["auto"] = "auto"  # type: ignore[assignment]
    model: Annotated[AnyModel, IF_IMAGINE] = EnsembleOptions()
    memory: bool | None = Field(
        None, description="Whether it remembers the episode so far. Null: yes, but not on grids, symbols or a dataset."
    )
    effort: float | None = Field(
        None,
        ge=0.1,
        le=100,
        description="Multiplies the computation for each real step. Null: 1, or up to 4 in a run of few steps.",
    )

    def needs_discrete(self) -> bool | None:
        return super().needs_discrete() if "kind" in self.learner.model_fields_set else None

    def idle_options(self) -> Iterator[tuple[str, OnlyIf]]:
        """Which others apply is known only once the choice has been made, and then the kind is `model_based`."""
        return ((name, mark) for name, mark in super().idle_options() if mark is IF_IMAGINE)

    def conflicts(self) -> Iterator[tuple[str, str]]:
        return iter(())
