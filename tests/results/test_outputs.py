"""A command replaces an empty file or its own output. Anything else needs --overwrite, and its input never."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import line_data, made_up_results, saved, snapshot, tiny
from matplotlib.figure import Figure
from PIL import Image

import worldmodel
from worldmodel.runtime.files import write_pickle

SWEEP = tiny(sweep={"agent.learner.lr": [0.1, 0.2]})


def store(name, config=None, best=0.1):
    def score(run, progress):
        return progress * (run["sweep"].get("agent.learner.lr") == best)

    write_pickle(Path(name, "results.pkl"), made_up_results(config or tiny(), score))


def write_foreign(path):
    """A real file of that format, as a user would have made it."""
    if path.suffix == ".npz":
        np.savez(path, **line_data())
    elif path.suffix in (".png", ".svg", ".pdf"):
        figure = Figure()
        figure.add_subplot().plot([1, 2])
        figure.savefig(path)
    elif path.suffix == ".gif":
        Image.new("RGB", (300, 300)).save(path)
    elif path.suffix == ".out":
        write_pickle(path, {"config": {}, "metrics": {}})
    else:
        path.write_text("steps,score\n1,2\n")


@pytest.mark.parametrize(
    "command",
    ["export a.csv", "export a.npz", "export a.out", "plot a.png", "plot a.svg", "plot a.pdf", "report a.html"],
)
def test_the_rule(cli, command):
    store("run")
    verb, name = command.split()
    Path(name).touch()
    assert [cli(verb, "run", "-o", name)[0] for _ in range(2)] == [0, 0]
    write_foreign(Path(name))
    before = snapshot(".")
    status, _, error = cli(verb, "run", "-o", name)
    assert (status, "--overwrite" in error, snapshot(".")) == (2, True, before)
    assert cli(verb, "run", "-o", name, "--overwrite")[0] == 0
    assert snapshot(".") != before


@pytest.mark.parametrize("command", ["export a.csv", "plot a.svg", "report a.html"])
def test_a_file_that_only_looks_like_ours_is_the_users(cli, command):
    store("run")
    verb, name = command.split()
    assert cli(verb, "run", "-o", name)[0] == 0
    Path(f"copy-{name}").write_bytes(Path(name).read_bytes())
    Path(name).write_bytes(Path(name).read_bytes() + b"my remark\n")
    before = snapshot(".")
    assert [cli(verb, "run", "-o", each)[0] for each in (name, f"copy-{name}")] == [2, 2]
    assert snapshot(".") == before


def test_an_input_is_never_replaced(cli):
    store("run")
    worldmodel.export("run", "a.out")
    Path("link.csv").hardlink_to("run/results.pkl")
    before = snapshot(".")
    for source, output in (("a.out", "./a.out"), ("run", "link.csv")):
        status, _, error = cli("export", source, "-o", output, "--overwrite")
        assert (status, "is an input of this command" in error, snapshot(".")) == (2, True, before)


def test_a_winning_config_is_replaced_only_while_it_is_unedited(cli):
    winner = Path("page-best-1.json")
    for best in (0.1, 0.2):
        store("run", SWEEP, best)
        assert cli("report", "run", "-o", "page.html")[0] == 0
        assert json.loads(winner.read_text())["agent"]["learner"]["lr"] == best
    winner.write_text(winner.read_text().replace('"steps": 60', '"steps": 6000'))
    before = snapshot(".")
    status, _, error = cli("report", "run", "-o", "page.html")
    assert (status, "page-best-1.json exists" in error, snapshot(".")) == (2, True, before)


def test_dreams_and_videos_leave_the_users_pictures(cli):
    cli("train", saved(tiny("observation", num_seeds=1)), "-o", "run")
    Path("pictures").mkdir()
    for name in ("curves.png", "errors.png", "a.gif"):
        write_foreign(Path("pictures", name))
    before = snapshot("pictures")
    dream = "dream", "run", "-o", "pictures", "--episodes", 2, "--horizon", 2
    video = "eval", "run", "--video", "pictures/a.gif"
    assert [cli(*command)[0] for command in (dream, video)] == [2, 2]
    assert snapshot("pictures") == before
    assert [cli(*command, *flag)[0] for command in (dream, video) for flag in (["--overwrite"], [])] == [0] * 4
    assert Path("pictures/curves.png").read_bytes() == before[Path("pictures/curves.png")]
