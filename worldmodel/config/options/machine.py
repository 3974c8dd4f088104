"""The options of learning on one real machine."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from worldmodel.config.options.replay import Finite
from worldmodel.config.options.section import Section, Size, Steps, Whole


class GoalOptions(Section):
    """For `crl` and hindsight replay. The rewards are then the goal's, in place of the machine's."""

    threshold: float = Field(gt=0, le=1e30, description="The goal is reached within this distance.")
    indices: list[Whole] | None = Field(
        None, description="The entries that are to equal an observation's last ones. Null: its `achieved_goal`."
    )
    dense_reward: bool = Field(False, description="The reward is minus the distance, and not 1 at the goal.")
    terminate_on_success: bool = Field(False, description="Reaching the goal ends the episode.")


class MachineOptions(Section):
    """Learn on one real machine, which is never copied or evaluated. Off unless given; `{}` is enough."""

    limits: dict[str, Annotated[list[Finite | None], Field(min_length=2, max_length=2)]] | None = Field(
        None, description="[low, high] of observations by name or position, and of actions by name. Null is no limit."
    )
    max_change: dict[str, Annotated[float, Field(gt=0, le=1e30)]] | None = Field(
        None, description="Each action's largest step, by name or position."
    )
    lookahead: Whole = Field(
        8, ge=1, le=200, description="An action is safe if the model expects no broken limit for so many steps."
    )
    fallback: Any = Field(None, description="Your present controller, as `module:name`.")
    handover: Steps | None = Field(
        None, description="Steps in which actions pass from the fallback's to the policy's. Null: twice the warm-up."
    )
    background: bool = Field(False, description="Learn beside the loop, so that no action waits for it.")
    episode_steps: Size | None = Field(None, description="An episode's most steps, from which `auto` takes a discount.")
    masks: bool = Field(False, description="The legal actions are given beside each observation, not within it.")
    goal: GoalOptions | None = None
    env: dict[str, Any] | None = Field(None, description="Leave it unset. A stored run keeps its `env` here.")
    spaces: str | None = Field(None, description="Leave it unset. A stored run keeps its spaces here.")

    def conflicts(self) -> Iterator[tuple[str, str]]:
        for name, (low, high) in (self.limits or {}).items():
            if low is not None and high is not None and low >= high:
                yield "limits", f"{name} must be (low, high), not ({low:g}, {high:g})"
