"""The runs that are in memory together, and advance in step."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import jax
import numpy as np

from worldmodel.config.plan import Run
from worldmodel.run.build import hyper_of
from worldmodel.run.loop import RunState
from worldmodel.run.program import Program


class Wave:
    """Its state is a list of slices, each as large as one call of the program takes."""

    def __init__(self, program: Program, slices: list[RunState], size: int, iteration: int) -> None:
        self.program = program
        self.schedule = program.loop.setup.schedule
        self.size = size
        self.iteration = iteration
        self._slices = slices

    @classmethod
    def start(cls, program: Program, runs: list[Run]) -> "Wave":
        identities = [(np.uint32(r.point.config.seed), np.uint32(r.index), hyper_of(r.point.config)) for r in runs]
        return cls(program, [program.compiled.init(*part) for part in _sliced(program, identities)], len(runs), 0)

    @classmethod
    def restore(cls, program: Program, states: Iterable[RunState], size: int, iteration: int) -> "Wave":
        return cls(program, list(_sliced(program, states)), size, iteration)

    def advance(self, until: int) -> None:
        """Train up to iteration `until`, or to the end of the current phase."""
        phase, phase_end = self.schedule.phase_at(self.iteration)
        clock, count = self.schedule.clock_at(self.iteration), min(until, phase_end) - self.iteration
        self._slices = [self.program.compiled.advance(part, clock, phase, np.int32(count)) for part in self._slices]
        jax.block_until_ready(self._slices)
        self.iteration += count

    def measure(self, clear: bool = True) -> dict[str, np.ndarray]:
        """Each metric [runs]. `clear` starts the training metrics' next averages here."""
        metrics, tallies = zip(
            *(self.program.compiled.measure(part, np.int32(self.iteration)) for part in self._slices), strict=True
        )
        if clear:
            self._slices = [part._replace(tally=tally) for part, tally in zip(self._slices, tallies, strict=True)]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: self.size], *metrics)

    def on_host(self, select: Callable[[RunState], Any]) -> Iterator[Any]:
        """A part of each run's state in NumPy, copied a slice at a time."""
        spec = select(self.program.loop.state_spec)
        return islice((run for part in self._slices for run in self.program.to_host(select(part), spec)), self.size)

    def params(self) -> list[Any]:
        return list(self.on_host(lambda state: state.agent.params))


def _sliced(program: Program, runs: Iterable[Any]) -> Iterator[Any]:
    """The last slice is filled up with repeats, whose results are dropped."""
    runs = iter(runs)
    while part := list(islice(runs, program.size)):
        yield program.to_devices(part + part[-1:] * (program.size - len(part)))
