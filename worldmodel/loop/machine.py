"""Driving `observe` and `learn` by a real machine's recorded steps. Its actions are chosen elsewhere.

So a run's state follows from its steps alone, and whatever a checkpoint lacks can be learned again.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.batch import select
from worldmodel.agents.contract import AgentState
from worldmodel.datasets.journal import Entry
from worldmodel.errors import InputError
from worldmodel.loop.build import Setup
from worldmodel.loop.drivers import Call, CompiledLoop, Message
from worldmodel.loop.evaluation import is_finite
from worldmodel.loop.exploration import Bursts
from worldmodel.loop.loop import RealStep, RunState
from worldmodel.loop.schedule import Clock, Phase, run_key
from worldmodel.maths.pytrees import Hyper, indexed
from worldmodel.models.contract import TimeStep
from worldmodel.models.states import Packing
from worldmodel.planners.limits import limits_of
from worldmodel.replay.offline import Offline
from worldmodel.replay.ring import Cursor, Transition, blank_rows

ERROR_RATE = 0.01  # of the running mean square of the model's errors


class Followed(NamedTuple):
    """What a run's state holds in place of environments."""

    last_action: Array  # [1, ...]
    is_under_way: Array  # [1]: whether the last step left its episode unfinished
    squared_errors: Array  # [O]: a fading sum, of the model's forecasts of new steps
    errors_weight: Array
    learned: Array  # the iterations whose updates have been made


class Published(NamedTuple):
    """All that acting needs."""

    agent: AgentState
    bursts: Bursts | None
    errors: Array  # [O]: the deviation of the model's recent errors, one step ahead


class MachineLoop(CompiledLoop):
    """`record` observes an iteration's steps, and `advance` makes its updates, which may come much later."""

    def __init__(self, setup: Setup) -> None:
        assert setup.config.machine
        foreseen = setup.agent.limits if setup.config.agent.foresees else None
        self.limits = foreseen or limits_of(setup.config.machine, setup.task)
        if self.limits.are_on_observations and not foreseen:
            raise InputError("limits: those on observations need an agent whose model predicts them, such as auto")
        super().__init__(setup)
        steps, masks = setup.config.loop.steps_per_iter, setup.task.masks
        flags, mask = np.zeros(steps, bool), np.zeros((steps, masks.width if masks else 0), bool)
        rows = jax.eval_shape(lambda: blank_rows(setup.task, steps))
        inputs = np.zeros((steps, len(setup.config.dataset.inputs or ()) if setup.config.dataset else 0), np.float32)
        numbers = np.zeros((steps, *setup.task.actions.shape), np.float32)
        self.entries = Message(Entry(flags, rows.obs, numbers, rows.reward, rows.obs, flags, flags, mask, mask, inputs))
        clock, phase = setup.schedule.clock_at(0), setup.schedule.phase_at(0)[0]
        self.packing = Packing(jax.eval_shape(self._published, self.state_spec, clock, phase))

    def calls(self, offline: Offline | None) -> dict[str, Call]:
        now = self.setup.schedule.clock_at(0), self.setup.schedule.phase_at(0)[0]
        return super().calls(offline) | {
            "record": Call(self.record, (self.state_spec,), (self.entries.spec, *now), donates=True),
            "publish": Call(self.publish, (self.state_spec,), now),
        }

    def record(self, state: RunState, entries: Array, clock: Clock, phase: Phase) -> RunState:
        steps = self.entries.unpack(entries)

        def observe(step: Array, now: tuple[RunState, Cursor]) -> tuple[RunState, Cursor]:
            return self._record_step(*now, indexed(steps, step[None]), clock, phase, step)

        return jax.lax.fori_loop(0, len(steps.first), observe, (state, clock.cursor))[0]

    def advance(self, state: RunState, clock: Clock, phase: Phase, count: Array, offline: Offline | None) -> RunState:
        state = super().advance(state, clock, phase, count, offline)
        return state._replace(episodes=state.episodes._replace(learned=clock.iteration + count))

    def publish(self, state: RunState, clock: Clock, phase: Phase) -> tuple[Array, Array]:
        """A copy as one vector, since every array that is passed to a call costs it time; and whether it is finite."""
        published = self._published(state, clock, phase)
        return self.packing.pack(published)[0], is_finite(published)

    def timestep(self, obs: Array, last_action: Array, first: Array, mask: Array, inputs: Array) -> TimeStep:
        """Each is [1, ...]. An empty mask, or empty inputs, are none."""
        task, (simulator, _) = self.setup.task, self.envs.traceable_reset(jax.random.key(0))
        legal = task.masks.of_agent(mask) if task.masks else None
        return TimeStep(obs, last_action, first, self.agent.extras(simulator), legal, inputs if inputs.size else None)

    def _start(self, seed: Array, number: Array, hyper: Hyper, stored: Any, offline: Offline | None) -> RunState:
        simulator, obs = self.envs.traceable_reset(jax.random.key(0))
        state = self.init(run_key(seed, number), hyper, stored, offline, self.agent.extras(simulator))
        last_action, errors = jnp.asarray(self.setup.task.actions.resting[None]), jnp.zeros(obs.size)
        return state._replace(episodes=Followed(last_action, jnp.zeros(1, bool), errors, jnp.zeros(()), jnp.int32(0)))

    def _record_step(
        self, state: RunState, cursor: Cursor, entry: Entry, clock: Clock, phase: Phase, step: Array
    ) -> tuple[RunState, Cursor]:
        followed, row = state.episodes, self._row(entry)
        replay = self.replay.cut_off(state.replay, cursor, entry.first & followed.is_under_way)
        state = state._replace(replay=replay, metrics=select(entry.first[0], state.metrics.cut_off(), state.metrics))

        timestep = self.timestep(row.obs, followed.last_action, entry.first, entry.action_mask, entry.inputs[:, None])
        if self.limits.are_on_observations:
            expected = self.agent.forecasts(state.agent, state.carry, timestep, row.action, 1)
            errors = jnp.nan_to_num(jnp.square(expected.ravel() - row.next_obs.ravel()), posinf=0)
            followed = followed._replace(
                squared_errors=followed.squared_errors + ERROR_RATE * (errors - followed.squared_errors),
                errors_weight=followed.errors_weight + ERROR_RATE * (1 - followed.errors_weight),
            )
        state, _, kept = self.act(state, timestep, clock, phase, step)  # for what the agent remembers

        followed = followed._replace(last_action=row.action, is_under_way=~(row.terminated | row.truncated))
        goal = self.setup.task.goal
        succeeded = (goal.metrics(row.next_obs)["success"] if goal else row.reward) > 0
        return self.observe(state._replace(episodes=followed), cursor, RealStep(row, entry.first, succeeded), kept)

    def _row(self, entry: Entry) -> Transition:
        task, obs, next_obs = self.setup.task, entry.observation, entry.next_observation
        action = task.actions.from_numbers(entry.action)
        reward = task.goal.rewards(obs, action, next_obs) if task.goal else entry.reward
        masks = [task.masks.of_agent(x) if task.masks else None for x in (entry.action_mask, entry.next_action_mask)]
        return Transition(obs, action, reward, next_obs, entry.terminated, entry.truncated, None, *masks)

    def _published(self, state: RunState, clock: Clock, phase: Phase) -> Published:
        """[1, ...], for `packing`."""
        agent, followed = self.begin_iteration(state, clock, phase).agent._replace(training=None), state.episodes
        errors = jnp.sqrt(followed.squared_errors / jnp.maximum(followed.errors_weight, 1e-30))
        return indexed(Published(agent, state.bursts, errors), None)
