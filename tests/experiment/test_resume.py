import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from helpers import COMMAND, assert_same_run, saved, snapshot, tiny, trivial
from probes import Constant

import worldmodel
from worldmodel import InputError, Step
from worldmodel.experiment import checkpoints
from worldmodel.experiment.experiment import Experiment
from worldmodel.results.folder import RunFolder

CONFIG = trivial(num_seeds=4, steps=100, checkpoint={"every": 30})


def train(output, config=CONFIG, stop_at=None, **options):
    def interrupt(steps, *_):
        if steps == stop_at:
            os.kill(os.getpid(), signal.SIGINT)

    return worldmodel.train(config, output, on_eval=interrupt, progress=False, **options)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    train(folder)
    return folder


@pytest.mark.thorough
def test_an_interrupt_keeps_the_results_and_resumes_exactly_on_other_devices(whole, monkeypatch):
    monkeypatch.setattr(checkpoints, "CHUNK_BYTES", 2000)
    results = train("run", stop_at=40, resume=True)
    assert (results["meta"]["finished"], results["metrics"]["steps"][:, 0].tolist()) == (False, [0, 20, 40])
    assert len(list(Path("run/checkpoints/wave-0/40").glob("part-*"))) > 1
    evaluated = []
    worldmodel.train(CONFIG, "run", resume=True, devices=2, on_eval=lambda steps, *_: evaluated.append(steps))
    assert evaluated == [60, 80, 100]
    assert_same_run("run", whole)
    assert sorted(path.name for path in Path("run/checkpoints/wave-0").iterdir()) == ["100", "90"]


def test_a_finished_run_is_left_alone_and_can_be_extended(whole):
    train("run", overrides={"steps": 47})
    before = snapshot("run")
    assert train("run", overrides={"steps": 47}, resume=True)["meta"]["finished"]
    assert snapshot("run") == before
    train("run", resume=True)
    assert_same_run("run", whole)


def test_resuming_in_a_later_wave(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Experiment, "waves", lambda self: [[0, 1], [2, 3]])
        train("whole")

        def stop_in_the_second(steps, metrics, policy):
            if steps == 40 and policy.runs == [2, 3]:
                raise KeyboardInterrupt

        assert not worldmodel.train(CONFIG, "run", on_eval=stop_in_the_second)["meta"]["finished"]
    train("run", resume=True)
    assert_same_run("run", "whole")


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete", "manifest"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(whole, damage):
    train("run", stop_at=80)
    newest = Path("run/checkpoints/wave-0/80")
    victim = newest / ("manifest.json" if damage == "manifest" else "part-0.npz")
    data = victim.read_bytes()
    victim.write_bytes(data[:99] + bytes([data[99] ^ 1]) + data[100:] if damage == "flip" else data[:99])
    if damage == "delete":
        victim.unlink()
    evaluated = []
    with pytest.warns(UserWarning, match="wave-0/80 is damaged"):
        worldmodel.train(CONFIG, "run", resume=True, on_eval=lambda steps, *_: evaluated.append(steps))
    assert evaluated == [80, 100]
    assert_same_run("run", whole)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": {"agent.lr": 0.5}}, "agent.lr was 0.001 and is now 0.5"),
        ({"overrides": {"steps": 99}}, "steps was 100 and is now 99"),
        ({"seed": 1}, "seed was 0"),
        ({"only": [1]}, "other runs"),
        ({"overwrite": True}, "choose one"),
    ],
)
def test_other_changes_are_refused_by_name(whole, options, message):
    before = snapshot(whole)
    with pytest.raises(InputError, match=message):
        train(whole, resume=True, **options)
    assert snapshot(whole) == before


def test_a_finished_run_without_checkpoints_is_never_trained_over(whole):
    shutil.copytree(whole, "run", ignore=shutil.ignore_patterns("checkpoints"))
    assert train("run", resume=True)["meta"]["finished"]
    with pytest.raises(InputError, match="no checkpoints"):
        train("run", resume=True, overrides={"steps": 200})
    assert_same_run("run", whole)


def command(*flags):
    return [*COMMAND, "train", saved(CONFIG), "-o", "run", "--resume", *flags]


def test_two_processes_cannot_write_one_folder():
    with RunFolder("run").locked():
        second = subprocess.run(command(), capture_output=True, text=True)
    assert (second.returncode, "another process is writing" in second.stderr) == (2, True)


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGINT"])
def test_the_other_signals_also_exit_75_after_a_checkpoint(cli, monkeypatch, name):
    monkeypatch.setattr(
        "worldmodel.experiment.observers.Progress.advance", lambda *_: signal.raise_signal(signal.Signals[name])
    )
    assert cli("train", saved(CONFIG), "-o", "run")[0] == 75
    assert Path("run/checkpoints/wave-0/1/manifest.json").exists()


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 75), ("SIGKILL", -9)])
def test_a_signalled_process_resumes_exactly(whole, name, status):
    with subprocess.Popen(command(), stderr=subprocess.PIPE, text=True) as process:
        # The first checkpoint is being written, or just was.
        while not Path("run/checkpoints/wave-0").exists() and process.poll() is None:
            time.sleep(0.001)
        process.send_signal(getattr(signal, name))
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == status
    assert name == "SIGKILL" or any(Path("run/checkpoints/wave-0").glob("*/manifest.json"))
    train("run", resume=True)
    assert_same_run("run", whole)


@pytest.mark.thorough
def test_resuming_is_exact_as_shipped():
    """With XLA's optimisations, JAX's own generator and the cache of programs, which most tests go without."""
    shipped = {name: value for name, value in os.environ.items() if not name.startswith(("XLA_", "JAX_"))}
    shipped["WORLDMODEL_CACHE"] = str(Path("cache").absolute())
    config = saved(tiny("observation", steps=5000, eval__every=250))
    train = [sys.executable, "-m", "worldmodel", "train", config, "--resume", "-o"]
    with subprocess.Popen([*train, "run"], env=shipped) as process:
        log = Path("run/metrics.jsonl")
        while process.poll() is None and not (log.exists() and len(log.read_text().splitlines()) >= 2):
            time.sleep(0.002)
        process.terminate()
    assert process.returncode == 75 and 0 < worldmodel.load("run")["metrics"]["updates"][-1, 0] < 4990
    # Later launches trace nothing, even for more steps.
    untraceable = "from worldmodel.loop.loop import Loop; del Loop.init, Loop.act, Loop.observe, Loop.learn"
    for folder in ("run", "whole"):
        launch = f"from worldmodel.cli.main import main; exit(main({[*train[3:], folder, '--set=steps=5100']}))"
        subprocess.run([sys.executable, "-c", f"{untraceable}; {launch}"], env=shipped, check=True)
    assert_same_run("run", "whole")


def test_a_full_disk_gives_a_message_and_loses_nothing(whole):
    train("run", stop_at=40)
    # Room for the results and parameters, but not for a checkpoint.
    limit = max(path.stat().st_size for path in whole.glob("*.pkl")) + 1000
    assert max(path.stat().st_size for path in whole.glob("checkpoints/**/*")) > limit
    limited = f"import os, resource, sys; resource.setrlimit({resource.RLIMIT_FSIZE}, ({limit}, {limit})); "
    process = subprocess.run(
        [sys.executable, "-c", limited + "os.execv(sys.argv[1], sys.argv[1:])", *command()],
        capture_output=True,
        text=True,
        env=os.environ | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "1000"},
    )
    assert (process.returncode, "Traceback" in process.stderr) == (2, False), process.stderr
    assert "cannot write run/checkpoints/wave-0/60: File too large" in process.stderr
    train("run", resume=True)
    assert_same_run("run", whole)


def test_a_state_may_hold_random_keys():
    class Noisy(Constant):
        def reset(self, key):
            return key, jnp.ones(1, bool)

        def step(self, key, state, action):
            return Step(jax.random.split(state)[0], jnp.ones(1, bool), jax.random.uniform(state), False)

    config = tiny("perfect", {"name": Noisy, "action_repeat": 2}, num_seeds=1)
    train("whole", config)
    train("run", config, stop_at=20)
    train("run", Path("run/config.json"), env=Noisy, resume=True)
    assert_same_run("run", "whole")
