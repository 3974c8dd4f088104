"""The runs that are in memory together, and advance in step."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import jax
import numpy as np

from worldmodel.agents.building import hyper_of
from worldmodel.config.loading.plan import Run
from worldmodel.errors import InputError
from worldmodel.experiment.program import Program, local_copy
from worldmodel.loop.loop import RunState
from worldmodel.loop.undo import undoable_iterations
from worldmodel.maths.pytrees import Params, PyTree
from worldmodel.runtime.failures import guarded
from worldmodel.runtime.hosts import refusing_together


class Wave:
    """Its state is a list of slices, each as large as one call of the program takes."""

    def __init__(self, program: Program, slices: list[RunState], size: int, iteration: int) -> None:
        self.program = program
        self.schedule = program.loop.setup.schedule
        self.size = size
        self.iteration = iteration
        self.is_whole = True  # false in the middle of a block, when its state cannot be saved
        self._slices = slices

    @classmethod
    def start(cls, program: Program, runs: list[Run], stored_parts: list[Params] | None = None) -> "Wave":
        identities = [
            (np.uint32(run.point.config.seed), np.uint32(run.index), hyper_of(run.point.config), stored)
            for run, stored in zip(runs, stored_parts or [None] * len(runs), strict=True)
        ]
        replicas = [identity for identity in identities for _ in range(program.replicas_per_run)]
        init = program.compiled.init
        slices = _guarded(program, lambda: [init(*each, program.offline) for each in _sliced(program, replicas)])
        return cls(program, slices, len(runs), 0)

    @classmethod
    def restore(cls, program: Program, replicas: Iterable[RunState], size: int, iteration: int) -> "Wave":
        slices, setup = list(_sliced(program, replicas)), program.loop.setup
        if setup.task.on_host:
            reopen, stored = program.reopen, slices
            slices = _guarded(program, lambda: [reopen(each, setup.schedule.clock_at(iteration)) for each in stored])
        return cls(program, slices, size, iteration)

    def advance(self, until: int) -> None:
        """Train up to iteration `until`, or to the end of the current phase or round of selection.

        If a Python environment fails, the wave is left as it was.
        """
        program, schedule, now = self.program, self.schedule, self.iteration
        phase, phase_end = schedule.phase_at(now)
        count, clock = min(until, phase_end, schedule.next_selection(now)) - now, schedule.clock_at(now)
        # It follows that iteration's evaluation and checkpoint.
        select = program.select_members if schedule.next_selection(now - 1) == now else None
        advance, offline = program.compiled.advance, program.offline

        def train() -> list[RunState]:
            if select:
                self._slices = [select(each, np.int32(now)) for each in self._slices]
            self._slices = [advance(each, clock, phase, np.int32(count), offline) for each in self._slices]
            return jax.block_until_ready(self._slices)

        if program.loop.setup.task.on_host:
            count = min(count, undoable_iterations(program.loop))
            self._undoing_failures(train, clock.cursor.head)
        else:
            self.is_whole = False
            train()
        self.iteration, self.is_whole = now + count, True

    def _undoing_failures(self, train: Callable[[], Any], head: np.int32) -> None:
        before = [self.program.remember(each, head) for each in self._slices]
        try:
            self.is_whole = False
            _guarded(self.program, train)
        except (InputError, KeyboardInterrupt):
            self._slices = [self.program.restored(*pair, head) for pair in zip(self._slices, before, strict=True)]
            self.is_whole = True
            raise

    def measure(self, clear: bool = True) -> dict[str, np.ndarray]:
        """Each metric [runs], or [runs, members]. `clear` starts the training metrics' next averages here."""
        measure, now = self.program.compiled.measure, np.int32(self.iteration)
        measured = _guarded(self.program, lambda: [measure(each, now) for each in self._slices])
        metrics, tallies = zip(*measured, strict=True)
        if clear:
            self._slices = [each._replace(tally=tally) for each, tally in zip(self._slices, tallies, strict=True)]
        # A value for each member is a vector, and those of a slice's replicas may lie end to end.
        replicas = jax.tree.map(
            lambda *slices: np.concatenate([local_copy(x).reshape(self.program.size, -1) for x in slices]), *metrics
        )
        runs = {name: values[:: self.program.replicas_per_run][: self.size] for name, values in replicas.items()}
        return {name: values if name.startswith("member_") else values[:, 0] for name, values in runs.items()}

    def on_host(self, select: Callable[[RunState], PyTree]) -> Iterator[PyTree]:
        """Some of each run's state in NumPy. A split run's is its first replica's; the agent is the same in all."""
        return islice(self.replicas(select), None, None, self.program.replicas_per_run)

    def replicas(self, select: Callable[[RunState], PyTree] = lambda state: state) -> Iterator[PyTree]:
        """Some of each replica's state, copied to the host as it is asked for."""
        spec, count = select(self.program.loop.state_spec), self.size * self.program.replicas_per_run
        return islice((replica for each in self._slices for replica in self.program.to_host(select(each), spec)), count)

    def params(self) -> list[Params]:
        return list(self.on_host(lambda state: state.agent.params))


def _guarded(program: Program, call: Callable[[], list[Any]]) -> list[Any]:
    setup = program.loop.setup
    if not setup.uses_host:
        return call()
    with refusing_together():
        return guarded(call, setup.task, setup.eval_task)


def _sliced(program: Program, replicas: Iterable[PyTree]) -> Iterator[PyTree]:
    """The last slice is filled up with repeats, whose results are dropped."""
    replicas, per_run = iter(replicas), program.replicas_per_run
    while taken := list(islice(replicas, program.size)):
        yield program.to_devices(taken + taken[-per_run:] * ((program.size - len(taken)) // per_run))
