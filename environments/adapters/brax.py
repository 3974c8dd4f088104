"""Brax's environments, without its training wrappers: those replay the first start at every reset."""

from collections.abc import Mapping
from typing import Any

from environments.adapters.physics import PhysicsEnvironment, quietly
from environments.contract import Box, EnvError, Environment
from environments.names import import_object, match_name, missing_extra, suggest
from environments.options import check_options, options_of
from environments.registry import BRAX_GOAL_TASKS, BRAX_NAMES, call_factory

TIME_LIMIT = 1000  # Brax's default


def make_registered(name: str, options: Mapping[str, Any], time_limit: int | None) -> Environment:
    """The options are the constructor's arguments."""
    known = match_name(name, (*BRAX_NAMES, *BRAX_GOAL_TASKS))
    if known is None:
        raise EnvError(f"env.name: Brax has no {name!r}; {suggest(name, (*BRAX_NAMES, *BRAX_GOAL_TASKS))}")
    if problem := missing_extra("brax", "brax", f"env.name: brax/{known}"):
        raise EnvError(problem)
    with quietly():
        from brax import envs

        factory = import_object(BRAX_GOAL_TASKS[known]) if known in BRAX_GOAL_TASKS else envs._envs[known]
        own = options_of(factory)[0]
        env = call_factory(factory, check_options(options, own))
    if known not in BRAX_GOAL_TASKS:
        env = PhysicsEnvironment(env, "env.sys", Box(-1.0, 1.0, (env.action_size,)), TIME_LIMIT)
    env.known_options = own
    return env
