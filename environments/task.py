"""An environment as agents meet it: one array in and out, a time limit; repeated, sticky and late actions."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.batch import TaskBatch, select, zero_action
from environments.contract import MASK_KEY, SUCCESS_FLAGS, WINDOW_STEPS, Discrete, EnvError, as_space, as_step
from environments.goal import Goal
from environments.registry import Wrap
from environments.spaces.frames import Frames
from environments.spaces.images import Images
from environments.spaces.masks import find_masks
from environments.spaces.nesting import Misfit
from environments.spaces.observations import Entry, Observations
from environments.spaces.spaces import Spaces


class TaskState(NamedTuple):
    simulator: Any
    elapsed: Array | None  # kept only under a time limit
    last_action: Array | None  # kept only for sticky actions
    action_mask: Array | None = None
    frames: Array | None = None  # the observation, if it is a stack
    pending: Array | None = None  # [delay, ...]: the actions that have yet to arrive, oldest first


class Outcome(NamedTuple):
    """One decision's result, before any reset. Both flags can be set; only `terminated` ends the return."""

    state: TaskState
    obs: Array
    reward: Array
    terminated: Array
    truncated: Array
    metrics: dict[str, Array]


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
        wrap: Wrap | None = None,
    ) -> None:
        self.env = env
        self.time_limit: int | None = max_episode_steps or getattr(env, "time_limit", None)
        self.action_repeat = action_repeat
        self.sticky_actions = sticky_actions
        self.episodic = not getattr(env, "continuing", False) if episodic is None else episodic
        self.wrap = wrap or Wrap()
        self._use(self._declared_spaces())
        self.unread_mask: str | None = None  # what is wrong with one that it gives
        self.notes = [  # for the user
            f"its observations' entry `{name}` is left out, as a {type(space).__name__} is no fixed set of numbers"
            for name, space in self.observations.left_out.items()
        ]
        self.flags_success = bool(getattr(env, "reports_success", False))  # as far as is known before playing
        self.goal: Goal | None = env.goal if isinstance(getattr(env, "goal", None), Goal) else None
        self._prepare()

    @property
    def is_untried(self) -> bool:
        """Whether it is a Python environment that is known only by its spaces so far."""
        return self.on_host and not self.env.is_tried

    def for_agent(self, discrete: bool | None) -> "Task":
        """The task for an agent that needs a list of actions, or reals."""
        return self if self.actions.suit(discrete) else self.anew(discrete)

    def anew(self, discrete: bool | None) -> "Task":
        """Another task of the same environment object, with all that is known of that by now."""
        timing = self.time_limit, self.action_repeat, self.sticky_actions, self.episodic
        task = type(self)(self.env, *timing, self.wrap._replace(discrete=discrete))
        task.name = self.name
        return task

    @property
    def obs_entries(self) -> dict[str, Entry]:
        """The observation's named entries, if it has any. In a stack of vectors, those of the newest."""
        places, shapes = (getattr(self.env, name, {}) for name in ("observation_keys", "observation_shapes"))
        indices = np.arange(math.prod(self.frame_spec.shape))
        named = {name: Entry(place, shapes.get(name, indices[place].shape)) for name, place in places.items()}
        entries = self.observations.entries | named
        return {name: Entry(place, x.shape) for name, x in entries.items() for place in self._in_frames(x.place)[-1:]}

    @property
    def one_hot_places(self) -> list[slice]:
        """The parts of the flat observation that each stand for one discrete value."""
        places = *self.observations.one_hot_places, *getattr(self.env, "one_hot_places", ())
        return [each for place in places for each in self._in_frames(place)]

    @property
    def grid_shape(self) -> tuple[int, int, int] | None:
        """[rows, columns, channels], if the observation has such axes, or stands for them."""
        shape = tuple(getattr(self.env, "grid_shape", None) or self.frame_spec.shape)
        count = self.frames.count if self.frames else 1
        return (shape[0], shape[1], count * math.prod(shape[2:])) if len(shape) in (2, 3) else None

    @cached_property
    def images(self) -> Images:
        """False if the observation holds none."""
        return Images(self.observations, self.frames)

    @property
    def masked_actions(self) -> int | None:
        """How many actions the agent chooses from, if it is told which of them are legal."""
        return self.action_space.n if self.masks and isinstance(self.action_space, Discrete) else None

    def action_mask(self, state: Any) -> Array | None:
        """[..., n]: which of the agent's actions are legal in states [...]. None if there are no masks, or no list."""
        return self.masks.of_agent(state.action_mask) if self.masks else None

    def mask_in(self, obs: Array) -> Array | None:
        """The masks [..., width] that flat observations [..., O] hold, if they do."""
        if not (self.masks and self.masks.place):
            return None
        return self.masks.in_observations(self.spaces.newest_frame(obs))

    def entries(self, obs: Array) -> dict[str, Array]:
        """Observations [B, ...] by name, each entry [B, *its shape]. Without names, there is one: "observation"."""
        flat = obs.reshape(len(obs), -1)
        named = self.obs_entries or {"observation": Entry(slice(None), self.obs_spec.shape)}
        return {name: flat[:, entry.place].reshape(len(obs), *entry.shape) for name, entry in named.items()}

    @property
    def decisions_per_episode(self) -> int | None:
        return self.time_limit and math.ceil(self.time_limit / self.action_repeat)

    @property
    def window(self) -> int | None:
        """The decisions that are scored, where that is by design no whole episode."""
        if self.time_limit:
            return None
        never_ends = getattr(self.env, "continuing", False) or not self.episodic
        return getattr(self.env, "evaluation_steps", WINDOW_STEPS if never_ends else None)

    def batch(self, size: int) -> "TaskBatch":
        return TaskBatch(self, size)

    def _declared_spaces(self) -> Spaces:
        """`_prepare` adds what only an observation shows."""
        return Spaces.of(as_space(self.env.observation_space), as_space(self.env.action_space), self.wrap.discrete)

    def _use(self, spaces: Spaces) -> None:
        self.spaces = spaces
        self.observations, self.frames = spaces.observations, spaces.frames
        self.actions, self.masks = spaces.actions, spaces.masks
        self.action_space = spaces.actions.space
        self.frame_spec = jax.ShapeDtypeStruct(spaces.observations.shape, spaces.observations.dtype)
        self.obs_spec = jax.ShapeDtypeStruct(spaces.obs_shape, spaces.observations.dtype)

    def _prepare(self) -> None:
        if self.wrap.workers:
            raise EnvError("env.workers: is for Python environments; this one is JAX's, and is stepped in batches")
        key = jax.eval_shape(jax.random.key, 0)
        self._simulator_spec, obs, mask = jax.eval_shape(self._start, key)
        self._stack(obs)
        if mask is None and self.actions.counts:
            action = self.actions.to_env(zero_action(self.action_space))
            step = jax.eval_shape(lambda *given: as_step(self.env.step(*given, action)), key, self._simulator_spec)
            mask = step.action_mask
        self._find_masks(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), mask))
        # Jitted so that each is traced once, however many programs use it.
        self.reset = jax.jit(self._reset)
        self.step = jax.jit(self._step)

    def _find_masks(self, example: Any) -> None:
        if not getattr(self.env, "has_masks", True):
            return
        try:
            self._use(replace(self.spaces, masks=find_masks(self.actions, self.observations, example)))
        except Misfit as misfit:
            self.unread_mask = f"it gives an {MASK_KEY} {misfit}"
            self.notes.append(f"{self.unread_mask}, so that is ignored, and every action may be taken")

    def _stack(self, frame: jax.ShapeDtypeStruct) -> None:
        count = self.wrap.frame_stack or getattr(self.env, "default_frames", 1)
        grid = getattr(self.env, "grid_shape", None)
        if count > 1 and self.goal:
            raise EnvError("env.frame_stack: a goal task's observation must end in its goal, so it cannot be stacked")
        frames = Frames(count, frame.shape, grid and math.prod(grid[2:])) if count > 1 else None
        self._use(replace(self.spaces, observations=Observations(self.observations.space, frame.dtype), frames=frames))

    def _in_frames(self, place: slice) -> list[slice]:
        """Where a part of one observation lies in each of the stack's. In a grid's, it is no slice."""
        if not self.frames:
            return [place]
        size = math.prod(self.frame_spec.shape)
        (start, stop, step), ages = place.indices(size), range(self.frames.count * self.frames.end_to_end)
        return [slice(start + age * size, stop + age * size, step) for age in ages]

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

    def _start(self, key: Array) -> tuple[Any, Array, Any]:
        simulator, obs, *mask = self.env.reset(key)
        return simulator, self._observation(obs), self._offered_mask(simulator, *mask)

    def _reset(self, key: Array) -> tuple[TaskState, Array]:
        simulator, obs, mask = self._start(key)
        state = TaskState(
            simulator=self._stored(simulator),
            elapsed=None if self.time_limit is None else jnp.int32(0),
            last_action=jnp.asarray(self.actions.resting) if self.sticky_actions else None,
            action_mask=self._mask(obs, mask),
            frames=self.frames.first(obs) if self.frames else None,
            pending=jnp.stack([self.actions.resting] * delay) if (delay := self.wrap.action_delay) else None,
        )
        return state, obs if state.frames is None else state.frames

    def _step(self, key: Array, state: TaskState, action: Array) -> Outcome:
        if state.pending is not None:
            queue = jnp.concatenate([state.pending, jnp.asarray(action, state.pending.dtype)[None]])
            state, action = state._replace(pending=queue[1:]), queue[0]
        if self.action_repeat == 1:
            return self._step_once(key, state, action)

        def repeat(index: Array, so_far: Outcome) -> Outcome:
            outcome = self._step_once(jax.random.fold_in(key, index), so_far.state, action)
            metrics = {name: self._over_repeats(name, so_far.metrics[name], x) for name, x in outcome.metrics.items()}
            outcome = outcome._replace(reward=so_far.reward + outcome.reward, metrics=metrics)
            return select(so_far.terminated | so_far.truncated, so_far, outcome)

        first = self._step_once(jax.random.fold_in(key, 0), state, action)
        return jax.lax.fori_loop(1, self.action_repeat, repeat, first)

    def _over_repeats(self, name: str, so_far: Array, latest: Array) -> Array:
        """A metric is summed, as the reward is. But a flag stays a flag, and a goal is as far away as it last was."""
        if name in SUCCESS_FLAGS or (self.goal and name.startswith("success")):
            return jnp.maximum(so_far, latest)  # a goal that was only passed through has been reached all the same
        return latest if self.goal and name == "distance" else so_far + latest

    def _step_once(self, key: Array, state: TaskState, action: Array) -> Outcome:
        if state.last_action is not None:
            key, sticky_key = jax.random.split(key)
            action = jnp.where(jax.random.bernoulli(sticky_key, self.sticky_actions), state.last_action, action)
        if self.masks:
            action = self.masks.enforced(jnp.asarray(action), state.action_mask)
        step = as_step(self.env.step(key, self.simulator(state), self.actions.to_env(jnp.asarray(action))))
        elapsed = None if state.elapsed is None else state.elapsed + 1
        truncated = jnp.asarray(False) if self.time_limit is None else jnp.asarray(elapsed) >= self.time_limit
        terminated = jnp.asarray(step.terminated, bool)
        if getattr(self.env, "done_includes_limit", False):
            terminated &= ~truncated
        if hasattr(self.env, "is_truncated"):
            truncated |= self.env.is_truncated(step.state)
        if step.truncated is not None:
            truncated |= jnp.asarray(step.truncated, bool)
        obs = self._observation(step.obs)
        mask = self._mask(obs, self._offered_mask(step.state, step.action_mask))
        frames = self.frames.pushed(state.frames, obs) if self.frames else None
        metrics = (step.metrics or {}) | (self.goal.metrics(obs) if self.goal else {})
        last_action = None if state.last_action is None else action
        return Outcome(
            state=TaskState(self._stored(step.state), elapsed, last_action, mask, frames, state.pending),
            obs=obs if frames is None else frames,
            reward=jnp.asarray(step.reward, jnp.float32),
            terminated=terminated,
            truncated=truncated,
            metrics={name: jnp.asarray(value, jnp.float32) for name, value in metrics.items()},
        )

    def _observation(self, given: Any) -> Array:
        obs = self.observations.encode(given, jnp)
        return obs.astype(jnp.float32 if jnp.issubdtype(obs.dtype, jnp.floating) else obs.dtype)

    def _offered_mask(self, simulator: Any, given: Any = None) -> Any:
        return self.env.action_masks(simulator) if given is None and hasattr(self.env, "action_masks") else given

    def _mask(self, frame: Array, offered: Any) -> Array | None:
        if self.masks is None or self.masks.place:
            return self.masks.in_observations(frame) if self.masks else None
        return jnp.zeros(self.masks.width, bool) if offered is None else self.masks.read(offered, jnp)


class SpacesTask(Task):
    """A task with no environment, such as a dataset's. It cannot step, and `reset` shows zeros, for their shapes."""

    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces
        super().__init__(None)

    def _declared_spaces(self) -> Spaces:
        return self.spaces

    def _prepare(self) -> None:
        self._simulator_spec = ()
        self.reset = jax.jit(self._reset)

    def _start(self, key: Array) -> tuple[Any, Array, Any]:
        return (), jnp.zeros(self.frame_spec.shape, self.frame_spec.dtype), None
