"""An environment that fails is named, and costs no more than the iteration that it failed in."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import COMMAND, assert_same_run, changed, saved, snapshot, tiny, tiny_soft, trivial
from probes import Constant, Dial, Drift, Shift

import worldmodel
from environments import Step
from worldmodel import InputError
from worldmodel.runtime import signals


class Fragile(Shift):
    """Its episodes last one step, so a resumed run is exact. `trouble` may replace any step's result."""

    trouble = None

    def __init__(self):
        super().__init__(1)

    def step(self, action):
        result = np.float32([self.np_random.random()]), self.np_random.random() * action, True, False, {}
        return Fragile.trouble(result) if Fragile.trouble else result


CONFIG = trivial({"name": Fragile}, loop__buffer_size=15, eval__episodes=1)


@pytest.fixture
def trouble(monkeypatch):
    def after(calls, what):
        count = iter(range(10**9))
        monkeypatch.setattr(Fragile, "trouble", lambda result: what(result) if next(count) >= calls else result)

    return after


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    worldmodel.train(CONFIG, folder := tmp_path_factory.mktemp("whole"), progress=False)
    return folder


def unplugged(_):
    raise ConnectionError("the arm is unplugged")


def saved_iterations():
    return [int(path.name) for path in Path("run/checkpoints/wave-0").iterdir()]


def resume_ends_as(whole):
    Fragile.trouble = None
    worldmodel.train(CONFIG, "run", resume=True, progress=False)
    assert_same_run("run", whole)


# The calls: a probe, then 2 runs' evaluation, and 2 × 20 steps before each further one.
@pytest.mark.parametrize(("calls", "iteration"), [(43, 20), (80, 37)])
def test_an_exception_saves_the_work_which_resumes_exactly(whole, trouble, calls, iteration):
    trouble(calls, unplugged)
    message = (
        r"Fragile failed: step raised ConnectionError: the arm is unplugged \(test_failing_\w+.py, line .*--resume"
    )
    with pytest.raises(InputError, match=message):
        worldmodel.train(CONFIG, "run", progress=False)
    assert max(saved_iterations()) == iteration
    resume_ends_as(whole)


def test_a_failure_in_the_middle_of_an_iteration_loses_only_its_steps(trouble):
    config = changed(CONFIG, {"loop.steps_per_iter": 4, "num_seeds": 1})
    worldmodel.train(config, "whole", progress=False)
    trouble(2 + 3 * 4 + 2, unplugged)
    with pytest.raises(InputError, match="unplugged"):
        worldmodel.train(config, "run", progress=False)
    assert saved_iterations() == [3]
    Fragile.trouble = None
    worldmodel.train(config, "run", resume=True, progress=False)
    assert_same_run("run", "whole")


class Unrewarding(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    observation_space = gymnasium.spaces.Dict(
        dict.fromkeys(("observation", "achieved_goal", "desired_goal"), action_space)
    )

    def reset(self, seed=None, options=None):
        return dict.fromkeys(self.observation_space, np.zeros(1, np.float32)), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, True, {"is_success": False}

    def compute_reward(self, achieved, desired, info):
        raise ZeroDivisionError("no scale")


def test_a_goals_reward_that_raises_gives_one_message_and_saves_nothing_learned_from_it(capfd):
    config = tiny_soft("sac", {"name": Unrewarding}, agent__her={}, num_seeds=1, checkpoint={"every": 10})
    message = "Unrewarding failed: computing another goal's outcome raised ZeroDivisionError: no scale"
    with pytest.raises(InputError, match=message) as failure:
        worldmodel.train(config, "run", progress=False)
    assert (len(failure.value.problems), saved_iterations()) == (1, [10])
    assert "Traceback" not in capfd.readouterr().err


def test_nothing_learned_from_a_failed_reward_is_saved_when_a_step_fails_too():
    class Dying(Unrewarding):
        asked = 0

        def step(self, action):
            return unplugged(action) if Dying.asked >= 4 else super().step(action)

        def compute_reward(self, achieved, desired, info):
            Dying.asked += 1
            return unplugged(info) if Dying.asked >= 4 else np.zeros(len(achieved))

    config = tiny_soft("sac", {"name": Dying}, agent__her={}, num_seeds=1, checkpoint={"every": 10})
    with pytest.raises(InputError, match="unplugged"):
        worldmodel.train(config, "run", progress=False)
    assert saved_iterations() == [10]


@pytest.mark.parametrize(
    ("what", "message"),
    [
        (unplugged, "step raised ConnectionError"),
        (lambda result: (result[0], np.nan, *result[2:]), "step returned the reward nan"),
        (lambda result: (result[0] + np.inf, *result[1:]), "step returned an observation that is NaN or infinite"),
        (lambda result: (np.zeros(2), *result[1:]), "step returned an observation of shape (2,)"),
        (lambda result: result[:4], "step returned 4 values"),
        (lambda _: sys.exit(3), "SystemExit"),
    ],
)
def test_every_command_names_the_environment_in_one_line(trouble, capfd, what, message):
    trouble(5, what)
    with pytest.raises(InputError) as failure:
        worldmodel.collect(CONFIG, 20, random=True)
    assert ("Fragile failed" in str(failure.value), message in str(failure.value)) == (True, True)
    trouble(5, what)
    with pytest.raises(InputError, match="under random actions"):
        worldmodel.check_env(Fragile)
    assert "Traceback" not in capfd.readouterr().err


def test_a_failure_in_the_first_evaluation_leaves_the_old_run_or_nothing(whole, trouble):
    before = snapshot(whole)
    for folder in (whole, "new"):
        trouble(1, unplugged)
        with pytest.raises(InputError, match=r"unplugged[^.]*\.py[^.]*$"):
            worldmodel.train(CONFIG, folder, overwrite=True, progress=False)
    assert (snapshot(whole), Path("new").exists()) == (before, False)
    trouble(1, unplugged)
    with pytest.raises(InputError, match="Fragile failed"):
        worldmodel.evaluate_run(whole, overrides={"env.name": Fragile})


@pytest.mark.parametrize("sent", [[signal.SIGTERM], [signal.SIGINT, signal.SIGINT]])
def test_a_hung_step_answers_signals_and_its_run_is_saved(whole, trouble, monkeypatch, recwarn, sent):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.3 if len(sent) == 1 else 1000)
    released, first = threading.Event(), threading.Lock()

    def hang(result):
        for number in sent if first.acquire(blocking=False) else ():
            os.kill(os.getpid(), number)
            time.sleep(0.3)
        released.wait(60)
        return result

    trouble(60, hang)
    try:
        with pytest.raises(SystemExit if len(sent) == 1 else KeyboardInterrupt):
            worldmodel.train(CONFIG, "run", progress=False)
    finally:
        released.set()
    assert 20 <= max(saved_iterations()) < 40
    assert len(sent) == 2 or any("Fragile was abandoned" in str(each.message) for each in recwarn)
    resume_ends_as(whole)


def test_a_failure_of_the_evaluations_own_environment_saves_the_training(trouble):
    trouble(3, unplugged)
    with pytest.raises(InputError, match="Fragile failed"):
        worldmodel.train(trivial({"name": Drift}, eval={"env": {"name": Fragile}, "episodes": 1}), "run")
    assert saved_iterations() == [20]


def test_a_hang_while_the_environment_is_made_answers_a_signal(monkeypatch):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.1)
    with pytest.raises(SystemExit, match="75"):
        worldmodel.train(trivial({"name": lambda: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(60))}))


def test_a_hang_while_a_video_is_drawn_answers_a_signal_and_saves(monkeypatch):
    class Slow(Shift):
        drawn = 0

        def __init__(self, render_mode=None):
            super().__init__(1)

        def render(self):
            Slow.drawn += 1
            if Slow.drawn > 2:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(60)
            return np.zeros((4, 4, 3), np.uint8)

    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.1)
    with pytest.raises(SystemExit, match="75"):
        worldmodel.train(trivial({"name": Slow}, num_seeds=1, eval__video_every=20), "run")
    assert (saved_iterations(), Path("run/videos/run-0/20.gif").exists()) == ([20], False)


HANGING = """
import os, signal, time
from probes import Shift
from worldmodel.runtime import signals
signals.GRACE_SECONDS = 0.5

class Hanging(Shift):
    def step(self, action):
        if self.count == 30:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1000)
        return super().step(action)
"""


def test_the_process_exits_though_a_step_hangs():
    Path("hanging.py").write_text(HANGING)
    command = [*COMMAND, "train", saved(trivial({"name": "hanging:Hanging"})), "-o", "run"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run(command, capture_output=True, text=True, env=env, timeout=300)
    assert (process.returncode, "Traceback" in process.stderr) == (75, False), process.stderr
    assert max(saved_iterations()) >= 20


def test_a_callback_that_raises_costs_no_work():
    with pytest.raises(ZeroDivisionError):
        worldmodel.train(trivial(), "run", on_eval=lambda steps, *_: 1 / (steps - 40), progress=False)
    assert saved_iterations() == [40]


class Rotten(Constant):
    time_limit = None

    def reset(self, key):
        return 0, jnp.ones(1, bool)

    def step(self, key, state, action):
        return Step(state + 1, jnp.ones(1, bool), jnp.where(state == 25, jnp.nan, 1.0), False)


def test_a_nan_reward_is_blamed_on_the_environment(cli):
    config = trivial({"name": f"{__name__}:Rotten"})
    status, _, error = cli("train", saved(config), "-o", "run")
    assert (status, "Rotten returned a reward that is NaN" in error, "step size" in error) == (2, True, False)
    assert "returned a reward that is NaN" in cli("report", "run")[1]
    _, _, error = cli("train", saved(config), "-o", "long", "--set", "eval.max_steps=30")
    assert ("Rotten returned a reward" in error, "step size" in error) == (True, False)
    cli("train", saved(trivial(), "sound.json"), "-o", "old")
    before = snapshot("old")
    assert (cli("train", "config.json", "-o", "old", "--overwrite")[0], snapshot("old")) == (2, before)


class Lever(Fragile):
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def step(self, action):
        assert np.isfinite(action).all()
        return super().step(action[0])


@pytest.mark.parametrize("env", [Dial, Lever])
def test_a_diverged_agent_is_not_blamed_on_the_environment(env):
    config = tiny_soft("sac", {"name": env}, agent={"actor_lr": 1e30, "critic_lr": 1e30}, num_seeds=1)
    results = worldmodel.train(config, progress=False)
    assert (results["runs"][0]["status"], results["meta"]["env_failures"]) == ("diverged", [])


def test_copies_of_a_python_environment_are_budgeted(monkeypatch):
    class Heavy(Shift):
        def __init__(self):
            super().__init__()
            self.ballast = np.ones(50_000_000, np.uint8)

    monkeypatch.setenv("WORLDMODEL_MEMORY_GB", "0.5")
    with pytest.raises(InputError, match=r"lower eval\.episodes"):
        worldmodel.train(trivial({"name": Heavy}, eval__episodes=64))
    with pytest.raises(InputError, match=r"lower loop\.num_envs"):
        worldmodel.train(trivial({"name": Heavy}, eval__episodes=1, num_seeds=1, loop__num_envs=20))


def test_an_evaluation_that_cannot_fit_is_refused(cli, monkeypatch):
    monkeypatch.setenv("WORLDMODEL_MEMORY_GB", "1")
    cli("train", saved(tiny()), "-o", "run")
    for command in (["eval", "run", "--episodes"], ["train", "config.json", "--set"]):
        for episodes in ("1000000000", "10000000"):
            status, _, error = cli(*command, f"eval.episodes={episodes}" if "train" in command else episodes)
            assert (status, "of memory" in error, "episodes" in error) == (2, True, True)
