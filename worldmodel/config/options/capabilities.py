"""What an agent declares that it can do. The loop and the checks of a config ask this, never the agent's kind."""

from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from worldmodel.config.options.section import Section, Size

Problems = Iterator[tuple[str, str]]  # each a dotted path, and the reason


class AgentOptions(Section):
    steps_per_update: ClassVar[int | None] = None  # sets the default of loop.updates_per_iter, which is otherwise 1
    joins_populations: ClassVar[bool] = False  # it has no carry, and stores no extras
    splits_over_devices: ClassVar[bool] = False  # it averages its gradients over replicas, as `optimiser_step` does
    batch_options: ClassVar[tuple[str, ...]] = ("batch_size",)  # the sizes that the replicas divide among them
    loads_parts: ClassVar[bool] = False  # it takes the argument `init_from`, and keeps what that freezes
    needs_rewards: ClassVar[bool] = True  # in a dataset
    has_policy: ClassVar[bool] = True
    takes_inputs: ClassVar[bool] = False  # a table's, which follow the actions in each row, and are not its to choose
    solves_problems: ClassVar[bool] = False  # it takes the argument `dataset`, with a plant's cost and limits
    foresees: ClassVar[bool] = False  # it takes the argument `machine`, and may keep that one's limits
    reads_dataset_extras: ClassVar[bool] = False  # a dataset's rows come with `DatasetExtras`

    def rows_per_window(self) -> int:
        return getattr(self, "window_length", 1)

    def needs_discrete(self) -> bool | None:
        """Whether actions that are whole numbers must be listed (true) or rounded from reals (false), if it cares."""
        return None

    def dataset_returns(self) -> dict[str, float]:
        """If it wants a dataset's returns-to-go: the `gamma`, `reward_scale` and `reward_shift` for them."""
        return {}

    def conflicts_with(self, config: Any) -> Problems:
        """The agent's problems with the config's other sections."""
        loop = config.loop
        if config.steps and loop.buffer_size < (
            least := max(config.total_envs * loop.steps_per_iter, loop.learning_starts)
        ):
            yield "loop.buffer_size", f"must hold an iteration's rows, and loop.learning_starts: at least {least}"
        if 0 < config.steps <= loop.learning_starts:
            yield "loop.learning_starts", f"must be below steps ({config.steps}), or no step is learned from"


class PlugInAgentOptions(AgentOptions):
    """What every agent of a user's takes."""

    batch_size: Size = Field(256, description="Windows of real rows per update.")
    window_length: Size = Field(1, description="Consecutive rows in each window.")
