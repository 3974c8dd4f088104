"""The ways of driving `act`, `observe` and `learn` through an environment.

A JAX environment is compiled together with them, or with the first two.
A Python environment is stepped by a plain loop between their calls.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.host.task import HostBatch
from worldmodel.agents.building import hyper_of
from worldmodel.agents.contract import Agent, AgentState
from worldmodel.loop.acting import Episodes, take_step
from worldmodel.loop.build import Setup
from worldmodel.loop.loop import Kept, Loop, RealStep, RunState
from worldmodel.loop.metrics import succeeds
from worldmodel.loop.schedule import Clock, Phase, Stream, run_key, stream_key
from worldmodel.maths.kernels import on_cpu
from worldmodel.maths.pytrees import Hyper, PyTree, indexed
from worldmodel.maths.replicas import key_of_replica
from worldmodel.replay.offline import Offline
from worldmodel.replay.ring import Cursor, blank_rows

MANY_GRADIENT_STEPS = 6

# (state, cursor, the iteration's clock, phase, step) to the state and cursor after that real step.
TakeStep = Callable[..., tuple[RunState, Cursor]]


class Call(NamedTuple):
    """A function to compile for many runs, with examples of its arguments."""

    function: Callable[..., Any]
    own: tuple  # each run has these for itself, and its own result
    shared: tuple  # these follow them
    donates: bool = False  # the first
    knows_the_task: bool = True


class CompiledLoop(Loop):
    """For a JAX environment, or none: `advance` makes whole iterations."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.envs = setup.task.batch(self.num_envs)
        # An argument of the programs, not a constant in them; None without a dataset.
        self.offline = setup.dataset and setup.dataset.offline(setup.config, self.agent.sampler.needs_episodes)
        self.start = jax.jit(self._start)
        self.identity_spec = (np.uint32(0), np.uint32(0), hyper_of(setup.config), setup.loaded_spec)
        self.state_spec: RunState = setup.trace_cache.remembered(
            "state", lambda: jax.eval_shape(self.start, *self.identity_spec, self.offline)
        )
        self.metric_names = list(self.state_spec.metrics.updates.values)

    def calls(self, offline: Offline | None) -> dict[str, Call]:
        schedule = self.setup.schedule
        block = schedule.clock_at(0), schedule.phase_at(0)[0], np.int32(0), offline
        return {
            "advance": Call(self.advance, (self.state_spec,), block, donates=True),
            "start": Call(self.start, self.identity_spec, (offline,)),
        }

    def advance(self, state: RunState, clock: Clock, phase: Phase, count: Array, offline: Offline | None) -> RunState:
        return self._iterations(self._take_step, state, clock, phase, count, offline)

    def _start(self, seed: Array, number: Array, hyper: Hyper, stored: Any, offline: Offline | None) -> RunState:
        key = run_key(seed, number)
        if not self.setup.has_environment:
            return self.init(key, hyper, stored, offline, None)
        episodes_key = key_of_replica(stream_key(key, Stream.FIRST_EPISODES))
        episodes = Episodes.begun(self.envs, *self.envs.traceable_reset(episodes_key))
        state = self.init(key, hyper, stored, offline, self.agent.extras(episodes.simulator))
        return state._replace(episodes=episodes)

    def _take_step(
        self, state: RunState, cursor: Cursor, clock: Clock, phase: Phase, step: Array
    ) -> tuple[RunState, Cursor]:
        timestep = state.episodes.timestep._replace(extras=self.agent.extras(state.episodes.simulator))
        state, action, kept = self.act(state, timestep, clock, phase, step)
        episodes, real = self.real_step(self.envs, state.episodes, action, self.step_keys(state, clock, step)[2])
        return self.observe(state._replace(episodes=episodes), cursor, real, kept)

    def real_step(self, envs: Any, episodes: Episodes, action: Any, key: Any) -> tuple[Episodes, RealStep]:
        following, row, outcome = take_step(envs, episodes, action, key)
        succeeded = succeeds(outcome, self.setup.rewards_success(self.setup.task))
        return following, RealStep(row, episodes.timestep.first, succeeded)

    def _real_steps(self, take_step: TakeStep, state: RunState, clock: Clock, phase: Phase) -> tuple[RunState, Cursor]:
        """The part of an iteration that comes before its updates."""
        start = self.begin_iteration(state, clock, phase), clock.cursor
        if not self.setup.has_environment:
            return start
        steps = self.setup.config.loop.steps_per_iter * (phase.online if self.offline else 1)
        return jax.lax.fori_loop(0, steps, lambda t, now: take_step(*now, clock, phase, t), start)

    def _iterations(
        self, take_step: TakeStep, state: RunState, clock: Clock, phase: Phase, count: Array, offline: Offline | None
    ) -> RunState:
        def iterate(phase: Phase, state: RunState, clock: Clock) -> tuple[RunState, Clock]:
            state, cursor = self._real_steps(take_step, state, clock, phase)
            state = self.learn(state, clock._replace(cursor=cursor), phase, offline)
            return state, Clock(clock.iteration + 1, clock.updates + phase.updates, cursor)

        def repeated(count: Array, phase: Phase, start: tuple[RunState, Clock]) -> tuple[RunState, Clock]:
            return jax.lax.fori_loop(0, count, lambda _, now: iterate(phase, *now), start)

        if on_cpu():
            return repeated(count, phase, (state, clock))[0]
        # An accelerator waits for the host at each turn of a loop whose length is data. So it gets a loop for each
        # kind of phase, of which all but one take no turns.
        for online, updates in self.setup.schedule.kinds_of_phase():
            turns = count * ((phase.online == online) & (phase.updates == updates))
            state, clock = repeated(turns, phase._replace(online=np.bool_(online), updates=updates), (state, clock))
        return state


class SplitLoop(CompiledLoop):
    """For a JAX environment beside long updates. `learn` is then a program of its own, which other tasks can share."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._time_message = Message(self._time(0))

    @staticmethod
    def suits(setup: Setup) -> bool:
        """Two calls for each iteration cost over a millisecond, which only many gradient steps hide."""
        return setup.has_environment and on_cpu() and setup.agent.gradient_steps >= MANY_GRADIENT_STEPS

    def calls(self, offline: Offline | None) -> dict[str, Call]:
        state, time = self.state_spec, self.time(0)
        learning = (state._replace(episodes=None),), (time, offline)
        return {
            "learn": Call(self.learn_after, *learning, donates=True, knows_the_task=False),
            "start": super().calls(offline)["start"],
            "collect": Call(self.collect, self.agent_apart(state), (time,), donates=True),
        }

    def time(self, iteration: int) -> np.ndarray:
        """The clock, the phase, and replay's cursor after the real steps, as one message."""
        return self._time_message.pack(self._time(iteration))[0]

    @staticmethod
    def agent_apart(state: Any) -> tuple[RunState, AgentState]:
        """As `collect` takes them, since only the first is donated."""
        return state._replace(agent=None), state.agent

    def collect(self, state: RunState, agent: AgentState, time: Array) -> RunState:
        """The agent's arrays that stay as they were come back as None: a call takes time for every array."""
        clock, phase, _ = self._time_message.unpack(time)
        state, _ = self._real_steps(self._take_step, state._replace(agent=agent), clock, phase)
        return state._replace(agent=jax.tree.map(lambda new, old: None if new is old else new, state.agent, agent))

    def learn_after(self, state: RunState, time: Array, offline: Offline | None) -> RunState:
        clock, phase, cursor = self._time_message.unpack(time)
        return self.learn(state, clock._replace(cursor=cursor), phase, offline)

    def _time(self, iteration: int) -> tuple[Clock, Phase, Cursor]:
        schedule = self.setup.schedule
        return schedule.clock_at(iteration), schedule.phase_at(iteration)[0], schedule.clock_at(iteration + 1).cursor


class Acting(NamedTuple):
    """What changes between the steps of a Python loop's iteration, while the run's state stays whole."""

    carry: Any
    bursts: Any
    kept: Kept  # [E, T, ...]

    def applied_to(self, state: RunState) -> RunState:
        bursts = state.bursts and state.bursts._replace(active=self.bursts.active)  # their count is `observe`'s
        return state._replace(carry=self.carry, bursts=bursts)


class PythonLoop(CompiledLoop):
    """For a Python environment. `choose` gives each of an iteration's T actions, and the host takes the step.

    Only when all T have been taken does `advance` observe them and learn. So a step that fails changes nothing.
    """

    envs: HostBatch

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        state, steps = self.state_spec, setup.config.loop.steps_per_iter
        flags: Any = np.zeros((self.num_envs, steps), bool)
        rows = jax.eval_shape(lambda: blank_rows(setup.task, self.num_envs, steps))
        self.episodes_message = Message(state.episodes)
        self.steps_message = Message((state.episodes, RealStep(rows, flags, flags)))
        self.time_message = Message(self._time(0, 0))

    def calls(self, offline: Offline | None) -> dict[str, Call]:
        state, time = self.state_spec, self.time(0, 0)
        acting, episodes = jax.eval_shape(self.resume_acting, state), self.episodes_message.spec
        return {
            "advance": Call(self.learn_from, (state, acting, self.steps_message.spec), (time, offline), True),
            "start": super().calls(offline)["start"],
            "reopen": Call(self.reopen, (state,), (self.setup.schedule.clock_at(0),), donates=True),
            "choose": Call(self.choose, (acting, self.for_acting(state), episodes), (time,), donates=True),
        }

    def time(self, iteration: int, number: int) -> np.ndarray:
        """The clock, the phase, and the `number` of a step or of iterations, as one message."""
        return self.time_message.pack(self._time(iteration, number))[0]

    def reopen(self, state: RunState, clock: Clock) -> tuple[RunState, Acting, Array]:
        """No state holds a Python environment, so the episodes under way are cut off. Also gives new ones' seeds [E].

        An episode that has not been played yet keeps its seed, so that resuming between episodes is exact.
        """
        key = key_of_replica(stream_key(jax.random.wrap_key_data(state.key), Stream.FIRST_EPISODES, clock.iteration))
        unplayed = state.episodes.timestep.first
        seeds = jnp.where(unplayed, state.episodes.simulator.seed, self.envs.seeds(key))
        replay = self.replay.cut_off(state.replay, clock.cursor, ~unplayed)
        episodes = state.episodes._replace(simulator=state.episodes.simulator._replace(seed=seeds))
        episodes = episodes._replace(timestep=episodes.timestep._replace(first=jnp.ones_like(unplayed)))
        state = state._replace(replay=replay, metrics=state.metrics.cut_off(), episodes=episodes)
        return state, self.resume_acting(state), seeds

    def resume_acting(self, state: RunState) -> Acting:
        kept = Kept(self.agent.extras(state.episodes.simulator), self.agent.state_to_store(state.carry))
        steps = self.setup.config.loop.steps_per_iter
        return Acting(state.carry, state.bursts, jax.tree.map(lambda x: jnp.repeat(x[:, None], steps, axis=1), kept))

    def for_acting(self, state: RunState) -> Any:
        """As little of the state as `choose` can do with: a call takes time for every array."""
        has_stages = type(self.agent).on_stage is not Agent.on_stage
        agent = state.agent if has_stages else state.agent._replace(training=None)
        return RunState(state.key, agent, None, state.bursts, None, None)  # type: ignore[arg-type]

    def choose(self, acting: Acting, state: RunState, episodes: Array, time: Array) -> tuple[Acting, Array, Array]:
        """Also gives the actions [E, ...], and a seed [E] for each episode that they may end."""
        clock, phase, step = self.time_message.unpack(time)
        simulator, timestep = self.episodes_message.unpack(episodes)
        state = self.begin_iteration(acting.applied_to(state), clock, phase)
        timestep = timestep._replace(extras=self.agent.extras(simulator))
        state, action, kept = self.act(state, timestep, clock, phase, step)
        kept = jax.tree.map(lambda all_steps, x: all_steps.at[:, step].set(x), acting.kept, kept)
        return Acting(state.carry, state.bursts, kept), action, self.envs.draw(self.step_keys(state, clock, step)[2])

    def learn_from(self, state: RunState, acting: Acting, steps: Array, time: Array, offline: Offline | None) -> Any:
        clock, phase, count = self.time_message.unpack(time)
        episodes, real = self.steps_message.unpack(steps)

        def observe(state: RunState, cursor: Cursor, clock: Clock, phase: Phase, step: Array) -> Any:
            return self.observe(state, cursor, *indexed((real, acting.kept), np.s_[:, step]))

        state = acting.applied_to(state)._replace(episodes=episodes)
        return self._iterations(observe, state, clock, phase, count, offline)

    def _time(self, iteration: int, number: int) -> tuple[Clock, Phase, np.int32]:
        return self.setup.schedule.clock_at(iteration), self.setup.schedule.phase_at(iteration)[0], np.int32(number)


class Message:
    """A pytree `like` this one as a single array of bytes: every array that the host hands over costs it time."""

    def __init__(self, like: PyTree) -> None:
        self._leaves, self._structure = jax.tree.flatten(like)
        self._sizes = [math.prod(x.shape) * x.dtype.itemsize for x in self._leaves]
        self.spec = jax.ShapeDtypeStruct((sum(self._sizes),), np.uint8)

    def pack(self, tree: PyTree, runs: int = 1) -> np.ndarray:
        """[runs, bytes], from NumPy arrays that hold the runs one after another."""
        leaves = zip(jax.tree.leaves(tree), self._leaves, strict=True)
        return np.hstack([np.ascontiguousarray(x, like.dtype).reshape(runs, -1).view(np.uint8) for x, like in leaves])

    def blank(self, first_part: PyTree, runs: int) -> np.ndarray:
        """Zeros, but for the leaves that come first."""
        known = jax.tree.leaves(first_part)
        return self.pack([*known, *(np.zeros((runs, *x.shape)) for x in self._leaves[len(known) :])], runs)

    def unpack(self, message: Array) -> PyTree:
        pieces = zip(jnp.split(message, np.cumsum(self._sizes)[:-1]), self._leaves, strict=True)
        return jax.tree.unflatten(self._structure, [x.view(like.dtype).reshape(like.shape) for x, like in pieces])
