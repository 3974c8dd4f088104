"""What a plant's controller and its policy share: being called with named readings, and being assessed."""

from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from worldmodel.config.data_frames import as_path
from worldmodel.config.options.replay import parse_dataset
from worldmodel.datasets.source import Step
from worldmodel.errors import InputError
from worldmodel.loop.data import LAYOUT
from worldmodel.maths.pytrees import PyTree
from worldmodel.planners.closed_loop import Past, Remembered
from worldmodel.results.outputs import check_output, files_read
from worldmodel.runtime.files import replacing
from worldmodel.trained.control.assessing import Control, assessed
from worldmodel.trained.control.readings import named_numbers, rows_of_inputs
from worldmodel.trained.control.report import assessment_page
from worldmodel.trained.forecasting.held_out import rows_of_file
from worldmodel.trained.stored import PathLike


class PlantCalls:
    """Call it once in every step, with the present reading, to get the actions by name."""

    def __init__(self, control: Control, step: Step | None) -> None:
        self.control, self._problem, self._step = control, control.problem, step
        self.reset()

    def reset(self) -> None:
        """Forget the past. Do this after a pause, since every call is taken to follow the last by one step."""
        self._remembered = Remembered.blank(self.control.model, 1)
        self._memory: Any = None
        self._inputs: np.ndarray | None = None  # [1 + N, G], of the last call

    def __call__(self, reading: Any, ahead: Any = None, *, applied: Any = None) -> dict[str, float]:
        """The actions for the coming step. A call that raises changes nothing.

        Args:
            reading: A mapping or a Series of the present observations and inputs. One that is NaN or None is missing,
                and the forecast of it takes its place.
            ahead: A DataFrame or a mapping of the inputs' coming rows, from the next on. Its last row is held if it is
                short, and the present inputs if it is left out.
            applied: The actions that were really taken in the last step, by name, if they were not those returned.
        """
        problem, remembered = self._problem, self._remembered
        obs, present = np.split(
            named_numbers(reading, [*problem.observations, *problem.inputs], "reading"), [len(problem.observations)]
        )
        names = np.array([*problem.observations, *problem.inputs])
        if self._inputs is None and (missing := names[np.isnan(np.append(obs, present))]).size:
            raise InputError(f"reading: the first must be whole, and this has no number for {missing[0]}")
        inputs = self._inputs_from(present, ahead)
        if applied is not None:
            remembered = self._having_applied(
                named_numbers(applied, problem.actions, "applied", partly=True), obs, inputs[0]
            )

        past = self._past(remembered, obs[None], inputs[None, 0])
        memory = self._initial_memory(past) if self._inputs is None else self._memory
        remembered, memory, actions = self._decide(memory, past, inputs[None])
        if not np.isfinite(actions := np.asarray(actions[0])).all():
            raise InputError("there is no finite action: the readings lie far from the log's, or the run diverged")
        self._remembered, self._memory, self._inputs = remembered, memory, inputs
        return dict(zip(problem.actions, problem.exactly(actions), strict=True))

    def assess(
        self, log: Any, output: PathLike | None = None, *, preview: int | None = None, overwrite: bool = False
    ) -> dict[str, float]:
        """Estimate what it will cost, by playing it in the model against a log's own inputs and disturbances.

        Args:
            log: A DataFrame or a file, or a list of them, laid out as the fitted one was.
            output: An .html page to write, with both controllers' trajectories.
            preview: How many coming rows of the inputs you will really know. By default, all that it reads.
            overwrite: Replace even a file that `assess` did not write.

        Returns:
            Per step, its `cost`, with a 90% interval from `cost_low` to `cost_high`, and the log's own `logged_cost`;
            and `over_limits`, the share of steps in which a reading is beyond a limit.
        """
        if not (preview is None or (isinstance(preview, int | np.integer) and preview >= 0)):
            raise InputError(f"preview: must be a whole number of rows, not {preview!r}")
        fitted, path = self._problem.options, as_path(log)
        kept = {name: getattr(fitted, name) for name in LAYOUT if name not in ("reward", "step")}
        options = parse_dataset(
            kept | {"path": path if isinstance(path, list) else str(path), "time": fitted.time and "auto"}
        )
        if output is not None:
            check_output(Path(output).expanduser(), (".html",), "assess", overwrite, files_read(options.paths))

        found = assessed(self.control, rows_of_file(options, self.control.model.task.spaces, self._step), preview)
        if output is not None:
            with replacing(Path(output).expanduser(), "assess") as file:
                file.write(assessment_page(self._problem, found).html().encode())
        return found.summary

    def _inputs_from(self, present: np.ndarray, ahead: Any) -> np.ndarray:
        """[1 + N, G], where a missing value is the one before it; and a present one, what was expected."""
        count = self.control.preview
        expected = present if self._inputs is None else self._inputs[min(1, count)]
        return rows_of_inputs(self._problem.inputs, np.where(np.isnan(present), expected, present), ahead, count)

    def _having_applied(self, actions: np.ndarray, obs: np.ndarray, inputs: np.ndarray) -> Remembered:
        """At the first call, the plant is taken to have rested under them."""
        if self._inputs is not None:
            drives: Any = np.array(self._remembered.drives)
            np.copyto(drives[0, : len(actions)], actions, where=~np.isnan(actions))
            return self._remembered._replace(drives=drives)
        if np.isnan(actions).any():
            raise InputError(f"applied: at the first call it needs every action: {', '.join(self._problem.actions)}")
        drives = jnp.append(actions, inputs)[None]
        past = Past.resting(jnp.asarray(obs[None]), drives, self.control.model.context_rows)
        return Remembered(past, drives, jnp.ones(1, bool))

    @cached_property
    def _past(self) -> Any:
        model, params, problem = self.control.model, self.control.params, self._problem

        def past(remembered: Remembered, obs: Array, inputs: Array) -> Past:
            start = model.begun(params, remembered.past.obs, remembered.past.drives)
            _, expected = model.continued(params, start, remembered.drives_at(problem, inputs)[:, None])
            return remembered.past_at(
                params, problem, jnp.where(jnp.isnan(obs), expected[:, :, 0].mean(axis=0), obs), inputs
            )

        return jax.jit(past)

    @cached_property
    def _initial_memory(self) -> Any:
        return jax.jit(self.control.initial_memory)

    @cached_property
    def _decide(self) -> Any:
        def decide(memory: PyTree, past: Past, inputs: Array) -> tuple[Remembered, PyTree, Array]:
            memory, actions = self.control.decide(memory, past, inputs)
            return Remembered.after(self._problem, past, actions, inputs), memory, actions

        return jax.jit(decide)
