"""Checking an environment before training on it."""

from collections.abc import Mapping
from typing import Any

from environments import EnvError
from environments.checker import CheckReport, check_behaviour
from worldmodel.config.loading.plan import make_plan
from worldmodel.errors import InputError
from worldmodel.loop.tasks import build_task
from worldmodel.runtime.devices import set_up_devices


def check_env(env: Any, options: Mapping[str, Any] | None = None) -> CheckReport:
    """Raise `InputError` if `env` (a name, a factory or an object) breaks the contract; else describe it."""
    section = {**(options or {}), "name": env}
    config = make_plan({"env": section, "agent": {"kind": "model_based"}}).points[0].config
    set_up_devices()
    checked: Any = config.env
    try:
        return check_behaviour(lambda: build_task(checked))
    except EnvError as error:
        raise InputError(*error.problems) from error
