"""The runs that are in memory together, and advance in step."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, Self

import jax
import numpy as np

from environments.host.task import HostBatch
from worldmodel.agents.building import hyper_of
from worldmodel.agents.contract import AgentState
from worldmodel.config.loading.plan import Run
from worldmodel.experiment.program import Program, local_copy
from worldmodel.loop.acting import Episodes
from worldmodel.loop.drivers import PythonLoop, SplitLoop
from worldmodel.loop.evaluation import scores, selection_scores
from worldmodel.loop.loop import RunState
from worldmodel.maths.pytrees import Params, PyTree
from worldmodel.runtime.hosts import refusing_together
from worldmodel.runtime.signals import guarded


class Wave:
    """Its state is a list of slices, each as large as one call of the program takes."""

    def __init__(self, program: Program, slices: list[RunState], size: int, iteration: int) -> None:
        self.program = program
        self.setup = program.loop.setup
        self.schedule = self.setup.schedule
        self.size = size
        self.iteration = iteration
        self.is_whole = True  # false in the middle of a compiled call, when its state cannot be saved
        self._slices = slices

    @classmethod
    def start(cls, program: Program, runs: list[Run], stored_parts: list[Params] | None = None) -> Self:
        identities = [
            (np.uint32(run.point.config.seed), np.uint32(run.index), hyper_of(run.point.config), stored)
            for run, stored in zip(runs, stored_parts or [None] * len(runs), strict=True)
        ]
        replicas = [identity for identity in identities for _ in range(program.replicas_per_run)]
        slices = [program.compiled["start"](*each, program.offline) for each in _sliced(program, replicas)]
        return cls(program, slices, len(runs), 0)

    @classmethod
    def restore(cls, program: Program, replicas: Iterable[RunState], size: int, iteration: int) -> Self:
        return cls(program, list(_sliced(program, replicas)), size, iteration)

    @property
    def updates(self) -> int:
        return self.schedule.updates_at(self.iteration)

    def advance(self, until: int) -> None:
        """Train up to iteration `until`, or to the end of the current phase or round of selection."""
        schedule, now = self.schedule, self.iteration
        if schedule.next_selection(now - 1) == now:  # it follows that iteration's evaluation and checkpoint
            self._select_members()
        self._train(min(until, schedule.phase_at(now)[1], schedule.next_selection(now)) - now)

    def measure(self, clear: bool = True) -> dict[str, np.ndarray]:
        """Each metric [runs], or [runs, members]. `clear` starts the training metrics' next averages here."""
        played = self._played(scores, self.setup.eval_task) if self.setup.eval_task.on_host else []
        measured = [self.program.compiled["measure"](each, np.int32(self.iteration)) for each in self._slices]
        metrics, cleared = zip(*measured, strict=True)
        if clear:
            self._slices = [each._replace(metrics=new) for each, new in zip(self._slices, cleared, strict=True)]
        # A value for each member is a vector, and those of a slice's replicas may lie end to end.
        replicas = jax.tree.map(
            lambda *slices: np.concatenate([local_copy(x).reshape(self.program.size, -1) for x in slices]), *metrics
        )
        runs = {name: values[:: self.program.replicas_per_run][: self.size] for name, values in replicas.items()}
        if played:
            runs |= jax.tree.map(lambda *each: np.reshape(each, (self.size, -1)), *played)
        return {name: values if name.startswith("member_") else values[:, 0] for name, values in sorted(runs.items())}

    def on_host(self, select: Callable[[RunState], PyTree]) -> Iterator[PyTree]:
        """Some of each run's state in NumPy. A split run's is its first replica's; the agent is the same in all."""
        return islice(self.replicas(select), None, None, self.program.replicas_per_run)

    def replicas(self, select: Callable[[RunState], PyTree] = lambda state: state) -> Iterator[PyTree]:
        """Some of each replica's state, copied to the host as it is asked for."""
        spec, count = select(self.program.loop.state_spec), self.size * self.program.replicas_per_run
        return islice((replica for each in self._slices for replica in self.program.to_host(select(each), spec)), count)

    def params(self) -> list[Params]:
        return list(self.on_host(lambda state: state.agent.params))

    def _train(self, count: int) -> None:
        block = self.schedule.clock_at(self.iteration), self.schedule.phase_at(self.iteration)[0], np.int32(count)
        self.is_whole = False
        advance = self.program.compiled["advance"]
        self._slices = jax.block_until_ready([advance(each, *block, self.program.offline) for each in self._slices])
        self.iteration, self.is_whole = self.iteration + count, True

    def _select_members(self) -> None:
        given: list[Any] = [None] * len(self._slices)
        if self.setup.task.on_host:
            played = self._played(selection_scores, self.setup.task)
            given = list(_sliced(self.program, np.repeat(played, self.program.replicas_per_run, axis=0)))
        self.is_whole = False
        pairs = zip(self._slices, given, strict=True)
        self._slices = [self.program.select_members(*pair, np.int32(self.iteration)) for pair in pairs]
        self.is_whole = True

    def _played(self, play: Callable[..., PyTree], task: Any) -> list[PyTree]:
        """What `play` finds for each run in a Python environment, which no compiled program can step."""
        found = []
        # Arrays that are committed to a device would have each step's program compiled twice.
        with refusing_together(), guarded(task), jax.default_device(self.program.devices[0]):
            for key, params, hyper in self.on_host(lambda state: (state.key, *state.agent[:2])):
                agent = jax.device_put(AgentState(params, hyper, None))
                found.append(jax.device_get(play(self.setup, agent, key, self.iteration)))
        return found


class SplitWave(Wave):
    """Of a `SplitLoop`."""

    def _train(self, count: int) -> None:
        loop, compiled = self.program.loop, self.program.compiled
        assert isinstance(loop, SplitLoop)
        self.is_whole = False
        for time in map(loop.time, range(self.iteration, self.iteration + count)):
            for number, before in enumerate(self._slices):
                state = compiled["collect"](*loop.agent_apart(before), time)
                agent = jax.tree.map(lambda old, new: old if new is None else new, before.agent, state.agent)
                learned = compiled["learn"](state._replace(agent=agent, episodes=None), time, self.program.offline)
                self._slices[number] = learned._replace(episodes=state.episodes)
        jax.block_until_ready(self._slices)
        self.iteration, self.is_whole = self.iteration + count, True


class PythonWave(Wave):
    """The plain loop around a Python environment. All runs take each step together, so that workers share them."""

    def __init__(self, program: Program, slices: list[RunState], size: int, iteration: int) -> None:
        clock = program.loop.setup.schedule.clock_at(iteration)
        states, acting, seeds = zip(*(program.compiled["reopen"](each, clock) for each in slices), strict=True)
        super().__init__(program, list(states), size, iteration)
        assert isinstance(program.loop, PythonLoop)
        self._loop, self._acting = program.loop, list(acting)
        self._replicas = len(slices) * program.size
        self._envs = HostBatch(self._loop.envs.task, self._replicas * self._loop.num_envs)
        with refusing_together(), guarded(self.setup.task):
            started: Any = self._envs.open(_Joined(seeds))
        self._episodes = jax.device_get(Episodes.begun(self._envs, *started))

    def _train(self, count: int) -> None:
        try:
            if self.iteration < self.schedule.offline:
                self._learn(self._loop.steps_message.blank(self._episodes, self._replicas), count)
            else:
                for _ in range(count):
                    self._learn(self._take_steps(), 1)
        finally:  # also after a step has failed, as the state is saved then
            if self.is_whole:
                self._check_updates()

    def _check_updates(self) -> None:
        """What was learned from a goal's reward that failed must not be saved."""
        jax.block_until_ready(self._slices)
        self.is_whole = False
        with guarded(self.setup.task):
            self._envs.task.raise_failure_of_goals()
        self.is_whole = True

    def _take_steps(self) -> np.ndarray:
        """An iteration's, as a message for each replica."""
        states = list(map(self._loop.for_acting, self._slices))
        times = [self._loop.time(self.iteration, step) for step in range(self.setup.config.loop.steps_per_iter)]
        with refusing_together(), guarded(self.setup.task):
            steps = [self._take_step(states, time) for time in times]
        real = jax.tree.map(lambda *each: np.stack(each, axis=1), *steps)
        return self._loop.steps_message.pack((self._episodes, real), self._replicas)

    def _take_step(self, states: list[RunState], time: np.ndarray) -> Any:
        messages = self.program.put(self._loop.episodes_message.pack(self._episodes, self._replicas))
        given = zip(self._acting, states, messages, strict=True)
        chosen = [self.program.compiled["choose"](*each, time) for each in given]
        self._acting, actions, seeds = map(list, zip(*chosen, strict=True))
        action = np.asarray(_Joined(actions)).reshape(self._episodes.timestep.last_action.shape)
        self._episodes, real = self._loop.real_step(self._envs, self._episodes, action, _Joined(seeds))
        return real

    def _learn(self, steps: np.ndarray, count: int) -> None:
        time, advance = self._loop.time(self.iteration, count), self.program.compiled["advance"]
        self.is_whole = False
        given = zip(self._slices, self._acting, self.program.put(steps), strict=True)
        self._slices = [advance(*each, time, self.program.offline) for each in given]
        self.iteration, self.is_whole = self.iteration + count, True


class _Joined:
    """The slices' arrays as one flat array, which is fetched from the devices only if it is read."""

    def __init__(self, arrays: Iterable[jax.Array]) -> None:
        self._arrays = arrays

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.concatenate([local_copy(x).ravel() for x in self._arrays])


def wave_of(program: Program) -> type[Wave]:
    return {PythonLoop: PythonWave, SplitLoop: SplitWave}.get(type(program.loop), Wave)


def _sliced(program: Program, replicas: Iterable[PyTree]) -> Iterator[PyTree]:
    """The last slice is filled up with repeats, whose results are dropped."""
    replicas, per_run = iter(replicas), program.replicas_per_run
    while taken := list(islice(replicas, program.size)):
        yield program.to_devices(taken + taken[-per_run:] * ((program.size - len(taken)) // per_run))
