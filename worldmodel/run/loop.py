"""The one training loop, written for a single run: act, write to replay, update."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.host import HostBatch
from worldmodel.agents.contract import AgentState
from worldmodel.maths.parts import from_all_parts, key_of_part, mean_over_parts
from worldmodel.models.contract import LearnedModel, Metrics
from worldmodel.networks.optimiser import Hyper
from worldmodel.replay.episodes import EpisodeIndex
from worldmodel.replay.ring import Cursor, Transition, empty_ring, write
from worldmodel.run.acting import Episodes, begin_episodes, choose_actions, take_step
from worldmodel.run.build import Setup, hyper_of
from worldmodel.run.evaluation import evaluate
from worldmodel.run.keys import Stream, run_key, stream_key
from worldmodel.run.open_loop import model_errors
from worldmodel.run.schedule import Clock, Phase
from worldmodel.run.tally import Means, Tally


class RunState(NamedTuple):
    """With the iteration number, this is all there is to a run, or to one part of a split run."""

    key: Array  # never changes: every draw is folded from it and the clock
    agent: AgentState
    episodes: Episodes
    returns: Array  # [E], of the episodes under way
    ring: Transition
    tally: Tally
    episode_index: EpisodeIndex | None  # only if the sampler needs it


class Loop:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.agent = setup.agent
        self.envs = setup.task.batch(setup.config.loop.num_envs // setup.config.loop.devices_per_run)
        # Jitted so that each is traced only once, though it is asked for its shapes as well.
        self.learn = jax.jit(self._sample_and_update)
        self.init = jax.jit(self._init)
        self.identity_spec = (np.uint32(0), np.uint32(0), hyper_of(setup.config))
        self.state_spec: RunState = jax.eval_shape(self.init, *self.identity_spec)

    def _init(self, seed: Array, number: Array, hyper: Hyper) -> RunState:
        key = run_key(seed, number)
        agent = self.agent.init(stream_key(key, Stream.PARAMETERS), hyper)
        episodes = begin_episodes(self.agent, self.envs, key_of_part(stream_key(key, Stream.FIRST_EPISODES)))

        _, row, _ = jax.eval_shape(lambda: take_step(self.envs, episodes, episodes.percept.last_action, key))
        ring = empty_ring(row._replace(extras=self.agent.extras(episodes.simulator)), self.setup.schedule.slots)
        index = EpisodeIndex.empty(*ring.reward.shape) if self.agent.sampler.needs_episodes else None
        _, losses = jax.eval_shape(self.learn, agent, ring, index, self.setup.schedule.clock_at(0), key)
        tally = Tally(Means.of(["train_reward"]), Means.of(["train_return"]), Means.of(list(losses)))
        return RunState(jax.random.key_data(key), agent, episodes, jnp.zeros(self.envs.size), ring, tally, index)

    def reopen(self, state: RunState, clock: Clock) -> RunState:
        """A checkpoint cannot hold environments on the host, so the episodes under way are cut off, and begin anew."""
        assert isinstance(self.envs, HostBatch)
        key = key_of_part(stream_key(jax.random.wrap_key_data(state.key), Stream.FIRST_EPISODES, clock.iteration))
        unplayed, last = state.episodes.percept.first, (clock.cursor.head - 1) % self.setup.schedule.slots
        simulator, obs = self.envs.reopen(key, state.episodes.simulator, unplayed)
        percept = state.episodes.percept._replace(obs=obs, first=jnp.ones_like(unplayed))
        return state._replace(
            episodes=state.episodes._replace(simulator=simulator, percept=percept),
            returns=jnp.zeros_like(state.returns),
            ring=state.ring._replace(truncated=state.ring.truncated.at[last].max(~unplayed)),
        )

    def advance(self, state: RunState, clock: Clock, phase: Phase, iterations: Array) -> RunState:
        def iterate(_: Array, now: tuple[RunState, Clock]) -> tuple[RunState, Clock]:
            return self._iterate(*now, phase)

        return jax.lax.fori_loop(0, iterations, iterate, (state, clock))[0]

    def measure(self, state: RunState, iteration: Array) -> tuple[Metrics, Tally]:
        """An evaluation with the training metrics since the last one, and a fresh tally."""
        key, model = jax.random.wrap_key_data(state.key), getattr(self.agent, "model", None)
        scores = evaluate(self.setup, state.agent, stream_key(key, Stream.EVALUATION, iteration))
        if self.setup.config.eval.model_errors and isinstance(model, LearnedModel):
            scores |= model_errors(self.setup, model, state.agent, stream_key(key, Stream.DREAM, iteration))
        numbers = jax.tree.leaves((state.agent.params, mean_over_parts(state.tally.updates)))
        finite = jnp.isfinite(jnp.concatenate([x.ravel() for x in numbers])).all()
        return scores | state.tally.read() | {"finite": finite}, state.tally.cleared()

    def _iterate(self, state: RunState, clock: Clock, phase: Phase) -> tuple[RunState, Clock]:
        key = stream_key(jax.random.wrap_key_data(state.key), Stream.TRAINING, clock.iteration)
        acting_key, update_key = jax.random.split(key_of_part(key))

        def act(step: Array, now: tuple[RunState, Cursor]) -> tuple[RunState, Cursor]:
            return self._act(*now, phase, jax.random.fold_in(acting_key, step))

        state, cursor = jax.lax.fori_loop(0, self.setup.config.loop.steps_per_iter, act, (state, clock.cursor))

        def update(step: Array, now: tuple[AgentState, Means]) -> tuple[AgentState, Means]:
            moment = Clock(clock.iteration, clock.updates + step, cursor)
            agent, metrics = self.learn(
                now[0], state.ring, state.episode_index, moment, jax.random.fold_in(update_key, step)
            )
            return agent, now[1].add(metrics)

        agent, losses = jax.lax.fori_loop(0, phase.updates, update, (state.agent, state.tally.updates))
        state = state._replace(agent=agent, tally=state.tally._replace(updates=losses))
        return state, Clock(clock.iteration + 1, clock.updates + phase.updates, cursor)

    def _act(self, state: RunState, cursor: Cursor, phase: Phase, key: Array) -> tuple[RunState, Cursor]:
        action_key, random_key, step_key = jax.random.split(key, 3)
        episodes, action = choose_actions(self.agent, state.agent, state.episodes, action_key, explore=True)
        if self.setup.config.loop.random_steps:
            action = jnp.where(phase.random_actions, self.envs.random_actions(random_key), action)
        following, row, _ = take_step(self.envs, episodes, action, step_key)
        row = row._replace(extras=self.agent.extras(episodes.simulator))
        index = state.episode_index and state.episode_index.written(cursor, episodes.percept.first)
        ring, cursor = write(state.ring, cursor, row)

        done, returns = following.percept.first, state.returns + row.reward
        tally = state.tally._replace(
            steps=state.tally.steps.add({"train_reward": row.reward.mean()}),
            episodes=state.tally.episodes.add({"train_return": jnp.where(done, returns, 0).sum()}, done.sum()),
        )
        agent = self.agent.on_rows(state.agent, from_all_parts(row._replace(extras=None)))
        return RunState(state.key, agent, following, jnp.where(done, 0, returns), ring, tally, index), cursor

    def _sample_and_update(
        self, agent: AgentState, ring: Transition, index: EpisodeIndex | None, clock: Clock, key: Array
    ) -> tuple[AgentState, Metrics]:
        sample_key, update_key = jax.random.split(key)
        batch = self.agent.sampler(sample_key, ring, clock.cursor, index, agent.hyper)
        return self.agent.update(agent, batch, clock.updates, update_key)
