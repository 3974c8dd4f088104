"""Programs that were written for a release run unchanged.

They are kept in an archive, with a description of that release's interface, so that no later change can edit them along
with the code. If one of these tests fails, mend the code. scripts/store_release.py makes the archive of a new release.
"""

import hashlib
import json
import pickle
import re
import runpy
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import agent_of, tiny, train_briefly

import worldmodel
from worldmodel import extend
from worldmodel.cluster.jobs import ShardJob

COMMIT, CHECKSUM = "c4e747d", "119c89ea8d88d6ffceeaee398758bf1a8c20d3a2883f180f3add80346f175275"
ARCHIVE = Path(__file__).with_name(f"{COMMIT}.zip")
FILES = zipfile.Path(ARCHIVE)


def imported(name, monkeypatch):
    module = types.ModuleType(f"released_{Path(name).stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec((FILES / name).read_text("utf-8"), vars(module))
    return module


def test_the_archive_is_as_it_was_released():
    assert hashlib.sha256(ARCHIVE.read_bytes()).hexdigest() == CHECKSUM
    git = ["git", "-C", ARCHIVE.parent, "show"]
    if subprocess.run([*git, COMMIT], capture_output=True).returncode:
        pytest.skip("this checkout has no history to compare with")
    for name in filter(re.compile(".*/").match, zipfile.ZipFile(ARCHIVE).namelist()):
        assert (FILES / name).read_bytes() == subprocess.check_output([*git, f"{COMMIT}:{name}"]), name


def takes_every_call(now, then):
    """The same arguments in the same places, and any new ones optional. A required one may have become optional."""
    # A section of options that is a default may have gained one that is off.
    now, then = ([[*x[:2], x[2] and re.sub(r", \w+=None", "", x[2])] for x in each] for each in (now, then))
    required = {x[0] for x in then if x[2] is None}
    now = [[name, kind, None if name in required else default] for name, kind, default in now]
    ordered = [x for x in then if x[1] != "KEYWORD_ONLY"]
    added = [x for x in now if x not in then]
    return now[: len(ordered)] == ordered and all(x in now for x in then) and all(x[2] or "VAR" in x[1] for x in added)


@pytest.mark.parametrize(
    ("defaults", "is_safe"), [(["0", "1"], True), ([None, "1", "2"], True), ([None, None], False), ([None, "2"], False)]
)
def test_only_a_change_that_breaks_no_call_passes(defaults, is_safe):
    now, then = (
        [[name, "POSITIONAL_OR_KEYWORD", x] for name, x in zip("abc", xs, strict=False)]
        for xs in (defaults, [None, "1"])
    )
    assert takes_every_call(now, then) == is_safe


def test_every_name_method_argument_and_flag_is_still_there_and_overrides_are_still_called(monkeypatch):
    then = json.loads((FILES / "interface.json").read_text("utf-8"))
    now = imported("describe_interface.py", monkeypatch).interface(then)
    for name, was in then["names"].items():
        found = now["names"][name]
        assert takes_every_call(found.get("arguments", []), was.get("arguments", [])), name
        assert found.get("unpacks") == was.get("unpacks"), name
        assert set(found.get("options", ())) >= set(was.get("options", ())), name
        for member, arguments in was.get("members", {}).items():
            assert takes_every_call(found["members"][member] or [], arguments or []), (name, member)
    for group in ("flags", "uses"):
        assert {name: set(was) - set(now[group][name]) for name, was in then[group].items()} == {
            name: set() for name in then[group]
        }
    assert {"follow()", "arrivals()", "head_losses()", "rollout()"} <= set(then["uses"]["RSSM"])


@pytest.mark.parametrize("name", ["walk.py", "random_shooting.py", "inverse_dynamics.py"])
def test_its_examples_train(name, monkeypatch):
    Path(name).write_bytes((FILES / "examples" / name).read_bytes())
    trained = train_briefly(monkeypatch)
    runpy.run_path(name, run_name="__main__")
    assert trained[0]["meta"]["finished"] and np.isfinite(trained[0]["metrics"]["q_loss"][-1]).all()


def test_its_notebook_runs(monkeypatch):
    train_briefly(monkeypatch)
    cells, names = json.loads((FILES / "examples/analysis.ipynb").read_text("utf-8"))["cells"], {}
    exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), names)
    assert np.isfinite(names["losses"].iloc[-1]).all()


def test_the_plug_ins_and_environments_of_its_manual_work(monkeypatch):
    train_briefly(monkeypatch)
    names = {}
    for page in ("extending", "first-experiment", "goals"):
        exec(re.search(r"```python\n(.*?)```", (FILES / f"docs/{page}.md").read_text("utf-8"), re.DOTALL)[1], names)
    assert 0 <= names["policy"](np.zeros(15, bool)) < 5
    assert "6" in str(worldmodel.check_env(names["Lights"]))
    assert extend.Task(names["Slide"]()).goal.threshold == 0.5


def test_the_plug_ins_of_its_tests_train(monkeypatch):
    plugged = imported("tests/plugged.py", monkeypatch)
    model = {"kind": plugged.LinearModel, "extra_losses": {"same": {"kind": plugged.Consistency}}}
    learner = {"kind": plugged.ShiftedDQN, "bonus": 2, "network": {"kind": plugged.Gated}}
    agent = {"model": model, "learner": learner, "planner": {"kind": plugged.Counting}, "horizon": 2}
    last = {name: x[-1, 0] for name, x in worldmodel.train(tiny(agent=agent, num_seeds=1))["metrics"].items()}
    assert (last["bonus_seen"], last["weight_seen"]) == (2, 1) and np.isfinite(last["extra_same_loss"])
    least = tiny()
    least["agent"]["learner"] = {"kind": plugged.Stubborn}
    assert worldmodel.train(least)["meta"]["finished"]


def test_either_name_of_a_method_overrides_it_through_any_mixin():
    class Plain(extend.TrainedModel):
        pass

    class Marking:
        def follow(self, params, windows, key):
            return "marked", super().follow(params, windows, key)

    class Old(Marking, Plain, extend.ObservationModel):
        pass

    class New(Old):
        def observe_windows(self, params, windows, key):
            return "new", super().observe_windows(params, windows, key)

    model = agent_of(tiny("observation"))[0].model
    for cls, expected in ((Old, ("marked", 0)), (New, ("new", ("marked", 0)))):
        model.__class__ = cls
        assert model.follow(None, 0, None) == model.observe_windows(None, 0, None) == expected
    assert type("Both", (Plain, extend.RSSM), {}).follow is extend.RSSM.observe_windows


def test_a_job_that_it_queued_finds_its_class():
    assert pickle.loads(b"cworldmodel.run.cluster\nShardJob\n.") is ShardJob
