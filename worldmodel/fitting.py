"""`fit`: a model of a log, with nothing to tune; and the config that then learns a policy in it."""

import contextlib
import math
import os
import sys
import tempfile
import warnings
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from worldmodel.api import train
from worldmodel.config import trees
from worldmodel.config.loading.plan import make_plan
from worldmodel.config.loading.presets import presets_folder
from worldmodel.config.loading.reading import plain, read_config_file
from worldmodel.config.trees import Tree
from worldmodel.data_frames import as_path
from worldmodel.errors import InputError
from worldmodel.forecasting.forecaster import FORMAT, Forecaster
from worldmodel.forecasting.held_out import held_out_rows
from worldmodel.forecasting.linear import fit_linear
from worldmodel.forecasting.report import fit_report
from worldmodel.forecasting.scores import HORIZON, test_forecasts
from worldmodel.loop.data import Dataset, dataset_of
from worldmodel.replay.ring import Transition
from worldmodel.results.files import with_nulls, write_json, write_text
from worldmodel.runtime.devices import set_up_devices
from worldmodel.trained.stored import PathLike, StoredRun

HOLDOUT, FEWEST_STEPS, LONGEST_HORIZON = 0.25, 60, 100_000
HISTORY, STEPS_AHEAD, ROWS_PER_INPUT = 10, 32, 5
FEWEST_UPDATES, MOST_UPDATES = 1500, 4000


def fit(
    data: PathLike | Any,
    output: PathLike | None = None,
    *,
    observations: Any = None,
    actions: Any = None,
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
    """Learn a model of `data`, which is a DataFrame or any dataset, and return the errors of its forecasts by column.

    They are on `test`, or else on the last quarter of the data. The columns, and any further `options`, are those
    of a config's `dataset`. `output` is the run folder, which `forecast` and `export` need, and holds the report.
    """
    if not 1 <= horizon <= LONGEST_HORIZON:
        raise InputError(f"--horizon must be between 1 and {LONGEST_HORIZON:,}, not {horizon}")
    columns = {"observations": observations, "actions": actions, "episode": episode, "reward": reward}
    dataset = {"path": _name(data), "holdout": HOLDOUT * (test is None), **columns, **options}
    given: Tree = reduce(trees.merge, (trees.nest(*item) for item in plain(overrides or {}).items()), {})
    config = trees.merge(
        read_config_file(presets_folder() / "auto" / "fit.json"), plain({"dataset": dataset, "seed": seed})
    )
    if trees.get(given, "agent.model.kind", "ensemble") != "ensemble":
        config = trees.merge(
            trees.without(config, "agent.model"), {"agent": {"model": {"normalize_data": True, "lr": 0.002}}}
        )
    points = make_plan(trees.merge(config, given)).points
    if len(points) > 1 or points[0].config.num_seeds > 1:
        raise InputError("fit makes one model; to compare several, give its config.json to `train`")
    chosen, test_path = points[0].config.dataset, None if test is None else _name(test)
    if chosen is None or not (test_path or chosen.holdout):
        raise InputError("there is nothing to test on; give --test, or a dataset.holdout above 0")
    with warnings.catch_warnings(record=True, action="always") as noted:
        rows = dataset_of(points[0].config, None)  # held here, so that training does not read it again
        held_out = held_out_rows(chosen, rows.spaces, test_path)
    for warning in noted:
        warnings.warn(warning.message, stacklevel=2)
    if len(rows.rows.reward) < FEWEST_STEPS:
        raise InputError(
            f"{chosen.path}: has {len(rows.rows.reward)} steps to learn from, and fit needs {FEWEST_STEPS}"
        )

    config = reduce(trees.merge, [config, _sizes(rows, points[0].config.agent), given])
    set_up_devices()
    with tempfile.TemporaryDirectory() if output is None else contextlib.nullcontext(output) as folder:
        results = train(config, folder, overwrite=overwrite, progress=progress)
        if not results["meta"]["finished"]:
            raise KeyboardInterrupt
        stored = StoredRun(folder, trust_code=True, plug_ins=[value for _, value in trees.leaves(given)])
        if results["runs"][0]["status"] == "diverged":
            raise InputError("the fit diverged; look for faulty cells, or lower agent.model.lr")
        forecaster, learned = Forecaster(stored.policy(0)), Transition(*rows.rows[:6])
        forecaster.calibrate(learned, horizon)
        forecaster.linear = fit_linear(learned, forecaster.task.action_space)
        tested = test_forecasts(forecaster, held_out, horizon)
        source = Path(test_path).name if test_path else f"the last {chosen.holdout:.0%} of the data"
        page = fit_report(Path(chosen.path).name, source, held_out, tested, [str(x.message) for x in noted])
        write_text(stored.folder.fit_report, page.html())
        kept = {name: getattr(forecaster, name).tolist() for name in ("widths", "linear")}
        record = {"format": FORMAT, "test_path": test_path, "horizon": horizon, "test": tested.summary}
        write_json(stored.folder.fitted, with_nulls(record | kept))
    if progress:
        print(*page.text, sep="\n", file=sys.stderr)
    return tested.summary


def _name(data: Any) -> Any:
    """Absolute, so that the run finds its data from any folder. A Minari id stays as it is."""
    path = as_path(data)
    return os.path.abspath(path) if isinstance(path, str | os.PathLike) and os.path.exists(path) else str(path)  # noqa: PTH100, PTH110


def _sizes(dataset: Dataset, agent: Any) -> Tree:
    """What follows from the numbers of rows and columns."""
    rows, obs_size = len(dataset.rows.reward), dataset.spaces.observations.size
    width = obs_size + math.prod(dataset.spaces.actions.shape)
    history = max(min(HISTORY, rows // (ROWS_PER_INPUT * width), 1024 // width), 1)
    updates = min(max(rows // 1000 * 100, FEWEST_UPDATES), MOST_UPDATES)
    lengths = {"offline_updates": updates, "eval": {"every_updates": updates // 5}}
    if not getattr(agent.model, "history", None):
        return lengths
    model = {"history": history, "network": {"hidden_units": min(max(8 * obs_size, 32), 128)}}
    model |= {"optimiser": {"halving": updates // 3}}
    window = history - 1 + min(STEPS_AHEAD, rows // 4)
    return lengths | {"agent": {"model": model, "window_length": window}}
