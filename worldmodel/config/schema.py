"""The options of one set-up. Sweeps and variants make several of these from one file."""

from collections.abc import Iterator
from typing import Any

from pydantic import ConfigDict, Field, ValidationInfo, field_validator

from worldmodel.config.agents import ModelBasedOptions
from worldmodel.config.section import Period, Section, Size, Steps, Whole
from worldmodel.config.soft_agents import CRLOptions, SACOptions, SoftAgentOptions


class EnvOptions(Section):
    """Keys besides these are the environment's own options."""

    model_config = ConfigDict(extra="allow")

    name: Any = Field(
        description="A built-in name, `gymnax/ID`, `gymnasium/ID`, `brax/NAME`, `playground/NAME` or `module:factory`."
    )
    max_episode_steps: Size | None = Field(None, description="Truncate episodes here. Null: the task's own limit.")
    action_repeat: Size = Field(1, description="Simulator steps per decision; their rewards are summed.")
    sticky_actions: float = Field(0.0, ge=0, lt=1, description="The chance that the last action is kept instead.")
    episodic: bool | None = Field(
        None, description="Score by return (true) or reward per step (false). Null: as the task says."
    )


class LoopOptions(Section):
    num_envs: Size = Field(1, description="Environments stepped together in each run.")
    steps_per_iter: Size = Field(1, description="Steps in each environment per iteration.")
    updates_per_iter: Size = Field(1, description="Updates per iteration: 1, or for `sac` and `crl` one per 16 steps.")
    learning_starts: Steps = Field(1000, description="Steps before the first iteration with updates.")
    random_steps: Steps = Field(0, description="Steps at the start that take uniform actions.")
    buffer_size: Size = Field(100_000, description="Rows of replay.")
    devices_per_run: Size = Field(
        1, description="Split each run's environments, replay and batch over this many devices."
    )


class EvalOptions(Section):
    every: Period = Field(1000, description="Steps between evaluations.")
    episodes: Size = Field(32, description="Fresh environments per evaluation.")
    max_steps: Size | None = Field(
        None, description="Steps played in each. Null: the task's time limit, or 100 if it has none."
    )
    env: EnvOptions | None = Field(None, description="Evaluate on this task instead; same form as `env`.")
    video_every: Period | None = Field(None, description="Steps between GIFs, each made at the next evaluation.")
    keep_params: bool = Field(False, description="Store the parameters at every evaluation.")
    model_errors: bool = Field(True, description="Measure a learned model's open-loop errors at every evaluation.")


class CheckpointOptions(Section):
    every: Period | None = Field(None, description="Steps between checkpoints. Null: every ten minutes.")
    keep: Whole = Field(2, ge=0, le=10**6, description="Checkpoints kept. 0 writes none, so nothing can resume.")


class WandbOptions(Section):
    """Off unless given; `{}` is enough."""

    project: str = Field("worldmodel", description="The Weights & Biases project.")
    entity: str | None = Field(None, description="The team. Null: your default.")


class LogOptions(Section):
    tensorboard: bool = Field(False, description="Write TensorBoard events into the run folder.")
    wandb: WandbOptions | None = None


class Config(Section):
    env: EnvOptions
    agent: ModelBasedOptions | SACOptions | CRLOptions
    steps: Period = Field(20_000, description="Environment steps of each run, over all its environments.")
    seed: Whole = Field(0, ge=0, lt=2**32, description="With its number, this fixes every draw of a run.")
    num_seeds: Size = Field(4, description="Runs of each set-up, numbered from 0.")
    loop: LoopOptions = Field(LoopOptions(), validate_default=True)
    eval: EvalOptions = EvalOptions()
    checkpoint: CheckpointOptions = CheckpointOptions()
    log: LogOptions = LogOptions()

    @field_validator("loop")
    @classmethod
    def _with_the_agents_ratio(cls, loop: LoopOptions, info: ValidationInfo) -> LoopOptions:
        if "updates_per_iter" in loop.model_fields_set or not isinstance(info.data.get("agent"), SoftAgentOptions):
            return loop
        return loop.model_copy(update={"updates_per_iter": -(-loop.num_envs * loop.steps_per_iter // 16)})

    def conflicts(self) -> Iterator[tuple[str, str]]:
        loop, parts = self.loop, self.loop.devices_per_run
        for path in ("loop.num_envs", "agent.batch_size", "agent.rollout_batch_size"):
            section, name = path.split(".")
            if (size := getattr(getattr(self, section), name, None) or 0) % parts:
                yield path, f"must be a multiple of loop.devices_per_run ({parts}), not {size}"
        if isinstance(self.agent, SoftAgentOptions):
            if loop.buffer_size < (least := max(loop.num_envs * loop.steps_per_iter, loop.learning_starts)):
                yield "loop.buffer_size", f"must hold an iteration's rows, and loop.learning_starts: at least {least}"
            if loop.learning_starts >= self.steps:
                yield "loop.learning_starts", f"must be below steps ({self.steps}), or nothing is learned"
        length = getattr(self.agent, "window_length", 1)
        rows = length * self.loop.num_envs
        for name in ("learning_starts", "buffer_size"):
            if length > 1 and (given := getattr(self.loop, name)) < rows:
                yield f"loop.{name}", f"must be at least agent.window_length × loop.num_envs = {rows}, not {given}"
