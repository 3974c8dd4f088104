"""Random sequences of the commands that train, on a few folders, with full disks and crashes injected.

WORLDMODEL_SEQUENCES sets how many are run.
"""

import contextlib
import functools
import itertools
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from crashing import Crash, failing
from helpers import stopping_at, trivial

import worldmodel
from worldmodel import InputError
from worldmodel.results.folder import RunFolder
from worldmodel.results.loading import load_params

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FOLDERS = ("a", "b", "c")
FOREIGN = ("notes.txt", "snapshots/run-0/best.pkl", "checkpoints/wave-0/mine", "videos/run-0/talk.mp4")


def config_of(lr, seed, steps):
    return trivial(agent__lr=lr, seed=seed, steps=steps, num_seeds=1, checkpoint={"every": 20})


@functools.cache
def truth(lr, seed):
    """The losses and, by steps, the parameters of an undisturbed run."""
    params = {}

    def keep(steps, _, policy):
        params[steps] = policy.state().params["w"]

    return worldmodel.train(config_of(lr, seed, 80), on_eval=keep, progress=False)["metrics"]["loss"][:, 0], params


def holdings(name):
    """(step size, seeds, steps reached, finished), after checking that the numbers are those of these options."""
    try:
        results = worldmodel.load(name)
    except InputError:
        return None
    lr, metrics, finished = results["config"]["agent"]["lr"], results["metrics"], results["meta"]["finished"]
    reached = np.nanmax(metrics["steps"], axis=0)
    for column, run in enumerate(results["runs"]):
        losses, params = truth(lr, run["seed"])
        rows = int(reached[column]) // 20 + 1
        np.testing.assert_array_equal(metrics["loss"][:rows, column], losses[:rows])
        if RunFolder(name).results.exists():
            stored = load_params(RunFolder(name).params)[column]["w"]
            assert any(
                np.array_equal(stored, each) for at, each in params.items() if at >= reached[column] or not finished
            )
    return lr, [run["seed"] for run in results["runs"]], reached.min(), finished


class Sequence:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.asked = {}  # the last options given for each folder
        self.foreign = {}

    def plant(self, path):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(self.foreign.setdefault(path, f"the user's {path}"))

    def train(self, name, **flags):
        options = self.asked.get(name)
        if not (options and flags.get("resume")) or self.random.random() < 0.2:
            options = self.random.choice([0.01, 0.01, 0.1]), self.random.randrange(3), 60
        elif self.random.random() < 0.4:
            options = (*options[:2], 80)
        self.asked[name] = options
        on_eval = self.random.choice([None, None, None, stopping_at(20), stopping_at(40), lambda at, *_: 1 / (at - 20)])
        worldmodel.train(config_of(*options), name, on_eval=on_eval, progress=False, **flags)

    def resume(self, name):
        self.train(name, resume=True)

    def overwrite(self, name):
        self.train(name, overwrite=True)

    def merge(self, name):
        sources = self.random.sample([other for other in FOLDERS if other != name], self.random.choice([1, 2]))
        worldmodel.merge(sources, name, overwrite=True)

    def export(self, name):
        targets = ["out.csv", "out.csv", f"{name}/results.pkl", *map(str, self.foreign)]
        worldmodel.export(name, self.random.choice(targets), "csv")

    def copy(self, name):
        """Goes on with a copy, while the original waits under another name."""
        if Path(name).exists():
            Path(name).rename(original := Path(f"original-{self.random.random()}"))
            shutil.copytree(original, name, symlinks=True)
            self.foreign |= {path: path.read_bytes() for path in original.glob("*.pkl")}

    def step(self):
        name = self.random.choice(FOLDERS)
        command = self.random.choices(["train", "resume", "overwrite", "merge", "export", "copy"], [1, 5, 4, 2, 1, 1])[
            0
        ]
        kind = None if command == "copy" else self.random.choice([None, None, None, "full", "crash"])
        self.plant(Path(name, self.random.choice(FOREIGN)))
        before, succeeded = {each: holdings(each) for each in FOLDERS}, False
        half_replaced = [each for each in FOLDERS if RunFolder(each).is_half_replaced]
        after = self.random.randrange(12 if command == "merge" else 45)
        print(command, name, kind, after, before)
        with contextlib.suppress(InputError, Crash, ZeroDivisionError), failing(kind, after):
            getattr(self, command)(name)
            succeeded = True
        for each, old in before.items():
            new = holdings(each)
            if each != name or command in ("export", "copy"):
                assert new == old or each in half_replaced  # reading its parameters completes the move
            elif old and new != old and (old[3] or old[2] >= 60):
                extended = new and new[:2] == old[:2] and new[2] >= old[2]
                replaced = new and (command == "merge" or (command != "train" and new[3]))
                assert extended or replaced
        for path, content in self.foreign.items():
            assert content == (path.read_text() if isinstance(content, str) else path.read_bytes())
        return command if succeeded else None


@pytest.mark.parametrize("seed", range(int(os.environ.get("WORLDMODEL_SEQUENCES", "2"))))
def test_no_result_and_no_foreign_file_is_lost_and_no_result_has_another_runs_options(seed):
    for options in itertools.product([0.01, 0.1], range(3)):
        truth(*options)
    if seed % 2:
        Path("a").mkdir()
        Path("scratch").mkdir()
        Path("a/checkpoints").symlink_to(Path("scratch").absolute())
    sequence = Sequence(seed)
    assert len({sequence.step() for _ in range(40)} - {None}) >= 3
    for name in FOLDERS:  # whatever happened, a folder can be used again
        worldmodel.train(config_of(0.1, 0, 60), name, overwrite=True, progress=False)
        assert holdings(name) == (0.1, [0], 60, True)
