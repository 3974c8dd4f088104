"""Python environments in other processes, and under vmap."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import COMMAND, assert_same_run, assert_same_trees, saved, timeless, trivial
from probes import PythonCounter

import worldmodel
from worldmodel.experiment.experiment import Experiment
from worldmodel.experiment.program import Program

CONFIG = trivial({"name": PythonCounter, "length": 4, "sticky_actions": 0.3}, loop__num_envs=3, eval__seed=1)
MORTAL = """
import os, pathlib, time, gymnasium, numpy as np

class Mortal(gymnasium.Env):
    observation_space, action_space, steps = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        pathlib.Path(f"{os.getpid()}.pid").touch()
        return np.zeros(1), {}

    def step(self, action):
        self.steps += 1
        if self.steps > 40:
            pathlib.Path("late").touch()
            TROUBLE
        return np.zeros(1), 1.0, True, False, {}
"""


def test_workers_change_no_result_and_are_no_part_of_the_experiment():
    worldmodel.train(CONFIG, "alone", progress=False)
    worldmodel.train(CONFIG, "parallel", progress=False, overrides={"env.workers": 2})
    assert_same_run("alone", "parallel")
    worldmodel.train(CONFIG | {"steps": 72}, "parallel", progress=False, resume=True)


def test_runs_train_together_as_on_an_accelerator(monkeypatch):
    apart = timeless(worldmodel.train(CONFIG, progress=False))
    monkeypatch.setattr(Experiment, "program", lambda self, group, runs: Program(group.loop, self.devices[:1], runs))
    together = timeless(worldmodel.train(CONFIG, progress=False))
    assert together["loss"][-1] == pytest.approx(apart["loss"][-1], rel=1e-3)
    assert_same_trees(*({name: x[name] for name in ("score", "train_reward")} for x in (apart, together)))


def started(trouble):
    Path("mortal.py").write_text(MORTAL.replace("TROUBLE", trouble))
    config = trivial({"name": "mortal:Mortal", "workers": 2}, num_seeds=1, steps=400, loop__num_envs=2)
    return subprocess.Popen([*COMMAND, "train", saved(config), "-o", "run"], stderr=subprocess.PIPE, text=True)


def assert_all_end():
    pids = [int(path.stem) for path in Path().glob("*.pid")]
    assert len(pids) == 3

    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_worker_that_dies_gives_one_message_and_a_checkpoint():
    command = started("os._exit(7)")
    error = command.communicate(timeout=300)[1]
    assert (command.returncode, error.count("a worker process died with exit status 7")) == (2, 1), error
    assert ("Traceback" in error, "--resume" in error) == (False, True)
    assert list(Path("run/checkpoints/wave-0").glob("*/manifest.json"))
    assert_all_end()


def test_no_worker_outlives_a_command_that_is_killed():
    command = started("time.sleep(600)")
    while not Path("late").exists():
        assert command.poll() is None, command.stderr.read()
        time.sleep(0.05)
    os.kill(command.pid, signal.SIGKILL)
    command.wait()
    assert_all_end()


SCRIPT = """
import multiprocessing, os, signal, time, gymnasium, numpy as np, pytest
from environments import Box, Discrete
from environments.host.copies import Recipe, Request
from environments.host.workers import Workers
from environments.spaces.actions import Actions
from environments.spaces.observations import Observations

print("started")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it

class Sleeper(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        child = multiprocessing.Process(target=os._exit, args=(seed,))
        child.start()
        child.join()
        return np.array([child.exitcode]), {}

    def step(self, action):
        time.sleep([0, 0.5, 600][action])
        return np.array([action]), 0.0, False, False, {}

workers = Workers(Recipe(Sleeper, Observations(Box(0, 9, (1,))), Actions(Discrete(3))), 1)

def show(**request):
    print(workers.serve([Request(0, **request)])[0].obs[0])

def interrupt_while_waiting(action):
    def wait(*_):
        os.killpg(0, signal.SIGINT)
        time.sleep(60)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("multiprocessing.connection.Connection.poll", wait)
        show(action=np.array(action))

show(seed=7)
interrupt_while_waiting(1)
show(action=np.array(0))

with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
    def read_half(pipe):
        os.read(pipe.fileno(), 9)
        raise KeyboardInterrupt
    patch.setattr("multiprocessing.connection.Connection.recv", read_half)
    show(action=np.array(0))
show(seed=5)

interrupt_while_waiting(2)
"""


def test_a_script_runs_once_goes_on_after_interruptions_and_exits_though_its_worker_hangs():
    Path("script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, start_new_session=True)
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, ["started", "7.0", "0.0", "5.0"], "")
