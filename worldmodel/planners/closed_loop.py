"""Playing a controller in a fitted model, against a log's own inputs and disturbances.

A member forecasts a stretch of the log under the logged actions. What it misses there is noise, disturbance and its own
error, and is added to its forecast under the controller's actions. So the logged controller would get the log back.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.batch import select
from worldmodel.maths.pytrees import Params, PyTree, by_time, indexed
from worldmodel.models.recent_rows import scale_of
from worldmodel.models.state_space import StateSpace, only_members
from worldmodel.planners.problem import Problem
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows, as_windows, episode_starts, in_first_episode

LONGEST_LAG, LARGEST_GAIN, QUICK_STEPS = 0.5, 0.7, 3  # of `Actuators`


class Past(NamedTuple):
    """The last K readings of B plants, in their own units, and the drives that led to each."""

    obs: Array  # [B, K, O]
    drives: Array  # [B, K, A + G]
    has_acted: Array  # [B]. If not, the actions are a guess.

    @staticmethod
    def resting(obs: Array, drives: Array, rows: int) -> "Past":
        """As if these [B, ...] had always held."""
        return Past(jnp.stack([obs] * rows, axis=1), jnp.stack([drives] * rows, axis=1), jnp.zeros(len(obs), bool))

    def after(self, drives: Array, obs: Array) -> "Past":
        """Where no action was known, the plant is taken to have rested under the first one."""
        earlier = select(
            self.has_acted, self.drives[:, 1:], jnp.broadcast_to(drives[:, None], self.drives[:, 1:].shape)
        )
        obs, drives = (
            jnp.concatenate([rows, new[:, None]], axis=1) for rows, new in ((self.obs[:, 1:], obs), (earlier, drives))
        )
        return Past(obs, drives, jnp.ones_like(self.has_acted))


class Remembered(NamedTuple):
    """What a controller keeps between two readings."""

    past: Past
    drives: Array  # [B, A + G], of the step under way
    begun: Array  # [B]

    @staticmethod
    def blank(model: StateSpace, count: int) -> "Remembered":
        past = Past.resting(
            jnp.zeros((count, model.obs_size)), jnp.zeros((count, model.action_size)), model.context_rows
        )
        return Remembered(past, past.drives[:, 0], past.has_acted)

    @staticmethod
    def after(problem: Problem, past: Past, actions: Array, inputs: Array) -> "Remembered":
        """Once actions [B, A] are chosen, given the inputs [B, 1 + N, G]."""
        drives = problem.drives(actions[:, None], jnp.concatenate([inputs, inputs], axis=1)[:, :2])
        return Remembered(past, drives[:, 0], jnp.ones_like(past.has_acted))

    def drives_at(self, problem: Problem, inputs: Array) -> Array:
        """Those of the last step, now that the immediate ones among the present inputs [B, G] are known."""
        if not problem.are_immediate.any():
            return self.drives
        actions, expected = jnp.split(self.drives, [len(problem.actions)], axis=1)
        return problem.drives(actions[:, None], jnp.stack([expected, inputs], axis=1))[:, 0]

    def past_at(self, params: Params, problem: Problem, obs: Array, inputs: Array) -> Past:
        """At the next reading [B, O]. Before the first, the actions are taken to be the log's mean."""
        usual = scale_of(params, "action").mean[: len(problem.actions)]
        drives = jnp.broadcast_to(usual[None], (len(obs), len(usual)))
        drives = jnp.concatenate([drives, inputs], axis=1) if problem.inputs else drives
        resting = Past.resting(obs, drives, self.past.obs.shape[1])
        return select(self.begun, self.past.after(self.drives_at(problem, inputs), obs), resting)


# From its memory, the past, and the inputs [B, 1 + N, G] from the present row on, to its memory and actions [B, A].
Decide = Callable[[PyTree, Past, Array], tuple[PyTree, Array]]


class Stretch(NamedTuple):
    """T steps of a log from each of B rows."""

    past: Past
    obs: Array  # [B, T + 1, O]
    actions: Array  # [B, T, A]
    inputs: Array  # [B, T + 1 + N, G], whose last is held beyond an episode's end
    running: Array  # [B, T]: false there

    @staticmethod
    def of(model: StateSpace, problem: Problem, windows: Transition, steps: int) -> "Stretch":
        """From windows [B, K + T + 1 + N, ...], which begin K rows early."""
        rows, lanes, count = model.context_rows, jnp.arange(len(windows.reward))[:, None], len(problem.actions)
        drives, ahead = model.numbers(windows.action), indexed(windows, np.s_[:, rows:])
        first = (jnp.arange(rows + 1)[None] * episode_starts(indexed(windows, np.s_[:, : rows + 1]))).max(
            axis=1, keepdims=True
        )
        earlier = jnp.arange(rows)[None]
        past = Past(
            windows.obs[lanes, jnp.maximum(earlier + 1, first)],
            drives[lanes, jnp.maximum(earlier, first)],
            first[:, 0] < rows,
        )

        running = in_first_episode(ahead)
        places, last = rows + jnp.arange(running.shape[1])[None], rows - 1 + running.sum(axis=1, keepdims=True)
        own, leading = (drives[lanes, jnp.clip(x, first, last), count:] for x in (places, places - 1))
        inputs = jnp.where(problem.are_immediate[None, None], leading, own)
        obs = jnp.concatenate([ahead.obs[:, :1], ahead.next_obs[:, :steps]], axis=1)
        return Stretch(past, obs, drives[:, rows : rows + steps, :count], inputs, running[:, :steps])

    @property
    def rows(self) -> tuple[Array, Array, Array]:
        """As a `Cost` takes them, each [B, T, ...]."""
        both = jnp.concatenate([self.obs, self.inputs[:, : self.obs.shape[1]]], axis=2)
        return both[:, :-1], self.actions, both[:, 1:]


class Actuators(NamedTuple):
    """Ones that are slower, and stronger in quick moves, than the model's. Each is [B, 1, A + G], and 0 for an input.

    A log says least about quick moves. A policy that bears these has a phase and a gain margin, and does not oscillate.
    """

    lag: Array  # the share of a step by which an action is late
    gain: Array  # what is added of its move from the mean of the last few

    @staticmethod
    def drawn(key: Array, problem: Problem, count: int) -> "Actuators":
        is_real = np.array([not levels for levels in problem.levels] + [False] * len(problem.inputs))
        lag, gain = jax.random.uniform(key, (2, count, 1, len(is_real))) * is_real[None, None, None]
        return Actuators(LONGEST_LAG * lag, LARGEST_GAIN * gain)

    def applied(self, drives: Array, earlier: Array) -> Array:
        """[B, 1, A + G], after the `earlier` drives [B, K, A + G]."""
        usual = earlier[:, -QUICK_STEPS:].mean(axis=1, keepdims=True)
        return drives + self.lag * (earlier[:, -1:] - drives) + self.gain * (drives - usual)


def played(
    model: StateSpace,
    params: Params,
    problem: Problem,
    log: Stretch,
    decide: Decide,
    memory: PyTree,
    inputs: Array | None = None,
    actuators: Actuators | None = None,
) -> tuple[PyTree, Stretch]:
    """Another controller's last memory, and the stretches under it. Each member is the plant for a share.

    Any `inputs` take the place of the log's, and any `actuators` lie between the controller and the plant.
    """
    steps, members = log.actions.shape[1], len(jax.tree.leaves(params["members"])[0])
    shown = log.inputs.shape[1] - steps

    def by_member(function: Callable[..., PyTree], *batches: PyTree) -> PyTree:
        def own(member: Array, *batches: PyTree) -> PyTree:
            return function(only_members(params, member[None]), *batches)

        return as_rows(jax.vmap(own)(jnp.arange(members), *as_windows(batches, members)))

    def begun(params: Params, past: Past) -> PyTree:
        return indexed(model.begun(params, past.obs, past.drives), 0)

    def continued(params: Params, forecasts: PyTree, drives: Array) -> PyTree:
        return indexed(model.continued(params, indexed(forecasts, None), drives), 0)

    start = by_member(begun, log.past)
    misses = log.obs[:, 1:] - by_member(continued, start, problem.drives(log.actions, log.inputs[:, : steps + 1]))[1]
    misses = jnp.where(log.running[..., None], misses, 0)
    log = log if inputs is None else log._replace(inputs=inputs)

    def advance(now: tuple[PyTree, Past, PyTree], given: tuple[Array, Array]) -> tuple[PyTree, tuple[Array, Array]]:
        (forecasts, past, memory), (step, miss) = now, given
        memory, actions = decide(memory, past, jax.lax.dynamic_slice_in_dim(log.inputs, step, shown, axis=1))
        drives = problem.drives(actions[:, None], jax.lax.dynamic_slice_in_dim(log.inputs, step, 2, axis=1))
        acting = actuators.applied(drives, past.drives) if actuators else drives
        forecasts, obs = by_member(continued, forecasts, acting)
        obs = obs[:, 0] + miss
        return (forecasts, past.after(drives[:, 0], obs), memory), (obs, actions)

    (_, _, memory), path = jax.lax.scan(advance, (start, log.past, memory), (jnp.arange(steps), by_time(misses)))
    obs, actions = by_time(path)
    return memory, log._replace(obs=jnp.concatenate([log.obs[:, :1], obs], axis=1), actions=actions)


def planners_and_judges(model: StateSpace, params: Params) -> tuple[Params, Params]:
    """Each half of the members. With ten, either has one for every fold."""
    half = model.num_members // 2
    return only_members(params, np.s_[:half]), only_members(params, np.s_[half:])
