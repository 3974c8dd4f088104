"""Checking an environment against the contract: by tracing it, and by playing it."""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.batch import random_actions, zero_action
from environments.contract import Box, Discrete, EnvError, Step, as_space, as_step
from environments.goal import Goal
from environments.names import raised, where
from environments.spaces.actions import Actions
from environments.spaces.masks import or_all
from environments.spaces.nesting import Misfit, name_of
from environments.spaces.observations import Observations, labels_of
from environments.task import Task

PLAYED_COPIES = 8
PLAYED_STEPS = 300
LISTED_NUMBERS = 32


@dataclass
class CheckReport:
    """What was seen of an environment that keeps the contract."""

    facts: dict[str, str]
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"{name:<13} {value}" for name, value in self.facts.items()]
        return "\n".join(lines + [f"warning: {warning}" for warning in self.warnings])


def check_structure(env: Any) -> None:
    """Refuse wrong attributes, shapes and dtypes, and code that JAX cannot trace. Compiles nothing."""
    needed = ("reset", "step", "observation_space", "action_space")
    if missing := [name for name in needed if not hasattr(env, name)]:
        raise EnvError(f"env: {type(env).__name__} has no {', '.join(missing)}; see docs/environments.md")
    if problem := _other_interface(env):
        raise EnvError(problem)
    observations, action = Observations(as_space(env.observation_space)), _some_action(env)
    limit = getattr(env, "time_limit", None)
    if limit is not None and not (isinstance(limit, int | np.integer) and limit > 0):
        raise EnvError(f"env: time_limit must be None or a positive integer, not {limit!r}")

    grid = getattr(env, "grid_shape", None)
    entries = observations.size
    if grid is not None and not _is_grid_of(grid, entries):
        raise EnvError(f"env: grid_shape must be (rows, columns, channels) with {entries} entries, not {grid!r}")

    if isinstance(goal := getattr(env, "goal", None), Goal):
        _refuse(goal.problems(observations.shape))

    start = _trace("reset(key)", lambda: env.reset(jax.random.key(0)))
    if not isinstance(start, tuple) or len(start) not in (2, 3):
        raise EnvError("env: reset(key) must return (state, obs)")
    _refuse(_observation_problems("reset, which returns (state, obs),", start[1], observations))
    step = _trace("step(key, state, action)", partial(env.step, jax.random.key(0)), start[0], action)
    if not isinstance(step, Step) and not (isinstance(step, tuple) and len(step) in (4, 5)):
        raise EnvError("env: step must return Step(state, obs, reward, terminated, metrics)")
    _refuse(_step_problems(start[:2], as_step(step), observations))


def _other_interface(env: Any) -> str | None:
    """What to tell the user if the object is meant to be stepped as Gymnasium's are, but is none of those."""
    if any(base.__name__ == "VectorEnv" or base.__name__ == "VecEnv" for base in type(env).__mro__):
        return "env: this is a vector of environments; give what makes one, and set loop.num_envs and env.workers"
    try:
        inspect.signature(env.step).bind(None, None, None)
    except TypeError:
        return (
            "env: step must take (key, state, action); one that takes only an action belongs to a subclass of "
            "gymnasium.Env, whose step returns (obs, reward, terminated, truncated, info)"
        )
    except ValueError:  # it has no signature
        pass
    return None


def _some_action(env: Any) -> Any:
    actions = Actions(as_space(env.action_space))
    return actions.to_env(zero_action(actions.space))


def _is_grid_of(grid: Any, entries: int) -> bool:
    sides = (
        isinstance(grid, tuple | list) and len(grid) in (2, 3) and all(isinstance(x, int | np.integer) for x in grid)
    )
    return sides and min(grid) > 0 and math.prod(grid) == entries


def impurity(env: Any) -> str | None:
    """What to tell the user if `step` counts on `self`. It runs in Python only to be compiled, so the count stalls."""
    if type(env).__module__.startswith("environments."):  # ours and the adapted ones, which are slow to trace
        return None

    def numbers_after_a_step() -> dict[str, Any]:
        key, action = jax.random.key(0), _some_action(env)
        jax.eval_shape(lambda state: env.step(key, state, action), state)
        attributes = getattr(env, "__dict__", {}).items()
        return {name: np.array(x).tobytes() for name, x in attributes if isinstance(x, int | float | np.ndarray)}

    state = jax.eval_shape(lambda: env.reset(jax.random.key(0))[0])
    first, second = numbers_after_a_step(), numbers_after_a_step()
    if changed := [f"self.{name}" for name in first if first[name] != second.get(name)]:
        return f"env: step changes {', '.join(changed)}, which a compiled step cannot; keep that in the state"
    return None


def check_behaviour(make_task: Callable[[], Task]) -> CheckReport:
    """Play random actions, compiled and batched as in training, on two tasks that must agree."""
    task = make_task()
    if problem := impurity(task.env):
        raise EnvError(problem)
    played = _play(task)
    obs, action, next_obs, reward, terminated, truncated, *masks = played
    if not (np.isfinite(obs).all() and np.isfinite(next_obs).all()):
        raise EnvError("env: an observation is NaN or infinite under random actions")
    if not np.isfinite(reward).all():
        raise EnvError("env: a reward is NaN or infinite under random actions")
    if not all(map(np.array_equal, played, _play(make_task()))):
        raise EnvError("env: the same keys gave different results; draw every random number from `key`")
    if getattr(task.env, "continuing", False) and terminated.any():
        raise EnvError("env: it is marked `continuing`, yet it terminated")

    report = CheckReport(
        {
            "observations": f"{obs.dtype} {list(obs.shape[2:])}",
            **_ranges(task, np.concatenate([obs, next_obs])),
            "actions": task.actions.in_words(),
            "kind": "episodic" if task.episodic else "continuing",
            "time limit": str(task.time_limit or "none"),
            "random play": f"{reward.size} steps, {terminated.sum()} terminations, "
            f"{(truncated & ~terminated).sum()} truncations, rewards {reward.min():g} to {reward.max():g}",
        },
        [*getattr(task.env, "notes", ()), *task.notes],
    )
    if masks:
        report.facts["action mask"] = f"{or_all(masks[0]).mean():.0%} of its flags were set"
        if not masks[0][0].any(axis=-1).all():
            report.warnings.append("no mask allows anything at an episode's start, so any action may be taken there")
    if getattr(task.env, "reports_success", False):
        report.facts["success"] = "flagged in a step's info"
    if task.goal:
        report.facts["goal"] = f"the last {len(task.goal.indices)} entries, for the state's {list(task.goal.indices)}"
        rows = (jnp.asarray(x).reshape(-1, *x.shape[2:]) for x in (obs, action, next_obs))
        if task.action_repeat == 1 and not np.allclose(task.goal.rewards(*rows), reward.ravel(), atol=1e-4):
            report.warnings.append("step's rewards are not those of `goal`, which hindsight replay would mix with them")
    frames = task.spaces.newest_frame(next_obs).reshape(reward.size, -1)
    low, high = (bound.astype(np.float32) for bound in task.observations.bounds)
    if (outside := (frames.min(axis=0) < low) | (frames.max(axis=0) > high)).any():
        labels = labels_of(task.observations, task.obs_entries, next_obs[0, 0].size)[-len(low) :]
        where = f", first at {labels[outside.argmax()]}" if task.obs_entries else ""
        report.warnings.append(f"observations leave the bounds of observation_space{where}")
    lengths = np.diff(np.flatnonzero(np.append(True, terminated[:, 0])))
    if task.time_limit is None and len(lengths) > 2 and not np.ptp(lengths) and (terminated == terminated[:, :1]).all():
        report.facts["episodes"] = f"all end after {lengths[0]} steps; if that is a time limit, it should truncate"
    if task.episodic and task.time_limit is None and not (terminated | truncated).any():
        remedy = "env.max_episode_steps" if task.on_host else "`time_limit`, or `continuing = True`,"
        report.warnings.append(f"no episode ended in {PLAYED_STEPS} steps: set {remedy} if none ever does")
    if reward.min() == reward.max() <= 0 and not terminated.any() and not task.goal:
        report.warnings.append(f"random play met no ending and no reward but {reward.max():g}: can either be reached?")
    if truncated.any() and terminated[truncated].all():
        report.warnings.append("every time-out is also a termination, so no value bootstraps past the limit")
    return report


def _trace(call: str, function: Callable[..., Any], *args: Any) -> Any:
    try:
        return jax.eval_shape(function, *args)
    except jax.errors.JAXTypeError as error:
        raise EnvError(
            f"env: {call} cannot be compiled: it uses an array as a Python or NumPy value{where(error)}; "
            "use jnp.where for `if`, and jax.numpy for numpy"
        ) from error
    except Exception as error:
        raise EnvError(f"env: {call} raised {raised(error)}") from error


def _refuse(problems: Iterator[str]) -> None:
    if found := [f"env: {problem}" for problem in problems]:
        raise EnvError(*found)


def _observation_problems(source: str, obs: Any, observations: Observations) -> Iterator[str]:
    if not isinstance(observations.space, Box):
        try:
            jax.eval_shape(partial(observations.encode, xp=jnp), obs)
        except Misfit as misfit:
            yield f"{source} gives an observation {misfit}"
    elif not isinstance(obs, jax.ShapeDtypeStruct):
        yield f"{source} must give the observation as one array, as observation_space says, not a {type(obs).__name__}"
    elif obs.shape != observations.shape:
        yield f"{source} gives an observation of shape {obs.shape}, but observation_space says {observations.shape}"


def _step_problems(start: tuple[Any, Any], step: Step, space: Observations) -> Iterator[str]:
    state, obs = start
    yield from _observation_problems("step", step.obs, space)
    if isinstance(space.space, Box) and getattr(step.obs, "dtype", obs.dtype) != obs.dtype:
        yield f"observations are {obs.dtype} from reset, but {step.obs.dtype} from step"
    if not isinstance(step.metrics, dict | None):
        yield "step's fifth value must be a dict of metrics; time limits are `time_limit`, not a flag"
        return
    for name, value in {"reward": step.reward, "terminated": step.terminated, **(step.metrics or {})}.items():
        if getattr(value, "shape", None) != ():
            yield f"step's {name} must be a scalar, not of shape {getattr(value, 'shape', type(value))}"
    if len({jax.tree.structure(state), jax.tree.structure(step.state)}) > 1:
        first, second = (set(_leaf_names(each)) for each in (state, step.state))
        odd = [f"only {'reset' if name in first else 'step'} gives {name}" for name in sorted(first ^ second)[:3]]
        kinds = f"a {type(state).__name__} and a {type(step.state).__name__}"
        yield f"reset and step return states of different structure: {'; '.join(odd) or kinds}"
        return
    for name, old, new in zip(_leaf_names(state), *map(jax.tree.leaves, (state, step.state)), strict=True):
        # A state keeps the dtypes of its reset, which must not round what step returns.
        if old.shape != new.shape or not np.can_cast(_kind(new), _kind(old), "safe"):
            yield f"{name} is {old.dtype}{list(old.shape)} from reset, but {new.dtype}{list(new.shape)} from step"


def _leaf_names(state: Any) -> list[str]:
    return [f"state{jax.tree_util.keystr(path)}" for path, _ in jax.tree.leaves_with_path(state)]


def _kind(array: Any) -> type:
    if jnp.issubdtype(array.dtype, jnp.floating):
        return float
    return bool if array.dtype == bool else int


def _play(task: Task) -> list[np.ndarray]:
    """obs, action, next_obs, reward, terminated, truncated and any masks, each [T, E, ...]."""
    batch = task.batch(PLAYED_COPIES)

    def advance(current: Any, key: Array) -> tuple[Any, Any]:
        (state, obs), (action_key, step_key) = current, jax.random.split(key)
        action = batch.fetched(random_actions(action_key, task.action_space, batch.size, task.action_mask(state)))
        result, *following = batch.advance(batch.draw(step_key), state, action, restart=True)
        row = [obs, action, result.obs, result.reward, result.terminated, result.truncated]
        return tuple(following), row + [state.action_mask] * bool(task.masks)

    def play() -> Any:
        keys = jax.random.split(jax.random.key(0), PLAYED_STEPS + 1)
        return batch.scan(advance, batch.reset(keys[0]), keys[1:])[1]

    try:
        return jax.device_get(batch.whole(play)())
    except EnvError as error:
        raise EnvError(f"env: under random actions, {error}") from error


def _ranges(task: Task, obs: np.ndarray) -> dict[str, str]:
    """Of each named entry of observations [T, E, ...]; without names, of each number of a short vector."""
    flat, entries = obs.reshape(math.prod(obs.shape[:2]), -1), task.obs_entries
    low, high = flat.min(axis=0).astype(float), flat.max(axis=0).astype(float)
    places = {name: x.place for name, x in entries.items() if not any(y.startswith(f"{name}.") for y in entries)}
    shapes = {name: f"{list(entries[name].shape)}, " for name in places}
    if not places and obs.ndim == 3 and len(low) <= LISTED_NUMBERS and obs.dtype != bool:
        places = {f"[{index}]": slice(index, index + 1) for index in range(len(low))}
    ranges = {
        name: f"{shapes.get(name, '')}from {low[place].min():.4g} to {high[place].max():.4g}"
        for name, place in (places or {"all": slice(None)}).items()
    }
    for part in task.observations.parts:
        if isinstance(part.space, Discrete) and (name := name_of(part.path) if part.path else "all") in ranges:
            seen = part.space.start + np.flatnonzero(high[-task.observations.size :][part.place])
            ranges[name] = f"[{part.size}], one-hot, from {seen.min()} to {seen.max()}" if len(seen) else "never set"
    return {f"  {name}": words for name, words in ranges.items()}
