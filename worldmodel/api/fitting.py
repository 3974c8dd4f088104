"""`fit`: a model of a log, with nothing to tune."""

import contextlib
import math
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import jax
import numpy as np

from worldmodel.api.training import train_side_by_side
from worldmodel.config import trees
from worldmodel.config.data_frames import as_path
from worldmodel.config.loading.plan import make_plan
from worldmodel.config.loading.presets import presets_folder
from worldmodel.config.loading.reading import plain, read_config_file
from worldmodel.config.options.plug_ins import is_users
from worldmodel.config.options.schema import Config
from worldmodel.config.trees import Tree
from worldmodel.datasets.recording import Recording
from worldmodel.datasets.source import Step
from worldmodel.errors import InputError
from worldmodel.loop.data import Dataset, dataset_of, recording_of
from worldmodel.models.state_space import StateSpace
from worldmodel.replay.ring import Transition
from worldmodel.results.fitted import FORMAT
from worldmodel.results.folder import RunFolder
from worldmodel.results.loading import stored_params
from worldmodel.results.outputs import replacing_run
from worldmodel.results.record import Results
from worldmodel.runtime.devices import set_up_devices
from worldmodel.runtime.files import with_nulls, write_json, write_pickle, write_text, writing
from worldmodel.trained.forecasting.blending import blended
from worldmodel.trained.forecasting.causes import causes_of
from worldmodel.trained.forecasting.excitation import POOR_SHARE, Habit, idle_inputs, unexplained_shares
from worldmodel.trained.forecasting.forecaster import Forecaster
from worldmodel.trained.forecasting.held_out import as_rows, fingerprints, held_out_rows, new_rows, rows_of_file
from worldmodel.trained.forecasting.linear import LAGS, Lagged, fit_linear, in_numbers
from worldmodel.trained.forecasting.report import fit_report
from worldmodel.trained.forecasting.scores import HORIZON, test_forecasts
from worldmodel.trained.stored import PathLike, StoredRun

HOLDOUT, FEWEST_STEPS, LONGEST_HORIZON = 0.25, 60, 100_000
ROWS_PER_INPUT, ROWS_FOR_THE_PRIOR = 5, 3000
READ_AND_FORECAST = {"state_space": (20, 64), "ensemble": (10, 32)}  # rows of a window
FEWEST_UPDATES, USUAL_UPDATES, MOST_UPDATES = 400, 2000, 4000
WIDE = 32  # observations


def fit(
    data: PathLike | Any,
    output: PathLike | None = None,
    *,
    observations: Any = None,
    actions: Any = None,
    inputs: Any = None,
    immediate: Any = None,
    episode: str | int | None = None,
    reward: Any = None,
    test: PathLike | Any = None,
    horizon: int = HORIZON,
    seed: int = 0,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """Learn a model of a log, and return the errors of its forecasts by column.

    Args:
        data: A DataFrame, the path of any dataset, or a list of tables.
        output: The run folder, which holds the report, and which `forecast` and `export` need.
        observations: A table's columns of what was measured, by name or by number from 0.
        actions: Its columns of what was set. An action acts between its row and the next.
        inputs: Its columns that act in the same way but are not chosen, such as the weather or a price.
        immediate: Those of the actions and inputs that already show in their own row's observations.
        episode: Its column that names each row's episode. By default all is one.
        reward: A column, or a function of (observations, actions, next_observations).
        test: Data to test on, which is never learned from. By default the test is on the last quarter of `data`,
            and the model for use is then fitted again on all of it.
        horizon: The steps in each tested forecast.
        seed: Fits of different seeds share no random numbers.
        overrides: Options to change, such as {"agent.model.lr": 0.001}.
        overwrite: Replace the run in `output`. It stays until the new one is whole.
        progress: Show progress and the report's text, on stderr.
        **options: Further options of a config's `dataset`, such as `time` and `step`.

    Example:
        worldmodel.fit("tank.csv", "runs/tank", observations=["level"], actions=["pump"])["rmse"]
    """
    if not 1 <= horizon <= LONGEST_HORIZON:
        raise InputError(f"--horizon must be between 1 and {LONGEST_HORIZON:,}, not {horizon}")
    columns = {"observations": observations, "actions": actions, "episode": episode, "reward": reward}
    columns |= {"inputs": inputs, "immediate": immediate}
    dataset = {"path": _name(data), "holdout": HOLDOUT if test is None else 0.0, **columns, **options}
    given: Tree = reduce(trees.merge, (trees.nest(*item) for item in plain(overrides or {}).items()), {})
    defaults, test_path = _defaults(dataset, seed, given), None if test is None else _name(test)
    config = _only_config(trees.merge(defaults, given))
    if config.dataset is None or not (test_path or config.dataset.holdout):
        raise InputError("there is nothing to test on; give --test, or a dataset.holdout above 0")
    chosen, home = config.dataset, None if output is None else RunFolder(output)
    if home:
        _check_folder(home, overwrite)

    with warnings.catch_warnings(record=True, action="always") as noted:
        recording = recording_of(chosen, chosen.max_episode_steps)  # held, so that it is read only once
        step = recording.table.account.step if recording.table else None
        first = last = _Fit(recording, defaults, given)
        if test_path:
            held_out, source = _test_rows(first, test_path, step)
        else:
            noted.clear()  # the next says the same, of all rows
            last = _Fit(recording, defaults, trees.merge(given, {"dataset": {"holdout": 0}}))
            held_out = held_out_rows(recording, chosen, first.dataset.spaces)
            source = f"the last {chosen.holdout:.0%} of the data"
    for warning in noted:
        warnings.warn(warning.message, stacklevel=2)

    set_up_devices()
    with _scratch_folders(home, overwrite) as (folder, scratch):
        record = {"format": FORMAT, "test_path": test_path, "horizon": horizon, "step": step and step._asdict()}
        record["levels"] = recording.table and recording.table.levels
        places = {last: folder} | ({} if first is last else {first: scratch})
        trained = train_side_by_side([(each.config, place) for each, place in places.items()], progress)
        for (each, place), results in zip(places.items(), trained, strict=True):
            each.finish(results, place, horizon)
        tested = test_forecasts(first.forecaster, held_out, horizon)
        causes = causes_of(last.forecaster, last.rows, last.options, horizon) if recording.table else None
        tested.summary.update(causes.summary if causes else {})
        if recording.table:
            tested.summary["data"] = recording.table.account.as_dict()
        for each, place in places.items():
            each.store(place, record | {"test": tested.summary})
        scratch.move_to(folder.tested)
        notes = [str(warning.message) for warning in noted]
        page = fit_report(_short(chosen.paths), source, last is not first, held_out, tested, causes, notes)
        write_text(folder.fit_report, page.html())
    if progress:
        print(*page.text, sep="\n", file=sys.stderr)
    return tested.summary


class _Fit:
    """One model, of the rows that its config does not hold out."""

    def __init__(self, recording: Recording, defaults: Tree, given: Tree) -> None:
        config = _only_config(trees.merge(defaults, given))
        assert config.dataset is not None
        self.options, self.dataset = config.dataset, dataset_of(config, None)
        learned = recording.split(self.options.holdout)[0] if self.options.holdout else recording
        self.rows = as_rows(learned, self.dataset.spaces, self.options.name)
        if (steps := len(self.rows.obs)) < FEWEST_STEPS:
            raise InputError(f"{self.options.name}: has {steps} steps to learn from, and fit needs {FEWEST_STEPS}")
        self.config = reduce(trees.merge, [defaults, _sizes(self.dataset, config.agent), given])
        self._log = Lagged.of(in_numbers(self.rows, self.dataset.spaces.actions)) if recording.table else None
        if self._log and config.agent.value_at("model.kind") == "state_space":
            idle = idle_inputs(self._log, len(self.options.actions or ()))
            self.config = trees.merge({"agent": {"model": {"ignored": idle}}}, self.config)
        self._plug_ins = [value for _, value in trees.leaves(given)]
        self._measured: Tree = {}

    def finish(self, results: Results, folder: RunFolder, horizon: int) -> None:
        """Make a forecaster of the trained model: blend it with the simple forecasts, and measure its intervals."""
        if not results["meta"]["finished"]:
            raise KeyboardInterrupt
        if results["runs"][0]["status"] == "diverged":
            raise InputError("the fit diverged; look for faulty cells, or lower agent.model.lr")
        policy = StoredRun(folder.path, trust_code=True, plug_ins=self._plug_ins).policy(0)
        self.forecaster = forecaster = Forecaster(policy)
        lags, ignored, space, actions = LAGS, [], forecaster.task.action_space, len(self.options.actions or ())
        if isinstance(model := forecaster.model, StateSpace):
            lags, ignored = model.lags, model.options.ignored
            is_feedback = bool(self._log and unexplained_shares(self._log, actions).min() < POOR_SHARE)
            params = blended(forecaster, policy.params["model"], self.rows, horizon, is_feedback)
            write_pickle(folder.params, stored_params([{"model": params}]))
            forecaster.use(params)
        habit = self._log and Habit.of(self._log, actions)
        intervals = forecaster.calibrate(self.rows, horizon, habit)
        forecaster.linear = fit_linear(Lagged.of(self.rows, space, lags), ignored)
        self._measured = intervals._asdict() | {"linear": forecaster.linear}
        self._measured["habit"] = forecaster.habit and forecaster.habit._asdict()

    def store(self, folder: RunFolder, record: dict[str, Any]) -> None:
        write_json(folder.fitted, with_nulls(record | jax.tree.map(np.ndarray.tolist, self._measured)))
        with writing(folder.fitted_steps):
            np.save(folder.fitted_steps, fingerprints(self.rows))


def _defaults(dataset: Tree, seed: int, given: Tree) -> Tree:
    preset = read_config_file(presets_folder() / "auto" / "fit.json")
    is_table = trees.get(trees.merge({"dataset": dataset}, given), "dataset.observations") is not None
    kind = trees.get(given, "agent.model.kind", "state_space" if is_table else "ensemble")
    other = {"lr": 0.002} | ({} if is_users(kind) else {"normalize_data": True})  # a plug-in may lack it
    preset = trees.merge(preset["shared"], {"agent": preset["models"].get(str(kind), {"model": other})})
    return trees.merge(preset, plain({"dataset": dataset, "seed": seed}))


def _only_config(tree: Tree) -> Config:
    points = make_plan(tree).points
    if len(points) > 1 or points[0].config.num_seeds > 1:
        raise InputError("fit makes one model; to compare several, give its config.json to `train`")
    return points[0].config


def _test_rows(learned: _Fit, path: Any, step: Step | None) -> tuple[Transition, str]:
    """And what the report calls them."""
    options = learned.options.model_copy(update={"path": path})
    rows = rows_of_file(options, learned.dataset.spaces, step)
    return new_rows(rows, fingerprints(learned.rows), options.name), _short(options.paths)


def _check_folder(home: RunFolder, overwrite: bool) -> None:
    home.check_writable()
    found = home.contents() or (home.replacement.contents() if home.is_half_replaced else [])
    if found and not overwrite:
        raise InputError(f"{found[0]} exists; choose another --output, or pass --overwrite")


@contextlib.contextmanager
def _scratch_folders(home: RunFolder | None, overwrite: bool) -> Iterator[tuple[RunFolder, RunFolder]]:
    """Two empty ones. Only if nothing goes wrong does the run in the first take the place of the one at `home`."""
    with tempfile.TemporaryDirectory() as scratch, home.locked() if home else contextlib.nullcontext():
        if home:
            _check_folder(home, overwrite)
        folder = RunFolder(Path(scratch, "run"))
        yield folder, RunFolder(Path(scratch, "tested"))
        if home:
            with replacing_run(home) as new, writing(home.path):
                folder.move_to(new)


def _name(data: Any) -> Any:
    """Absolute, so that the run finds its data from any folder. A Minari id stays as it is."""
    path = as_path(data)
    if isinstance(path, list):
        return _name(path[0]) if len(path) == 1 else list(map(_name, path))
    return os.path.abspath(path) if isinstance(path, str) and os.path.exists(path) else str(path)  # noqa: PTH100, PTH110


def _short(paths: list[str]) -> str:
    return Path(paths[0]).name + (f" and {len(paths) - 1} more" if paths[1:] else "")


def _updates(kind: Any, rows: int, obs_size: int) -> int:
    """In whole hundreds. The model of a wide table learns a short log by heart long before the usual ones are over."""
    fewest = USUAL_UPDATES
    if kind == "state_space" and obs_size > WIDE:
        fewest = max(USUAL_UPDATES * WIDE // obs_size, FEWEST_UPDATES)
    return min(max(rows // 10, fewest), MOST_UPDATES) // 100 * 100


def _sizes(dataset: Dataset, agent: Any) -> Tree:
    """What follows from the numbers of rows and columns."""
    rows, obs_size = len(dataset.rows.reward), dataset.spaces.observations.size
    width = obs_size + math.prod(dataset.spaces.actions.shape)
    kind = agent.value_at("model.kind")
    updates = _updates(kind, rows, obs_size)
    lengths = {"offline_updates": updates, "eval": {"every_updates": updates // 5}}
    if kind not in READ_AND_FORECAST or not agent.model.history:
        return lengths
    read, forecast = READ_AND_FORECAST[kind]
    history = max(min(read, rows // (ROWS_PER_INPUT * width), 1024 // width), 2)
    model = {"history": history, "network": {"hidden_units": min(max(8 * obs_size, 32), 128)}}
    model |= {"optimiser": {"halving": updates // 3}}
    if kind == "state_space":
        prior = agent.model.prior_weight * min(ROWS_FOR_THE_PRIOR / rows, 1)
        model |= {"hidden_states": min(obs_size + 2, 32), "prior_weight": prior}
    window = history - 1 + min(forecast, rows // 4)
    origin = None if dataset.exact is None else dataset.exact[:, 0].mean(axis=0).astype(np.float32).tolist()
    return lengths | {"agent": {"model": model, "window_length": window, "origin": origin}}
