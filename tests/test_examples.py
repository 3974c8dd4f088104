import runpy
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
from helpers import BRIEFLY, assert_same_trees, thorough_but, timeless, train_briefly

import worldmodel
from worldmodel.results.loading import load_params

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(monkeypatch):
    """As a script, but for a few steps."""

    def run(name):
        with monkeypatch.context() as patch:
            trained = train_briefly(patch)
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return trained[0]

    return run


OTHERS = "make_plant_log.py", "inverse_dynamics.py", "rig.py", "learn_on_a_rig.py"
TRAINING = [path for path in EXAMPLES.glob("*.py") if path.name not in OTHERS]


@pytest.mark.parametrize("name", thorough_but(sorted(path.name for path in TRAINING), "latent_consistency.py"))
def test_an_example_trains(run_example, name):
    results = run_example(name)
    loss = results["metrics"]["critic_loss" if name == "latent_consistency.py" else "q_loss"]
    assert results["meta"]["finished"] and np.isfinite(loss[-1]).all()


@pytest.mark.thorough
def test_the_rig_in_another_process_is_learned_on():
    subprocess.run([sys.executable, EXAMPLES / "learn_on_a_rig.py", "60"], check=True, timeout=600)
    assert worldmodel.describe_dataset("runs/rig")["transitions"] == 60


def test_the_plants_plan_goes_on_from_its_log():
    runpy.run_path(str(EXAMPLES / "make_plant_log.py"))
    log, plan = pd.read_csv("plant.csv"), pd.read_csv("next-week.csv")
    assert plan[:20].equals(log.tail(20).reset_index(drop=True))
    assert plan.temp[20:].isna().all() and plan.valve.notna().all()


@pytest.mark.thorough
def test_the_auxiliary_loss_is_short_swept_at_once_and_harmless_at_weight_0(run_example):
    assert len((EXAMPLES / "inverse_dynamics.py").read_text().splitlines()) <= 30
    results, baseline = run_example("inverse_dynamics.py"), worldmodel.train("quickstart", "base", overrides=BRIEFLY)
    assert results["meta"]["compilations"] == 1
    unweighted = timeless(results, slice(2))
    assert_same_trees({name: unweighted[name] for name in timeless(baseline)}, timeless(baseline))
    params = load_params(Path("runs/inverse-dynamics/params.pkl"))
    assert_same_trees(params[0]["model"], load_params(Path("base/params.pkl"))[0]["model"])
    losses = results["metrics"]["extra_inverse_loss"][-1].reshape(3, 2)
    assert (losses[2] < losses[0]).all()


@pytest.mark.thorough
def test_the_notebook_runs_twice_in_one_kernel():
    notebook = nbformat.read(EXAMPLES / "analysis.ipynb", 4)
    cells = [
        cell.source.replace('"steps": 500', '"steps": 20, "eval": {"model_errors": False}')
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in 2 * cells]
    nbclient.NotebookClient(notebook, timeout=600).execute()
    tables = []
    for turn in (notebook.cells[: len(cells)], notebook.cells[len(cells) :]):
        outputs = [output for cell in turn for output in cell.outputs]
        assert any("100%|" in output.get("text", "") for output in outputs)
        assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
        tables += [output.data["text/plain"] for output in outputs if "text/html" in output.get("data", {})]
    assert len(tables) == 2 and tables[0] == tables[1]
