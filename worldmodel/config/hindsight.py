"""The options of hindsight replay."""

from typing import Literal

from pydantic import Field

from worldmodel.config.section import Probability, Section


class HindsightOptions(Section):
    """Hindsight replay. Off unless given; `{}` is enough."""

    strategy: Literal["future", "final", "episode"] = Field(
        "future", description="New goals come from the rest of the row's episode, its last row, or all of it."
    )
    fraction: Probability = Field(0.8, description="The share of rows that get a new goal.")
