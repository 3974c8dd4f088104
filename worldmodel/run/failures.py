"""Naming an environment that fails, whether it raises, hangs, or returns NaN."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from environments import EnvError
from environments.guard import Abandoned, watching
from environments.task import Task
from worldmodel.errors import InputError
from worldmodel.replay.ring import Transition
from worldmodel.run.signals import stop_is_requested

T = TypeVar("T")

FAULTS = ("an observation", "a reward")  # numbered from 1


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


def fault_in(row: Transition, first: Array) -> Array:
    """Which of `FAULTS` is not finite in rows [E, ...] through no fault of the agent, or 0.

    `first` [E] marks the rows that begin an episode.
    """

    def finite(values: Any) -> Array:
        return jnp.isfinite(values).reshape(len(values), -1).all(axis=1)

    given = finite(row.action) & finite(row.obs)
    bad_obs = (first & ~finite(row.obs)) | (given & ~finite(row.next_obs))
    return jnp.where(bad_obs, 1, jnp.where(given & ~finite(row.reward), 2, 0)).max()
