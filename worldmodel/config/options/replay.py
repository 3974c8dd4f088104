"""The options of what a run learns from, besides plain replay: a dataset, goals in hindsight, and a stored run."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, field_validator

from worldmodel.config.options.plug_ins import is_users
from worldmodel.config.options.section import OnlyIf, Probability, Section, Size, Whole
from worldmodel.errors import InputError, brief

Name = Annotated[str, Field(min_length=1)]


Finite = Annotated[float, Field(ge=-1e30, le=1e30)]


class DatasetOptions(Section):
    """Recorded transitions, for `offline_updates` and then for a share of every batch. Off unless given."""

    path: Name | Annotated[list[Name], Field(min_length=1)] = Field(
        description="A table or a list of them, an NPZ or HDF5 file, or a Minari dataset's folder or id."
    )
    observations: list[str] | None = Field(None, description="A table's observed columns, by name or from 0 by number.")
    actions: list[str] | None = Field(None, description="Its columns of actions.")
    inputs: list[str] | None = Field(
        None, description="Its columns that act on the plant, but are neither chosen nor predicted."
    )
    immediate: list[str] | None = Field(
        None, description="Those of its actions and inputs that show in their own row's observations."
    )
    episode: str | None = Field(None, description="Its column that names each row's episode. Null: all is one.")
    time: str | None = Field("auto", description="Its column of time stamps. `auto` looks for one, and null for none.")
    step: Annotated[float, Field(gt=0, le=1e30)] | str | None = Field(
        None, description="The step that it is resampled at, as `5min` or in its time's own unit. Null: its own."
    )
    missing: list[str] | None = Field(
        None, description="What else stands for no reading in it, besides such as −999. `none` keeps those."
    )
    decimal: Literal[".", ","] | None = Field(None, description="Its decimal mark, where a number could have either.")
    sheet: str | None = Field(None, description="That of a workbook. Null: the one that has the columns.")
    encoding: str | None = Field(None, description="That of a CSV file. Null: UTF-8 or UTF-16.")
    reward: Any = Field(
        None,
        description="A table's column; or for any dataset a function (observations, actions, next_observations) "
        "of all rows, as `module:name`.",
    )
    cost: Any = Field(
        None, description="For `train --model`, in place of a reward: a function (now, after) of rows by name."
    )
    limits: dict[str, Annotated[list[Finite | None], Field(min_length=2, max_length=2)]] | None = Field(
        None, description="There, [low, high] of observations and actions by name. Null is no limit."
    )
    max_change: dict[str, Annotated[float, Field(gt=0, le=1e30)]] | None = Field(
        None, description="There, each action's largest step."
    )
    levels: dict[str, Annotated[list[Finite], Field(min_length=1, max_length=64)] | None] | None = Field(
        None,
        description="There, an action's only values, or null for any. By default, the log's if they are few.",
    )
    preview: Whole = Field(0, ge=0, le=1000, description="There, the coming rows of the inputs that the policy sees.")
    action_low: list[float] | None = Field(
        None, description="With no `env`, the actions' lower bounds, or one for all. Null: from the data."
    )
    action_high: list[float] | None = Field(None, description="The same for their upper bounds.")
    holdout: float = Field(0.0, ge=0, le=0.9, description="This share at the end of the data is never trained on.")
    max_episode_steps: Size | None = Field(
        None, description="Splits episodes where the file marks no timeouts. Null: the task's time limit."
    )
    mixing_ratio: float = Field(0.5, ge=0, le=1, description="Online, the share of each batch that is new experience.")
    sparse_reward: bool = Field(
        False, description="An episode succeeds by any positive reward; for calibration, one without fails for ever."
    )
    failure_reward: Annotated[float, OnlyIf("sparse_reward", (True,))] = Field(
        0.0, ge=-1e30, le=1e30, description="The reward of a step that does not succeed."
    )

    @property
    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path

    @property
    def drives(self) -> list[str]:
        """What acts on the plant. A table's rows hold all of these where other datasets have their actions."""
        return [*(self.actions or ()), *(self.inputs or ())]

    @property
    def are_immediate(self) -> list[bool]:
        return [name in (self.immediate or ()) for name in self.drives]

    @property
    def problem_options(self) -> list[str]:
        """Those that are given of the ones which only a plant's controller can follow."""
        return [name for name in ("cost", "limits", "max_change", "levels", "preview") if getattr(self, name)]

    @property
    def name(self) -> str:
        return ", ".join(self.paths)

    @field_validator("observations", "actions", "inputs", "immediate", "missing", mode="before")
    @classmethod
    def _as_names(cls, given: Any) -> Any:
        given = given.split(",") if isinstance(given, str) else [given] if type(given) in (int, float) else given
        return (
            [cls._as_name(str(each) if type(each) is float else each) for each in given]
            if isinstance(given, list)
            else given
        )

    @field_validator("episode", "time", "reward", "sheet", mode="before")
    @classmethod
    def _as_name(cls, given: Any) -> Any:
        return str(given).strip() if isinstance(given, str) or type(given) is int else given

    @field_validator("time")
    @classmethod
    def _as_time(cls, given: str | None) -> str | None:
        return None if given and given.lower() == "none" else given

    @field_validator("step", mode="before")
    @classmethod
    def _as_step(cls, given: Any) -> Any:
        try:
            return float(given)
        except (TypeError, ValueError):
            return given

    @field_validator("action_low", "action_high", mode="before")
    @classmethod
    def _as_bounds(cls, given: Any) -> Any:
        return [given] if type(given) in (int, float) else given

    def conflicts(self) -> Iterator[tuple[str, str]]:
        columns = [*(self.observations or ()), *self.drives]
        if twice := [name for name in columns if columns.count(name) > 1]:
            yield "observations", f"the column {twice[0]} is named twice, among these, the actions and the inputs"
        if others := [name for name in self.immediate or () if name not in self.drives]:
            yield "immediate", f"{others[0]} must be among the actions or inputs, and written as it is there"
        if len(set(self.paths)) < len(self.paths):
            yield "path", "names a table twice"
        if not (self.reward is None or isinstance(self.reward, str) or callable(self.reward)):
            yield "reward", "must be a column, or a function"
        if not (self.cost is None or callable(self.cost) or (isinstance(self.cost, str) and is_users(self.cost))):
            yield "cost", "must be a function, or name one as module:name"
        if self.preview and not self.inputs:
            yield "preview", "has no effect, as there are no inputs; name them when you fit"
        yield from self._conflicts_by_column()

    def _conflicts_by_column(self) -> Iterator[tuple[str, str]]:
        actions = self.actions or []
        for option, known in (
            ("limits", [*(self.observations or ()), *actions]),
            ("max_change", actions),
            ("levels", actions),
        ):
            if others := [name for name in getattr(self, option) or () if name not in known]:
                yield option, f"{others[0]} is none of {', '.join(known)}"
        for name, (low, high) in (self.limits or {}).items():
            if low is not None and high is not None and (low > high or (low == high and name not in actions)):
                yield "limits", f"{name} must be (low, high), not ({low:g}, {high:g})"


def parse_dataset(given: dict[str, Any]) -> DatasetOptions:
    """For those who read a dataset with no config around it."""
    try:
        options = DatasetOptions(**given)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{first['loc'][0]}: {first['msg']}, not {brief(first['input'])}") from None
    if conflicts := [f"{name}: {problem}" for name, problem in options.conflicts()]:
        raise InputError(*conflicts)
    return options


class HindsightOptions(Section):
    """Hindsight replay. Off unless given; `{}` is enough."""

    strategy: Literal["future", "final", "episode"] = Field(
        "future", description="New goals come from the rest of the row's episode, its last row, or all of it."
    )
    fraction: Probability = Field(0.8, description="The share of rows that get a new goal.")


def is_within(part: str, wholes: list[str]) -> bool:
    return any(f"{part}.".startswith(f"{whole}.") for whole in wholes)


class InitFromOptions(Section):
    """Off unless given. Each run starts from the stored run with its own number."""

    run: str = Field(description="A run folder.")
    parts: list[str] = Field(["model"], description="`model`, `learner`, or pieces of them, such as `model.encoder`.")
    freeze: list[str] = Field([], description="Those of the parts, or pieces of them, that are never changed.")
    variant: str | None = Field(None, description="Which of the stored variants, if there are several.")
    point: Whole | None = Field(None, ge=0, description="Which point of the stored sweep, counted from 0.")

    @field_validator("parts", "freeze", mode="before")
    @classmethod
    def _as_typed(cls, names: object) -> object:
        names = [names] if isinstance(names, str) else names
        return [x.strip().lower() if isinstance(x, str) else x for x in names] if isinstance(names, list) else names

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if not self.parts:
            yield "parts", "must name at least one part"
        for part in self.freeze:
            if not is_within(part, ["model", "learner"]):
                yield "freeze", f"takes `model`, `learner` or pieces of them, not {part}"
            elif not is_within(part, self.parts):
                yield "freeze", f"{part} is not among the parts that are loaded ({', '.join(self.parts)})"
