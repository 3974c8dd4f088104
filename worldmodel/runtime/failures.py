"""Naming an environment that fails, whether it raises, hangs, or returns NaN."""

from collections.abc import Callable
from typing import TypeVar

import jax

from environments import EnvError
from environments.host.guard import Abandoned, watching
from environments.task import Task
from worldmodel.errors import InputError
from worldmodel.runtime.signals import stop_is_requested

T = TypeVar("T")


class EnvironmentFailure(InputError):
    """A Python environment raised, or returned what cannot be learned from."""


class EnvironmentAbandoned(EnvironmentFailure):
    """A Python environment was left in the middle of its work, to answer a request to stop."""


def guarded(program: Callable[[], T], *tasks: Task) -> T:
    """Run a program that may step Python environments. After a failure, whatever it computed is void."""
    on_host = {task.env.guard: task for task in tasks if task.on_host}
    if not on_host:
        return program()
    try:
        return watching(on_host, lambda: jax.block_until_ready(program()), stop_is_requested)
    except EnvError as error:
        name = next((task.name for guard, task in on_host.items() if guard.failure is error), tasks[0].name)
        if isinstance(error, Abandoned):
            raise EnvironmentAbandoned(f"the environment {name} was abandoned: {error}") from None
        raise EnvironmentFailure(f"the environment {name} failed: {error}") from error.__cause__
