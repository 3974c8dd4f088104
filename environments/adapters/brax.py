"""Brax's environments, without its training wrappers: those replay the first start at every reset."""

from collections.abc import Mapping
from typing import Any

from environments.adapters.physics import PhysicsEnvironment, quietly
from environments.contract import Box, EnvError, Environment
from environments.names import import_object, known_environment, require_extra
from environments.options import check_options, options_of
from environments.registry import BRAX_GOAL_TASKS, BRAX_NAMES, call_factory

TIME_LIMIT = 1000  # Brax's default


def adapt(env: Any, params: Any, options: Mapping[str, Any], time_limit: int | None) -> Environment:
    """One of the user's own, or what `brax.envs.create` returns. Wrappers other than those for training stay."""
    check_options(options, {})
    limit = TIME_LIMIT
    while type(env).__module__ == "brax.envs.wrappers.training":
        if type(env).__name__ == "EpisodeWrapper" and env.action_repeat != 1:
            raise EnvError(
                f"env: Brax's action_repeat is not read; set env.action_repeat to {env.action_repeat} instead"
            )
        if type(env).__name__ == "DomainRandomizationVmapWrapper":
            raise EnvError("env: Brax's DomainRandomizationVmapWrapper fixes a batch; use env.randomize instead")
        env, limit = env.env, vars(env).get("episode_length", limit)
    inner = env
    while inner := vars(inner).get("env"):
        if type(inner).__module__ == "brax.envs.wrappers.training":
            raise EnvError(
                f"env: {type(env).__name__} has Brax's {type(inner).__name__} inside it, which is for Brax's own "
                "training; wrap what brax.envs.get_environment returns instead"
            )
    return call_factory(lambda: PhysicsEnvironment(env, "env.sys", Box(-1.0, 1.0, (env.action_size,)), limit), {})


def make_registered(name: str, options: Mapping[str, Any], time_limit: int | None) -> Environment:
    """The options are the constructor's arguments."""
    known = known_environment(name, (*BRAX_NAMES, *BRAX_GOAL_TASKS), "Brax")
    require_extra("brax", "brax", f"env.name: brax/{known}")
    with quietly():
        from brax import envs

        factory = import_object(BRAX_GOAL_TASKS[known]) if known in BRAX_GOAL_TASKS else envs._envs[known]
        own = options_of(factory)[0]
        env = call_factory(factory, check_options(options, own))
    if known not in BRAX_GOAL_TASKS:
        env = adapt(env, None, {}, time_limit)
    env.known_options = own
    return env
