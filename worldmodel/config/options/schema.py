"""The options of one set-up. Sweeps and variants make several of these from one file."""

import math
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationInfo, field_validator

from worldmodel.config.options.agents import AutoOptions, DPCOptions, ModelBasedOptions, ModelOnlyOptions
from worldmodel.config.options.capabilities import AgentOptions, Problems
from worldmodel.config.options.machine import MachineOptions
from worldmodel.config.options.model_free import CRLOptions, ReBRACOptions, SACOptions, TD3Options
from worldmodel.config.options.plug_ins import Unloaded, shown_name
from worldmodel.config.options.population import PopulationOptions
from worldmodel.config.options.replay import DatasetOptions, InitFromOptions
from worldmodel.config.options.section import OnlyIf, Period, PlugInOptions, Section, Size, Steps, Whole

if TYPE_CHECKING:  # a plug-in's section is made when it is parsed, from both of these

    class AnyAgentPlugIn(PlugInOptions, AgentOptions): ...
else:
    AnyAgentPlugIn = PlugInOptions


class EnvOptions(Section):
    """Required, unless the run is offline only. Keys besides these are the environment's own options.

    It also takes `frame_stack`, `pixels`, `workers`, `keep`, `observation_noise` and `action_delay`.
    If it has options of those names, ours go under `wrap`.
    """

    model_config = ConfigDict(extra="allow")

    name: Any = Field(
        description="A built-in name; `LIBRARY/NAME`, for gymnax, gymnasium, brax, playground, craftax, navix "
        "or atari; or `module:factory`."
    )
    max_episode_steps: Size | None = Field(None, description="Truncate episodes here. Null: the task's own limit.")
    action_repeat: Size = Field(1, description="Simulator steps per decision; their rewards are summed.")
    sticky_actions: float = Field(0.0, ge=0, lt=1, description="The chance that the last action is kept instead.")
    episodic: bool | None = Field(
        None, description="Score by return (true) or reward per step (false). Null: as the task says."
    )


class BurstOptions(Section):
    """Stretches in which one random action is repeated, until the task starts to pay. Continuous ones lie at bounds."""

    share: float = Field(0.2, ge=0, le=1, description="The share of steps that are in a burst, at first.")
    length: float = Field(10.0, ge=1, le=1e6, description="Steps in a burst, on average.")
    fade_steps: Size = Field(10_000, description="The share falls to 0 over this many steps,")
    fade_rewards: Size = Field(10, description="or over this many steps with a positive reward, if that is sooner.")


class LoopOptions(Section):
    num_envs: Size = Field(1, description="Environments stepped together in each run, or by each member.")
    steps_per_iter: Size = Field(1, description="Steps in each environment per iteration.")
    updates_per_iter: Size = Field(
        1,
        description="Updates per iteration: 1; `sac` and `crl` make one per 16 steps, `td3` and `rebrac` one per step.",
    )
    learning_starts: Steps = Field(1000, description="Steps before the first iteration with updates.")
    random_steps: Steps = Field(0, description="Steps at the start that take uniform actions.")
    random_hold: float = Field(1.0, ge=1, le=1e6, description="For how many steps each of those is kept, on average.")
    bursts: BurstOptions | None = None
    random_shift: Whole = Field(
        0, ge=0, le=64, description="Move each drawn window's images by up to this many pixels."
    )
    buffer_size: Size = Field(100_000, description="Rows of replay.")
    favour_recent: bool = Field(
        False, description="A row's chance to be drawn falls evenly with its age, from twice the usual to 0."
    )
    deterministic: bool = Field(
        False, description="On a GPU, give the same bits at every launch, so that resuming is exact. It is slower."
    )
    devices_per_run: Size = Field(
        1, description="Split each run's environments, replay and batch over this many devices."
    )


class EvalOptions(Section):
    every: Period = Field(1000, description="Steps between evaluations.")
    every_updates: Period | None = Field(None, description="Offline updates between evaluations. Null: as `every`.")
    seed: Whole | None = Field(
        None, ge=0, lt=2**32, description="Play the same episodes every time, drawn from this. Null: fresh ones."
    )
    reference_scores: list[float] | None = Field(
        None, description="The returns [low, high] that `normalized_score` maps to 0 and 100. Null: a Minari dataset's."
    )
    episodes: Size = Field(32, description="Fresh environments per evaluation.")
    max_steps: Size | None = Field(
        None,
        description="Steps played in each. Null: until the episode ends; "
        "100 on the paper's tasks, and on a continuing task with no time limit.",
    )
    step_cap: Annotated[Size, OnlyIf("max_steps", (None,))] = Field(
        27_000, description="Where a task states no time limit, episodes are cut here, with a warning."
    )
    env: EnvOptions | None = Field(None, description="Evaluate on this task instead; same form as `env`.")
    video_every: Period | None = Field(None, description="Steps between GIFs, each made at the next evaluation.")
    keep_params: bool = Field(False, description="Store the parameters at every evaluation.")
    model_errors: bool = Field(True, description="Measure a learned model's open-loop errors at every evaluation.")

    def conflicts(self) -> Problems:
        if (scores := self.reference_scores) is not None and not (len(scores) == 2 and scores[0] < scores[1]):
            yield "reference_scores", f"must be [low, high], not {scores}"


class CheckpointOptions(Section):
    every: Period | None = Field(
        None, description="Steps, or offline updates, between checkpoints. Null: every ten minutes."
    )
    keep: Whole = Field(2, ge=0, le=10**6, description="Checkpoints kept. 0 writes none, so nothing can resume.")


class WandbOptions(Section):
    """Off unless given; `{}` is enough."""

    project: str = Field("worldmodel", description="The Weights & Biases project.")
    entity: str | None = Field(None, description="The team. Null: your default.")


class LogOptions(Section):
    tensorboard: bool = Field(False, description="Write TensorBoard events into the run folder.")
    wandb: WandbOptions | None = None


class ReportOptions(Section):
    """How plots and reports name this set-up. A suite fills it in."""

    method: str | None = Field(None, description="In place of the variant's label. Null: none.")
    task: str | None = Field(None, description="In place of the environment's name. Null: that name.")
    suite: str | None = Field(None, description="The suite whose floors and published scores are shown.")


class Config(Section):
    env: EnvOptions | None = None
    agent: (
        ModelBasedOptions
        | AutoOptions
        | SACOptions
        | CRLOptions
        | TD3Options
        | ReBRACOptions
        | ModelOnlyOptions
        | DPCOptions
        | AnyAgentPlugIn
    ) = AutoOptions()
    steps: Steps = Field(20_000, description="Environment steps of each run, over all its environments and members.")
    offline_updates: Steps = Field(0, description="Updates on the `dataset` alone, before any step.")
    seed: Whole = Field(0, ge=0, lt=2**32, description="With its number, this fixes every draw of a run.")
    num_seeds: Size = Field(4, description="Runs of each set-up, numbered from 0.")
    precision: Literal["float32", "bfloat16"] = Field(
        "float32", description="Of the networks' matrix products. `bfloat16` is for accelerators."
    )
    migrated: str | None = Field(
        None,
        description="Leave it unset. A stored run gets it if it needs a wrapper to go on as it began.",
    )
    loop: LoopOptions = Field(LoopOptions(), validate_default=True)
    init_from: InitFromOptions | None = None
    dataset: DatasetOptions | None = None
    machine: MachineOptions | None = None
    population: PopulationOptions | None = None
    eval: EvalOptions = EvalOptions()
    checkpoint: CheckpointOptions = CheckpointOptions()
    log: LogOptions = LogOptions()
    report: ReportOptions | None = None

    @field_validator("loop")
    @classmethod
    def _with_the_agents_ratio(cls, loop: LoopOptions, info: ValidationInfo) -> LoopOptions:
        steps_per_update = getattr(info.data.get("agent"), "steps_per_update", None)
        if "updates_per_iter" in loop.model_fields_set or not steps_per_update:
            return loop
        updates = math.ceil(loop.num_envs * loop.steps_per_iter / steps_per_update)
        return loop.model_copy(update={"updates_per_iter": updates})

    @property
    def total_envs(self) -> int:
        return self.loop.num_envs * (self.population.size if self.population else 1)

    def conflicts(self) -> Problems:
        """Options of different sections that are valid alone, but not together."""
        yield from _with_a_dataset(self) if self.dataset else _without_a_dataset(self)
        yield from _on_a_machine(self) if self.machine else ()
        if self.eval.every_updates and not self.offline_updates:
            yield "eval.every_updates", "has no effect without offline_updates"
        if self.population and self.population.pbt and not self.steps:
            yield "population.pbt", "has no effect when steps is 0, as its rounds are online"
        if not isinstance(self.agent, Unloaded):  # whose declarations are not known
            yield from _beyond_the_agent(self)
            yield from _of_the_sizes(self)
            yield from self.agent.conflicts_with(self)


def _beyond_the_agent(config: Any) -> Problems:
    agent, name = config.agent, shown_name(config.agent.kind)
    if config.init_from and not agent.loads_parts and (config.init_from.freeze or not config.machine):
        yield "init_from", f"loads a model or a learner, and {name} has neither"
    if config.dataset and (config.dataset.inputs or config.dataset.immediate) and not agent.takes_inputs:
        yield (
            f"dataset.{'inputs' if config.dataset.inputs else 'immediate'}",
            f"are for `fit` and `train --model`; to {name}, inputs are observations",
        )
    for option in config.dataset.problem_options if config.dataset and not agent.solves_problems else ():
        yield f"dataset.{option}", "is for `train --model`, in a model that this release's `fit` made of a table"
    if config.loop.devices_per_run > 1 and not agent.splits_over_devices:
        yield "loop.devices_per_run", f"must be 1, as {name} does not declare splits_over_devices"
    if config.population and not agent.joins_populations:
        yield "population", f"takes td3, rebrac, sac, or a plug-in that declares joins_populations, not {name}"
    elif config.population:
        yield from ((f"population.{path}", reason) for path, reason in config.population.conflicts_with(agent))


def _of_the_sizes(config: Any) -> Problems:
    agent, loop = config.agent, config.loop
    divided = {"loop.num_envs": loop.num_envs} | {f"agent.{x}": getattr(agent, x) for x in agent.batch_options}
    for path, size in divided.items():
        if (size or 0) % loop.devices_per_run:
            yield path, f"must be a multiple of loop.devices_per_run ({loop.devices_per_run}), not {size}"
    rows = agent.rows_per_window() * loop.num_envs
    for name in ("learning_starts", "buffer_size"):
        if config.steps and agent.rows_per_window() > 1 and (given := getattr(loop, name)) < rows:
            yield f"loop.{name}", f"must be at least agent.window_length × loop.num_envs = {rows}, not {given}"


def _without_a_dataset(config: Any) -> Problems:
    if config.offline_updates:
        yield "dataset.path", "required by offline_updates"
    elif not config.steps:
        yield "steps", "must be at least 1, unless there is a dataset and offline_updates"


def _with_a_dataset(config: Any) -> Problems:
    if not (config.steps or config.offline_updates):
        yield "offline_updates", "must be at least 1 when steps is 0"
    for name in ("action_low", "action_high"):
        if config.env and getattr(config.dataset, name):
            yield f"dataset.{name}", "has no effect, as the bounds are the environment's"
    if not (config.env or config.machine) and (config.steps or config.eval.env or config.eval.video_every):
        yield "env", "required, unless steps is 0 and nothing is evaluated"


def _on_a_machine(config: Any) -> Problems:
    for path in ("num_seeds", "loop.num_envs", "loop.devices_per_run"):
        if config.value_at(path) > 1:
            yield path, "must be 1, as there is one machine"
    if config.population:
        yield "population", "needs an environment for each member, and there is one machine"
    for name in ("env", "video_every"):
        if getattr(config.eval, name):
            yield f"eval.{name}", "has no effect on a machine, whose scores are those of its training"
    if not config.steps:
        yield "steps", "must be at least 1 on a machine"
