"""Domain randomisation: every episode of every environment has physics of its own."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array

from environments.contract import EnvError, Step, as_step
from environments.names import import_object
from environments.pixels import Pixels


class Randomised:
    """`draw(physics, key)` returns a changed copy of the value at `env.physics_path`, a dotted attribute.

    The state holds only that key: drawing again at each step is cheap, and keeps the physics out of replay.
    """

    def __init__(self, env: Any, draw: Callable[[Any, Array], Any] | str) -> None:
        self._env = env
        self._draw = import_object(draw) if isinstance(draw, str) and ":" in draw else draw
        if not callable(self._draw):
            raise EnvError(f"env.randomize: must name a function (physics, key) as module:name, not {draw!r}")

    def __getattr__(self, name: str) -> Any:
        if name == "as_pixels":
            return self._as_pixels if hasattr(self._env, name) else partial(Pixels, self)
        found = getattr(self.__dict__["_env"], name)
        return partial(self._of_the_episode, found) if found and name in ("draw", "render") else found

    def reset(self, key: Array) -> tuple[Any, ...]:
        physics_key, key = jax.random.split(key)
        state, *seen = self._drawn(physics_key).reset(key)
        return (physics_key, state), *seen

    def step(self, key: Array, state: Any, action: Array) -> Step:
        step = as_step(self._drawn(state[0]).step(key, state[1], action))
        return step._replace(state=(state[0], step.state))

    def _as_pixels(self, size: int) -> Pixels:
        self._env.as_pixels(size)  # which lets it draw
        return Pixels(self, size)

    def _of_the_episode(self, method: Callable[..., Any], state: Any, *arguments: Any) -> Any:
        return method(state[1], *arguments)

    def _drawn(self, key: Array) -> Any:
        def replaced(owner: Any, path: list[str]) -> Any:
            if not path:
                return self._checked(owner, self._draw(owner, key))  # type: ignore[operator]
            owner = copy.copy(owner)
            setattr(owner, path[0], replaced(getattr(owner, path[0]), path[1:]))
            return owner

        return replaced(self._env, self._env.physics_path.split("."))

    @staticmethod
    def _checked(given: Any, drawn: Any) -> Any:
        if type(drawn) is not type(given):
            raise TypeError(
                f"env.randomize must return the {type(given).__name__} it is given, not a {type(drawn).__name__}"
            )
        return drawn
