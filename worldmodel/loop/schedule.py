"""When things happen in a run, counted on the host in integers that cannot overflow; and each moment's random key."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from worldmodel.config.options.schema import Config
from worldmodel.config.options.section import INT32_MAX
from worldmodel.errors import InputError
from worldmodel.replay.ring import Cursor, cursor_after

PBT_ITERATIONS = 1024


class Phase(NamedTuple):
    """What an iteration does. It is data to the compiled loop, so all phases share one compilation."""

    updates: Any
    random_actions: Any
    online: Any  # an offline iteration takes no steps
    length: Any  # of the online phase, in steps: data too, so that a longer run is the same program


class Clock(NamedTuple):
    """Where a run stands. It is the same for all runs, and never vmapped."""

    iteration: Any
    updates: Any
    cursor: Cursor


class Schedule:
    """The offline iterations, of one update each, come first. Counts of steps are rounded up to whole iterations."""

    def __init__(self, config: Config) -> None:
        loop = self._loop = config.loop
        self._config = config
        self.num_envs = config.total_envs
        self.offline = config.offline_updates
        self.iteration_steps = self.num_envs * loop.steps_per_iter
        self.iterations = self.iterations_for(config.steps)
        self.slots = math.ceil(loop.buffer_size / self.num_envs)
        self._warm_up = self.iterations_for(loop.learning_starts)
        self._random = self.iterations_for(loop.random_steps)
        if max(self.iterations, self.updates_at(self.iterations)) > INT32_MAX:
            raise InputError(f"steps: a run is limited to {INT32_MAX} iterations and as many updates")
        if self.slots * self.num_envs > INT32_MAX:
            raise InputError(f"loop.buffer_size: rounded up to whole steps, it exceeds {INT32_MAX} rows")

    def iterations_for(self, steps: int) -> int:
        return self.offline + (steps + self.iteration_steps - 1) // self.iteration_steps

    def steps_at(self, iteration: int) -> int:
        return max(iteration - self.offline, 0) * self.iteration_steps

    def work_at(self, iteration: int) -> int:
        """The progress so far, in which an offline update counts as a step."""
        return min(iteration, self.offline) + self.steps_at(iteration)

    def rows_at(self, iteration: int) -> int:
        """The rows that replay holds."""
        return min(self.steps_at(iteration), self.slots * self.num_envs)

    def updates_at(self, iteration: int) -> int:
        return min(iteration, self.offline) + max(iteration - self._warm_up, 0) * self._loop.updates_per_iter

    def clock_at(self, iteration: int) -> Clock:
        cursor = cursor_after(self.steps_at(iteration) // self.num_envs, self.slots)
        return Clock(np.int32(iteration), np.int32(self.updates_at(iteration)), Cursor(*map(np.int32, cursor)))

    def phase_at(self, iteration: int) -> tuple[Phase, int]:
        """The phase, and the iteration at which it ends."""
        online = iteration >= self.offline
        updates = 1 if not online else self._loop.updates_per_iter if iteration >= self._warm_up else 0
        ends = self.offline, self._warm_up, self._random, self.iterations
        end = min((end for end in ends if end > iteration), default=INT32_MAX)  # a machine may go on beyond `steps`
        length = np.float32(max(self._config.steps, 1))
        return Phase(np.int32(updates), np.bool_(iteration < self._random), np.bool_(online), length), end

    def kinds_of_phase(self) -> list[tuple[bool, int]]:
        """Each `online` and `updates` that a phase may have."""
        return sorted({(True, 0), (True, self._loop.updates_per_iter), *[(False, 1)] * bool(self.offline)})

    def next_due(self, iteration: int, every: int, every_updates: int | None = None) -> int:
        """The first later iteration that reaches a new multiple of `every` steps.

        Offline, it is a multiple of `every_updates` updates (or of `every`), or the end of that phase.
        """
        if iteration < self.offline:
            period = every_updates or every
            return min((iteration // period + 1) * period, self.offline)
        return self.iterations_for((self.steps_at(iteration) // every + 1) * every)

    def is_due(self, iteration: int, every: int | None, every_updates: int | None = None) -> bool:
        return every is not None and (iteration == 0 or self.next_due(iteration - 1, every, every_updates) == iteration)

    def next_evaluation(self, iteration: int) -> int:
        """The iteration of the next periodic evaluation. The run's end has one more."""
        return self.next_due(iteration, self._config.eval.every, self._config.eval.every_updates)

    def evaluation_is_due(self, iteration: int) -> bool:
        return iteration == 0 or self.next_evaluation(iteration - 1) == iteration

    def next_selection(self, iteration: int) -> int:
        """The first later round of population-based training. The first period after the warm-up has none."""
        pbt = self._config.population and self._config.population.pbt
        if not pbt:
            return INT32_MAX
        period = math.ceil(pbt.every / self.iteration_steps) if pbt.every else PBT_ITERATIONS
        return self._warm_up + max((iteration - self._warm_up) // period + 1, 2) * period


class Stream(IntEnum):
    """Every draw is folded from a run's identity and the clock, so batching, sharding and resuming change none."""

    PARAMETERS = 0
    FIRST_EPISODES = 1
    TRAINING = 2
    EVALUATION = 3
    PLAYBACK = 4  # videos, and playing or recording a stored run
    DREAM = 5
    SELECTION = 6


def run_key(seed: Any, index: Any) -> Array:
    return jax.random.fold_in(jax.random.key(seed), index)


def stream_key(key: Array, stream: Stream, iteration: Array | int = 0) -> Array:
    return jax.random.fold_in(jax.random.fold_in(key, int(stream)), iteration)
