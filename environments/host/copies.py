"""Copies of a Python environment, each checked at every step."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import psutil

from environments.contract import MASK_KEY, SUCCESS_FLAGS, EnvError
from environments.names import raised
from environments.spaces.actions import Actions
from environments.spaces.masks import Masks
from environments.spaces.nesting import Misfit
from environments.spaces.observations import Observations

NOISE_BYTES = 2_000_000  # a process grows by this much for no reason
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Recipe:
    """All that a copy is made from. A worker is sent one."""

    factory: Callable[..., Any]
    observations: Observations
    actions: Actions
    masks: Masks | None = None
    time_limit: int | None = None
    repeats: int = 1
    stickiness: float = 0.0
    delay: int = 0  # decisions


class Deferred:
    """An observation that is dear to make, and is made when it is read. Of a repeated action, only the last is."""

    def __init__(self, make: Callable[[], np.ndarray]) -> None:
        self.made = cache(make)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.made(), dtype, copy=copy)


class Seen(NamedTuple):
    obs: np.ndarray
    action_mask: np.ndarray | None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    success: bool | None = None  # None where the environment does not say


class Copy:
    """One environment, with what `Task` adds to a pure one: a time limit; repeated, sticky and late actions."""

    def __init__(self, recipe: Recipe, env: Any = None, **options: Any) -> None:
        self.recipe = recipe
        self.busy = False
        self.env = self._run("making it", recipe.factory, **options) if env is None else env

    def reset(self, seed: int) -> Seen:
        self._elapsed, self._has_ended = 0, False
        self._last_action = self.recipe.actions.resting
        self._pending = deque([self._last_action] * self.recipe.delay)
        self._random = np.random.default_rng([seed, 1])
        result = self._run("reset", self.env.reset, seed=seed)
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict | None)):
            raise EnvError("reset must return (obs, info); gym's old API, with the observation alone, is not read")
        self.given, self.info = result[0], result[1] or {}
        return Seen(self._observation("reset"), self.action_mask("reset"))

    def step(self, action: np.ndarray) -> Seen:
        recipe, total, success = self.recipe, 0.0, None
        # An evaluation plays on until its last episode ends, but Gymnasium forbids stepping one that has.
        # And a diverged agent's NaN must reach no environment, which may be a machine.
        if (diverged := not np.isfinite(action).all()) or self._has_ended:
            self._has_ended, mask = True, np.zeros(recipe.masks.width, bool) if recipe.masks else None
            obs = np.zeros(recipe.observations.shape, recipe.observations.dtype)
            return Seen(obs, mask, np.nan if diverged else 0.0, False, True)
        self._pending.append(action.copy())
        action = self._pending.popleft()
        for _ in range(recipe.repeats):
            taken = self._last_action if recipe.stickiness and self._random.random() < recipe.stickiness else action
            if recipe.masks:
                taken = recipe.masks.enforced(np.asarray(taken), self._mask)
            reward, terminated, truncated = self._step_once(recipe.actions.to_env(taken))
            total, self._elapsed, self._last_action = total + reward, self._elapsed + 1, taken
            truncated, mask = truncated or self._elapsed == recipe.time_limit, self.action_mask("step")
            if flags := [self.info[name] for name in SUCCESS_FLAGS if name in self.info]:
                success = success or bool(flags[0])
            if terminated or truncated:
                self._has_ended = True
                break
        if not abs(total) <= _LARGEST:
            raise EnvError(f"step returned the reward {total}")
        return Seen(self._observation("step"), mask, total, terminated, truncated, success)

    def offered_mask(self) -> Any:
        """The latest mask that is not in the observation, as the environment gives it; or None."""
        if self.info.get(MASK_KEY) is None and self.env.has_wrapper_attr("action_masks"):
            found = self.env.get_wrapper_attr("action_masks")
            return self._run("action_masks", found) if callable(found) else found
        return self.info.get(MASK_KEY)

    def action_mask(self, source: str) -> np.ndarray | None:
        """Read the latest, to which the next action is then held."""
        if (masks := self.recipe.masks) is None:
            return None
        try:
            if masks.place:
                self._mask = masks.in_observations(self._observation(source))
            else:
                self._mask = (
                    np.zeros(masks.width, bool) if (given := self.offered_mask()) is None else masks.read(given)
                )
        except Misfit as misfit:
            raise EnvError(f"{source} gave an action mask {misfit}") from None
        return self._mask

    def _step_once(self, action: Any) -> tuple[float, bool, bool]:
        result = self._run("step", self.env.step, action)
        if (count := len(result) if isinstance(result, tuple | list) else 1) != 5:
            gave = "4 values, as in gym's old API" if count == 4 else f"{count} values" if count != 1 else "no tuple"
            raise EnvError(f"step returned {gave}; it must return (obs, reward, terminated, truncated, info)")
        if not isinstance(result[4], dict | None):
            raise EnvError(f"step's fifth value must be a dict, not a {type(result[4]).__name__}")
        self.given, self.info = result[0], result[4] or {}
        reward, terminated, truncated = map(_one_number, ("reward", "terminated", "truncated"), result[1:4])
        return reward, bool(terminated), bool(truncated)

    def _run(self, name: str, method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        self.busy = True
        try:
            result = method(*arguments, **options)
        except (Exception, SystemExit) as error:
            self.busy = False
            raise EnvError(f"{name} raised {raised(error)}{_hint(name, error)}") from error
        self.busy = False  # one that was interrupted stays busy
        return result

    def _observation(self, source: str) -> np.ndarray:
        if isinstance(self.given, Deferred):
            self.given = self._run(source, self.given.made)
        try:
            given = self.recipe.observations.encode(self.given)
        except Misfit as misfit:
            raise EnvError(f"{source} returned an observation {misfit}") from None
        with np.errstate(over="ignore", invalid="ignore"):
            obs = given.astype(self.recipe.observations.dtype)  # a copy, as an environment may reuse its array
        if not np.isfinite(obs if obs.dtype.kind == "f" else given).all():
            raise EnvError(f"{source} returned an observation that is NaN or infinite")
        if obs.dtype.kind != "f" and obs.dtype != given.dtype and (obs != given).any():
            raise EnvError(
                f"{source} returned an observation with {given[obs != given][0]:g} in it, "
                f"which its space's dtype {obs.dtype} cannot hold; declare the space as float32"
            )
        return obs


class Request(NamedTuple):
    """To reset a copy with a `seed`, or to step it with an `action`; with neither, to give it back."""

    handle: int
    seed: int | None = None
    action: np.ndarray | None = None


class Shelf:
    """The copies in one process. Every episode is seeded, so one that was given back can serve anywhere."""

    def __init__(self, recipe: Recipe, spare: Iterable[Any] = ()) -> None:
        self.recipe = recipe
        self._in_use: dict[int, Copy] = {}
        self._idle = [Copy(recipe, env) for env in spare]

    def serve(self, requests: list[Request]) -> list[Any]:
        """What each request's copy then shows."""
        return [self._serve(*request) for request in requests]

    def copy_bytes(self) -> int:
        """The memory that one more copy takes, measured by making one."""
        process = psutil.Process()
        before, copy = process.memory_info().rss, Copy(self.recipe)
        self._idle.append(copy)
        copy.reset(0)
        grown = process.memory_info().rss - before
        return grown if grown > NOISE_BYTES else 0

    def close(self) -> None:
        for copy in (*self._idle, *self._in_use.values()):
            if not copy.busy:  # one that hangs in its step may hang in this too
                with contextlib.suppress(Exception):  # a failed one has been reported already
                    copy.env.close()

    def _serve(self, handle: int, seed: int | None, action: np.ndarray | None) -> Seen | None:
        if action is not None:
            return self._in_use[handle].step(action)
        if seed is None:
            self._idle.append(self._in_use.pop(handle))
            return None
        if handle not in self._in_use:
            self._in_use[handle] = self._idle.pop() if self._idle else Copy(self.recipe)
        return self._in_use[handle].reset(seed)


def _one_number(name: str, value: Any) -> float:
    """An array that holds just one does as well."""
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        what = f"an array of shape {value.shape}" if np.size(getattr(value, "shape", ())) else repr(value)[:60]
        raise EnvError(f"step's {name} must be one number, not {what}") from None


def _hint(name: str, error: BaseException) -> str:
    """Gymnasium's own wrappers stumble over the old API before we see it."""
    if name == "reset" and ("unexpected keyword argument" in str(error) or "to unpack" in str(error)):
        return "; reset must take seed= and options=, and return (obs, info)"
    if name == "step" and "expected 5, got 4" in str(error):
        return "; 4 values are gym's old API, and step must return (obs, reward, terminated, truncated, info)"
    return ""
