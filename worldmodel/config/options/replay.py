"""The options of what a batch is drawn from, besides plain replay: a dataset, and goals chosen in hindsight."""

from typing import Annotated, Literal

from pydantic import Field

from worldmodel.config.options.section import OnlyIf, Probability, Section, Size


class DatasetOptions(Section):
    """Recorded transitions, for `offline_updates` and then for a share of every batch. Off unless given."""

    path: str = Field(min_length=1, description="An NPZ or HDF5 file, or a Minari dataset's folder or id.")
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


class HindsightOptions(Section):
    """Hindsight replay. Off unless given; `{}` is enough."""

    strategy: Literal["future", "final", "episode"] = Field(
        "future", description="New goals come from the rest of the row's episode, its last row, or all of it."
    )
    fraction: Probability = Field(0.8, description="The share of rows that get a new goal.")
