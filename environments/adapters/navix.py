"""Navix (Pignatelli et al., 2024), which is MiniGrid in JAX."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from environments.adapters.physics import quietly
from environments.contract import Box, Discrete, EnvError, Step
from environments.names import known_environment, require_extra, suggest
from environments.options import Option, check_options
from environments.registry import call_factory

_OPTIONS = {"observation": Option(str, None), "penality_coeff": Option(float, None)}  # as Navix spells it
_OBSERVATIONS = tuple(kind + view for kind in ("symbolic", "categorical", "rgb") for view in ("", "_first_person"))


class NavixEnvironment:
    def __init__(self, env: Any) -> None:
        self.env = env
        self.known_options = _OPTIONS
        self.time_limit = int(env.max_steps)
        self.action_space = Discrete(len(env.action_set))
        self.observation_space = Box(-np.inf, np.inf, tuple(env.observation_space.shape), env.observation_space.dtype)

    def reset(self, key: Array) -> tuple[Any, Array]:
        with quietly():
            timestep = self.env.reset(key)
        return timestep, timestep.observation

    def step(self, key: Array, state: Any, action: Array) -> Step:
        """Its public `step` only adds a reset, which a batch would compute at every step."""
        with quietly():
            after = self.env._step(state, action)
            # Its own flag hides a termination at the limit.
            terminated = self.env.termination_fn(state.state, action, after.state)
        return Step(after, after.observation, after.reward, terminated)


def adapt(env: Any, params: Any, options: Mapping[str, Any], time_limit: int | None) -> NavixEnvironment:
    """Navix's own adapter to gymnax is taken off."""
    check_options(options, {})
    env = env if hasattr(env, "max_steps") else env.env
    return NavixEnvironment(env.replace(max_steps=time_limit) if time_limit else env)


def make_registered(name: str, options: Mapping[str, Any], time_limit: int | None) -> NavixEnvironment:
    """A name may leave out `Navix-` and `-v0`."""
    require_extra("navix", "navix", f"env.name: navix/{name}")
    with quietly():
        import navix

    known = known_environment(name, navix.registry(), "Navix", "Navix-", "-v0")
    chosen = check_options(options, _OPTIONS)
    if (observation := chosen.pop("observation", None)) is not None:
        if observation not in _OBSERVATIONS:
            raise EnvError(f"env.observation: Navix has no {observation!r}; {suggest(observation, _OBSERVATIONS)}")
        chosen["observation_fn"] = getattr(navix.observations, observation)
    return adapt(call_factory(navix.make, {"name": known, **chosen}), None, {}, time_limit)
