"""Random sequences of the commands that fit, submit or write a file, with full disks and crashes injected.

What they compute is remembered, so that only their writing runs each time. WORLDMODEL_SEQUENCES sets how many are run.
"""

import contextlib
import importlib
import json
import os
import random
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from crashing import Crash, failing
from helpers import snapshot, tiny

import worldmodel
from worldmodel.cli.commands import COMMANDS
from worldmodel.cli.main import main
from worldmodel.results.folder import RunFolder
from worldmodel.results.loading import load_beside_params, load_params

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.threefry]

BRIEFLY = "offline_updates=2", "agent.batch_size=5", "agent.window_length=3", "agent.model.history=1"
FIT = "--observations level --actions pump --horizon 3 " + " ".join(f"--set {option}" for option in BRIEFLY)
WRITERS = {  # what each writes, and the command
    "out.csv": "forecast model plan.csv -o out.csv",
    "./out.csv": "export agent -o out.csv",
    "out.onnx": "export agent -o out.onnx",
    "out.html": "report agent -o out.html",
    "dream/errors.png": "plot agent -o dream/errors.png",
    "dream/dream.gif": "eval agent --run 0 --video dream/dream.gif",
    "dream/dream.json": "dream agent -o dream --episodes 2 --horizon 2",
    "out.npz": "collect agent --steps 5 -o out.npz",
}
READERS = "list", "schema", "check-env OpenGrid", "dataset 1.csv --observations level --actions pump"
OTHERS = f"fit 1.csv -o model {FIT}", f"fit 2.csv -o model {FIT}", "submit tiny.json --shards 1 --cluster local -o jobs"
REMEMBERED = {
    "worldmodel.trained.exporting.onnx_files": ["converted"],
    "worldmodel.trained.dream.dreaming": ["compare", "calibrate"],
    "worldmodel.api.evaluating": ["_compiled_evaluation"],
    "worldmodel.trained.forecasting.plans": ["fill"],
    "worldmodel.api.fitting": ["test_forecasts"],
}


def test_every_command_is_in_a_sequence():
    here = {command.split()[0] for command in (*WRITERS.values(), *READERS, *OTHERS)}
    assert set(COMMANDS) - here == {"train", "merge"}  # which test_sequences.py has


@pytest.fixture(scope="module")
def quick_commands(tmp_path_factory):
    """A folder with what the commands read."""
    folder, kept = tmp_path_factory.mktemp("inputs"), {}

    def once(function):
        return lambda *given: kept[function] if function in kept else kept.setdefault(function, function(*given))

    def train(config, output, **flags):
        place = folder / "trained" / f"{Path(config['dataset']['path']).stem}-{config['dataset']['holdout']}"
        if not place.exists():
            worldmodel.train(config, place, **flags)
        shutil.copytree(place, output, dirs_exist_ok=True)
        return worldmodel.load(place)

    def figure_file(figure, file, *_):
        file.write(str(random.random()).encode())

    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(folder):
        for module, names in REMEMBERED.items():
            for name in names:
                patch.setattr(f"{module}.{name}", once(getattr(importlib.import_module(module), name)))
        for module in ("analysis.plots", "analysis.page", "trained.dream.dreaming"):
            patch.setattr(f"worldmodel.{module}.save_figure", figure_file)
        patch.setattr("worldmodel.api.fitting.train", train)
        patch.setattr(
            "worldmodel.experiment.cluster.jobs._submit_array", lambda _, work: [Mock(job_id=1, exception=lambda: None)]
        )
        config = tiny("observation", num_seeds=1)
        worldmodel.train(config, "given/agent", progress=False)
        worldmodel.train(config, "given/jobs/shard-0-of-1", shard=(0, 1), progress=False)
        Path("given/tiny.json").write_text(json.dumps(config))
        for size in (1, 2):
            log = pd.DataFrame({"pump": np.random.default_rng(0).uniform(0, 1, 100)})
            log.assign(level=100 * size + log.pump.shift(fill_value=0)).to_csv(f"given/{size}.csv", index=False)
        Path("given/plan.csv").write_text("level,pump\n100.5,0.5\n,0.5\n")
        yield folder / "given"


def fitted_log():
    """That of the model in the folder, after checking that all of its files are that log's."""
    folder = RunFolder("model")
    if not (folder.contents() or folder.is_half_replaced):
        return None
    size = int(Path(load_beside_params(folder)["config"]["dataset"]["path"]).stem)
    for each in (folder, folder.tested):
        mean = load_params(each.params)[0]["model"]["statistics"]["history"]["obs_mean"][0]
        assert round(mean / 100) == round(json.loads(each.fitted.read_text())["low"][0] / 100) == size
    return size


def contents():
    return {Path(name): Path(name).read_bytes() for name in WRITERS if Path(name).exists()}


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(int(os.environ.get("WORLDMODEL_SEQUENCES", "1"))))
def test_no_model_no_result_and_no_file_of_the_users_is_lost(quick_commands, seed):
    shutil.copytree(quick_commands, ".", dirs_exist_ok=True)
    inputs, draw, users, succeeded = snapshot("."), random.Random(seed), {}, set()
    commands = [*WRITERS.values(), *OTHERS] * 5 + list(READERS)
    for command in [OTHERS[0], *draw.sample(commands, len(commands))]:
        if draw.random() < 0.2:  # the user edits a file of ours, or makes one that looks like it
            path = Path(draw.choice(list(WRITERS)))
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(users.setdefault(path, contents().get(path, b"a_low,a_high\n") + b"mine"))
        overwrite = command not in READERS and draw.random() < (0.8 if command in OTHERS else 0.3)
        kind = draw.choice([None, "full", "crash"]) if succeeded else None
        model, status = fitted_log(), None
        with contextlib.suppress(Crash), failing(kind, draw.randrange(40 if command in OTHERS else 3)):
            status = main([*command.split(), *["--overwrite"] * overwrite])
        print(command, overwrite, kind, status)
        succeeded |= {command.split()[0]} if status == 0 else set()

        for path, content in list(users.items()):
            if contents().get(path) != content:
                assert overwrite and (str(path) in command or str(path.parent) == command.split()[0])
                del users[path]
        asked = int(command[4]) if command.startswith("fit") and (overwrite or not model) else model
        assert fitted_log() in ([asked] if status == 0 else [model, asked])
        assert all(path.read_bytes() == content for path, content in inputs.items() if path.name != ".lock")
        if status is None and not overwrite and command in WRITERS.values() and "collect" not in command:
            assert main(command.split()) == 0  # a crash leaves its file one that it knows
    assert len(succeeded) >= 6
    for command in (*WRITERS.values(), *OTHERS):  # whatever happened, each can be used again
        assert main([*command.split(), "--overwrite"]) == 0
