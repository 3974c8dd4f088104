"""An environment as agents meet it: fixed dtypes, a time limit, repeated and sticky actions."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.contract import SUCCESS_FLAGS, WINDOW_STEPS, Box, Discrete, Space, Step, as_space
from environments.goal import Goal


class TaskState(NamedTuple):
    simulator: Any
    elapsed: Array | None  # kept only under a time limit
    last_action: Array | None  # kept only for sticky actions


class Outcome(NamedTuple):
    """One decision's result, before any reset. Both flags can be set; only `terminated` ends the return."""

    state: TaskState
    obs: Array
    reward: Array
    terminated: Array
    truncated: Array
    metrics: dict[str, Array]


class Entry(NamedTuple):
    """A named piece of the observation."""

    place: slice  # in the flat observation
    shape: tuple[int, ...]


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`where` over pytrees. The condition's axes are the leaves' leading axes."""

    def choose(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(jnp.ndim(condition), jnp.ndim(a))), a, b)

    return jax.tree.map(choose, if_true, if_false)


def zero_action(space: Space) -> Array:
    return jnp.zeros((), jnp.int32) if isinstance(space, Discrete) else jnp.zeros(space.shape, jnp.float32)


def resting_action(space: Space) -> np.ndarray:
    """What counts as the last action at an episode's start: 0, or the nearest to it that the space allows."""
    if isinstance(space, Discrete):
        return np.zeros((), np.int32)
    return np.clip(np.zeros(space.shape), np.asarray(space.low), np.asarray(space.high)).astype(np.float32)


def random_action(key: Array, space: Space) -> Array:
    if isinstance(space, Discrete):
        return jax.random.randint(key, (), 0, space.n, jnp.int32)
    return jax.random.uniform(key, space.shape, jnp.float32, jnp.asarray(space.low), jnp.asarray(space.high))


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


class Task:
    """One copy of an environment. The time limit counts the environment's own steps, repeats included."""

    on_host = False
    name = "env"  # for messages

    def __init__(
        self,
        env: Any,
        max_episode_steps: int | None = None,
        action_repeat: int = 1,
        sticky_actions: float = 0.0,
        episodic: bool | None = None,
    ) -> None:
        self.env = env
        self.time_limit: int | None = max_episode_steps or getattr(env, "time_limit", None)
        self.action_repeat = action_repeat
        self.sticky_actions = sticky_actions
        self.episodic = not getattr(env, "continuing", False) if episodic is None else episodic
        self.action_space = as_space(env.action_space)
        self._resting = resting_action(self.action_space)
        self.flags_success = bool(getattr(env, "reports_success", False))  # as far as is known before playing
        self.goal: Goal | None = env.goal if isinstance(getattr(env, "goal", None), Goal) else None
        self._prepare()

    @property
    def obs_entries(self) -> dict[str, Entry]:
        """The observation's named entries. There are none, unless the environment names them."""
        places, shapes = (getattr(self.env, name, {}) for name in ("observation_keys", "observation_shapes"))
        indices = np.arange(math.prod(self.obs_spec.shape))
        return {name: Entry(place, shapes.get(name, indices[place].shape)) for name, place in places.items()}

    @property
    def one_hot_places(self) -> list[slice]:
        """The parts of the flat observation that each stand for one discrete value."""
        space = as_space(self.env.observation_space)
        return [slice(0, space.n)] if isinstance(space, Discrete) else list(getattr(self.env, "one_hot_places", []))

    @property
    def grid_shape(self) -> tuple[int, int, int] | None:
        """[rows, columns, channels], if the observation has such axes, or stands for them."""
        shape = tuple(getattr(self.env, "grid_shape", None) or self.obs_spec.shape)
        return (shape[0], shape[1], math.prod(shape[2:])) if len(shape) in (2, 3) else None

    def entries(self, obs: Array) -> dict[str, Array]:
        """Observations [B, ...] by name, each entry [B, *its shape]. Without names, there is one: "observation"."""
        flat = obs.reshape(len(obs), -1)
        named = self.obs_entries or {"observation": Entry(slice(None), self.obs_spec.shape)}
        return {name: flat[:, entry.place].reshape(len(obs), *entry.shape) for name, entry in named.items()}

    @property
    def decisions_per_episode(self) -> int | None:
        return self.time_limit and -(-self.time_limit // self.action_repeat)

    @property
    def window(self) -> int | None:
        """The decisions that are scored, where that is by design no whole episode."""
        if self.time_limit:
            return None
        never_ends = getattr(self.env, "continuing", False) or not self.episodic
        return getattr(self.env, "evaluation_steps", WINDOW_STEPS if never_ends else None)

    def batch(self, size: int) -> "TaskBatch":

        return TaskBatch(self, size)

    def _prepare(self) -> None:
        self._declared_observations = as_space(self.env.observation_space)
        key = jax.eval_shape(jax.random.key, 0)
        self._simulator_spec = jax.eval_shape(lambda key: self.env.reset(key)[0], key)
        # Jitted so that each is traced once, however many programs use it.
        self.reset = jax.jit(self._reset)
        self.step = jax.jit(self._step)
        self.obs_spec = jax.eval_shape(self.reset, key)[1]

    def simulator(self, state: TaskState) -> Any:
        """The environment's own state."""

        def restore(x: Array, like: Any) -> Array:
            return jax.random.wrap_key_data(x) if _is_key(like) else x

        return jax.tree.map(restore, state.simulator, self._simulator_spec)

    def _stored(self, simulator: Any) -> Any:
        """In the dtypes of a reset, and with random keys as plain numbers, which NumPy can hold."""

        def store(x: Any, like: Any) -> Array:
            return jax.random.key_data(x) if _is_key(like) else jnp.asarray(x, like.dtype)

        return jax.tree.map(store, simulator, self._simulator_spec)

    def _reset(self, key: Array) -> tuple[TaskState, Array]:
        simulator, obs = self.env.reset(key)
        state = TaskState(
            simulator=self._stored(simulator),
            elapsed=None if self.time_limit is None else jnp.int32(0),
            last_action=jnp.asarray(self._resting) if self.sticky_actions else None,
        )
        return state, self._observation(obs)

    def _step(self, key: Array, state: TaskState, action: Array) -> Outcome:
        if self.action_repeat == 1:
            return self._step_once(key, state, action)

        def repeat(index: Array, so_far: Outcome) -> Outcome:
            outcome = self._step_once(jax.random.fold_in(key, index), so_far.state, action)
            # A goal that was only passed through has been reached all the same.
            reached = {
                name: jnp.maximum(x, so_far.metrics[name])
                for name, x in outcome.metrics.items()
                if name in SUCCESS_FLAGS or (self.goal and name.startswith("success"))
            }
            outcome = outcome._replace(reward=so_far.reward + outcome.reward, metrics=outcome.metrics | reached)
            return select(so_far.terminated | so_far.truncated, so_far, outcome)

        first = self._step_once(jax.random.fold_in(key, 0), state, action)
        return jax.lax.fori_loop(1, self.action_repeat, repeat, first)

    def _step_once(self, key: Array, state: TaskState, action: Array) -> Outcome:
        if state.last_action is not None:
            key, sticky_key = jax.random.split(key)
            action = jnp.where(jax.random.bernoulli(sticky_key, self.sticky_actions), state.last_action, action)
        step = Step(*self.env.step(key, self.simulator(state), action))
        elapsed = None if state.elapsed is None else state.elapsed + 1
        truncated = jnp.asarray(False) if self.time_limit is None else jnp.asarray(elapsed) >= self.time_limit
        if hasattr(self.env, "is_truncated"):
            truncated |= self.env.is_truncated(step.state)
        obs = self._observation(step.obs)
        metrics = (step.metrics or {}) | (self.goal.metrics(obs) if self.goal else {})
        return Outcome(
            state=TaskState(self._stored(step.state), elapsed, None if state.last_action is None else action),
            obs=obs,
            reward=jnp.asarray(step.reward, jnp.float32),
            terminated=jnp.asarray(step.terminated, bool),
            truncated=truncated,
            metrics={name: jnp.asarray(value, jnp.float32) for name, value in metrics.items()},
        )

    def _observation(self, obs: Any) -> Array:
        """A discrete observation names a state and is no quantity, so agents see it one-hot."""
        if isinstance(self._declared_observations, Box):
            obs = jnp.asarray(obs)
            return obs.astype(jnp.float32 if jnp.issubdtype(obs.dtype, jnp.floating) else obs.dtype)
        return jnp.arange(self._declared_observations.n) == obs


class TaskBatch:
    """`size` copies of a task, stepped together. Every argument but the key, and every result, has an axis [E]."""

    def __init__(self, task: Task, size: int) -> None:
        self.task = task
        self.size = size

    def reset(self, key: Array) -> tuple[TaskState, Array]:
        return jax.vmap(self.task.reset)(jax.random.split(key, self.size))

    def step(self, key: Array, state: TaskState, action: Array) -> Outcome:
        return jax.vmap(self.task.step)(jax.random.split(key, self.size), state, action)

    def reset_where(self, key: Array, done: Array, state: TaskState, obs: Array) -> tuple[TaskState, Array]:
        """Start new episodes where `done`, and spend nothing on making mazes when none is."""

        def reset(pending: tuple[Array, Any]) -> tuple[Array, Any]:
            return pending[0] & False, self._restarted(key, done, *pending[1])

        # A loop of at most one turn: under vmap, a `cond` would always run both branches.
        return jax.lax.while_loop(lambda pending: pending[0], reset, (done.any(), (state, obs)))[1]

    def random_actions(self, key: Array) -> Array:
        keys = jax.random.split(key, self.size)
        return jax.vmap(lambda key: random_action(key, self.task.action_space))(keys)

    def release(self, state: TaskState) -> None:
        """These episodes will not be stepped again. Only environments on the host have anything to give back."""

    def _restarted(self, key: Array, done: Array, state: TaskState, obs: Array) -> tuple[TaskState, Array]:
        return select(done, self.reset(key), (state, obs))
