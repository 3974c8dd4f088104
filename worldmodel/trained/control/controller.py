"""`load_controller`: predictive control in a fitted model, for a cost and limits that are given at the call."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from worldmodel.config import trees
from worldmodel.config.loading.reading import plain
from worldmodel.config.options.replay import parse_dataset
from worldmodel.errors import InputError
from worldmodel.maths.pytrees import indexed
from worldmodel.models.recent_rows import scale_of
from worldmodel.models.state_space import StateSpace
from worldmodel.planners.closed_loop import planners_and_judges
from worldmodel.planners.predictive import PredictiveControl
from worldmodel.planners.problem import Problem
from worldmodel.results.fitted import levels_of, read_fitted, refuse_blurred
from worldmodel.runtime.cache import keep_compilations
from worldmodel.trained.control.assessing import Control
from worldmodel.trained.control.calls import PlantCalls
from worldmodel.trained.forecasting.forecaster import Forecaster
from worldmodel.trained.stored import PathLike, StoredRun

LONGEST_HORIZON, MOST_CHOICES = 500, 2000
TOLERANCE = 0.01  # deviations, by which an interval may pass a limit unremarked


class Controller(PlantCalls):
    """It plans anew at every call. Besides the actions that it returns, it leaves `plan` and `feasible`."""

    def __call__(self, reading: Any, ahead: Any = None, *, applied: Any = None) -> dict[str, float]:
        was_feasible, actions = self.feasible, super().__call__(reading, ahead, applied=applied)
        if was_feasible and not self.feasible:
            names = ", ".join(np.array(self.control.problem.observations)[self._are_passed])
            warnings.warn(f"no plan keeps {names} within limits; this one passes them least", stacklevel=2)
        return actions

    @property
    def feasible(self) -> bool:
        """Whether the last plan's intervals are within the limits."""
        return self._memory is None or not self._are_passed.any()

    @property
    def plan(self) -> pd.DataFrame:
        """Each row has a step's actions and inputs, and the observations that follow, with their 90% intervals."""
        if self._memory is None or self._inputs is None:
            raise InputError("there is no plan yet; call the controller with a reading first")
        problem, (actions, obs, half_widths, _) = self.control.problem, indexed(jax.device_get(self._memory.plan), 0)
        columns = pd.DataFrame(map(problem.exactly, actions), columns=problem.actions).to_dict("series")
        columns |= dict(zip(problem.inputs, self._inputs[:-1].T, strict=True))
        for name, mean, half in zip(problem.observations, obs.T, half_widths.T, strict=True):
            columns |= {name: mean, f"{name}_low": mean - half, f"{name}_high": mean + half}
        return pd.DataFrame(columns, dtype=float)

    @property
    def _are_passed(self) -> np.ndarray:
        return np.asarray(self._memory.plan.excess)[0] > TOLERANCE * scale_of(self.control.params, "obs").unit


def load_controller(
    path: PathLike,
    cost: Callable[..., Any],
    *,
    limits: Mapping[str, Any] | None = None,
    max_change: Mapping[str, float] | None = None,
    levels: Mapping[str, Any] | None = None,
    horizon: int = 32,
    plug_ins: Iterable[Any] = (),
    trust_code: bool = False,
) -> Controller:
    """A controller for the plant whose log was fitted. Nothing is trained, so another cost needs only another call.

    Args:
        path: A run folder that `fit` made from a table.
        cost: `cost(now, after)` of one step, best written with `jax.numpy`. `now` has the observations, inputs and
            actions by name, and `after` the next observations and inputs.
        limits: `(low, high)` of observations and actions by name, with None for no limit. An action that has none
            stays within the log's range.
        max_change: The largest step of an action, by name.
        levels: The only values that an action may take, or None for any. By default, the log's if it has few.
        horizon: The steps in each plan.
        plug_ins: The classes of yours that the fit was given.
        trust_code: Import any `module:name` that the stored run names.

    Example:
        def cost(now, after):
            return (after["level"] - 5) ** 2 + 0.1 * now["pump"]

        controller = worldmodel.load_controller("runs/tank", cost, limits={"level": (None, 8)})
        controller({"level": 3.2})["pump"]
    """
    keep_compilations()
    stored = StoredRun(path, trust_code=trust_code, plug_ins=plug_ins)
    if (fitted := read_fitted(stored.folder)) is None:
        raise InputError(f"{path} was not made by `worldmodel fit`, or that did not finish")
    forecaster = Forecaster(stored.policy(0), fitted)
    config, model = forecaster.setup.config, forecaster.model
    if not (isinstance(model, StateSpace) and config.dataset and config.dataset.observations and forecaster.intervals):
        raise InputError(f"{path} holds no state-space model of a table; fit the table again, with no model named")
    refuse_blurred(fitted_config=stored.results["config"], use="a controller")
    if not callable(cost):
        raise InputError("cost: must be a function cost(now, after)")
    known = config.dataset.as_dict() | {"levels": levels_of(fitted, config.dataset.actions), "reward": None}
    options = parse_dataset(
        trees.merge(known, plain({"limits": limits, "max_change": max_change, "levels": levels or {}}))
    )
    problem = Problem(options, forecaster.task.actions)
    longest = min(LONGEST_HORIZON, MOST_CHOICES // len(problem.actions))
    if isinstance(horizon, bool) or not isinstance(horizon, int | np.integer) or not 1 <= horizon <= longest:
        raise InputError(f"horizon: must be a whole number from 1 to {longest}, not {horizon!r}")

    widths = forecaster.intervals.half_widths(np.arange(horizon) + 1, np.zeros(1), 0)
    planners, _ = planners_and_judges(model, forecaster.params)
    planner = PredictiveControl(model, planners, problem, problem.by_name(cost), widths)
    control = Control(
        model,
        forecaster.params,
        problem,
        horizon,
        horizon,
        lambda: planner.cost,
        jax.vmap(planner.decide),
        jax.vmap(planner.initial_memory),
    )
    return Controller(control, fitted["step"])
