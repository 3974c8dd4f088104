"""When things happen in a run. Counted on the host, in integers that cannot overflow."""

from typing import Any, NamedTuple

import numpy as np

from worldmodel.config.schema import Config
from worldmodel.config.section import INT32_MAX
from worldmodel.errors import InputError
from worldmodel.replay.ring import Cursor, cursor_after


class Phase(NamedTuple):
    """What an iteration does. It is data to the compiled loop, so all phases share one compilation."""

    updates: Any
    random_actions: Any


class Clock(NamedTuple):
    """Where a run stands. It is the same for all runs, and never vmapped."""

    iteration: Any
    updates: Any
    cursor: Cursor


class Schedule:
    """Counts of steps are rounded up to whole iterations."""

    def __init__(self, config: Config) -> None:
        loop = self._loop = config.loop
        self.iteration_steps = loop.num_envs * loop.steps_per_iter
        self.iterations = self.iterations_for(config.steps)
        self.slots = -(-loop.buffer_size // loop.num_envs)
        self._warm_up = self.iterations_for(loop.learning_starts)
        self._random = self.iterations_for(loop.random_steps)
        if max(self.iterations, self.updates_at(self.iterations)) > INT32_MAX:
            raise InputError(f"steps: a run is limited to {INT32_MAX} iterations and as many updates")
        if self.slots * loop.num_envs > INT32_MAX:
            raise InputError(f"loop.buffer_size: rounded up to whole steps, it exceeds {INT32_MAX} rows")

    def iterations_for(self, steps: int) -> int:
        return -(-steps // self.iteration_steps)

    def steps_at(self, iteration: int) -> int:
        return iteration * self.iteration_steps

    def rows_at(self, iteration: int) -> int:
        """In replay."""
        return min(self.steps_at(iteration), self.slots * self._loop.num_envs)

    def updates_at(self, iteration: int) -> int:
        return max(iteration - self._warm_up, 0) * self._loop.updates_per_iter

    def clock_at(self, iteration: int) -> Clock:
        cursor = cursor_after(iteration * self._loop.steps_per_iter, self.slots)
        return Clock(np.int32(iteration), np.int32(self.updates_at(iteration)), Cursor(*map(np.int32, cursor)))

    def phase_at(self, iteration: int) -> tuple[Phase, int]:
        """The phase, and the iteration at which it ends."""
        updates = self._loop.updates_per_iter if iteration >= self._warm_up else 0
        end = min(end for end in (self._warm_up, self._random, self.iterations) if end > iteration)
        return Phase(np.int32(updates), np.bool_(iteration < self._random)), end

    def next_due(self, iteration: int, every: int) -> int:
        """The first later iteration that reaches a new multiple of `every` steps."""
        return self.iterations_for((self.steps_at(iteration) // every + 1) * every)

    def is_due(self, iteration: int, every: int | None) -> bool:
        return every is not None and (iteration == 0 or self.next_due(iteration - 1, every) == iteration)
