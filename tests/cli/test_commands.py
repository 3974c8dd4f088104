import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_run, made_up_results, saved, snapshot, tiny, trivial

from worldmodel.runtime.files import write_pickle

FLAT = {
    **{"environment": "ProcMaze", "env_config": {"grid_size": 3}, "episodic_env": True, "num_seeds": 2},
    **{"num_steps": 50, "training_start_time": 15, "eval_frequency": 20, "eval_steps": 5, "save_frequency": 25},
    **{"num_hidden_layers": 1, "num_hidden_units": 8, "buffer_size": 100, "num_features": 2, "feature_width": 3},
}


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_train_writes_the_run_folder_and_its_config_repeats_the_run(cli):
    status, output, error = cli("train", saved(trivial(), "my run é.json"), "-s", 3, "--set", "steps=50")
    folder = Path("runs/my run é")
    assert (status, "last score" in output, "compiling" in error, "steps/s" in error) == (0, True, True, True)
    names = {"config.json", "results.pkl", "metrics.jsonl", "params.pkl", "curve.png", "checkpoints"}
    assert {path.name for path in folder.glob("[!.]*")} == names

    opened = "import pickle, sys; [pickle.load(open(f, 'rb')) for f in sys.argv[1:]]; print(*sys.modules)"
    modules = python("-c", opened, folder / "results.pkl", folder / "params.pkl").stdout.split()
    assert {"numpy", "jax", "worldmodel", "environments"} & set(modules) == {"numpy"}
    results = pickle.loads((folder / "results.pkl").read_bytes())
    assert (results["format"], results["config"]) == (2, json.loads((folder / "config.json").read_text()))
    assert results["runs"] == [{"seed": 3, "index": i, "variant": None, "sweep": {}, "status": "ok"} for i in (0, 1)]
    assert {(values.shape, values.dtype.kind) for values in results["metrics"].values()} == {((4, 2), "f")}
    assert results["metrics"]["steps"][:, 0].tolist() == [0, 20, 40, 50]
    assert min(results["meta"]["compile_seconds"], results["meta"]["training_seconds"]) > 0

    assert cli("train", "-c", folder / "config.json", "-o", "again")[0] == 0
    assert_same_run(folder, "again")


@pytest.mark.parametrize(
    ("keys", "agent_type", "parts"),
    [
        ({}, "ER", None),
        ({"rollout_length": 2}, "perfect_model", None),
        pytest.param(
            {"obs_prediction_weight": 1, "binary_obs": False},
            "simple_model",
            {"next_obs", "reward", "termination"},
            marks=pytest.mark.thorough,
        ),
        ({"latent_type": "categorical"}, "latent_model", {"phi", "next_phi", "reward", "termination", "obs"}),
    ],
)
def test_a_flat_config_also_writes_the_papers_files(cli, keys, agent_type, parts):
    assert cli("train", "-c", saved(FLAT | keys), "-s", 4, "-o", "out.1")[0] == 0
    out, params = (pickle.loads(Path(f"out.1.{ending}").read_bytes()) for ending in ("out", "params"))
    assert (FLAT | keys | {"agent_type": agent_type, "seed": 4}).items() <= vars(out["config"]).items()
    assert (out["format"], out["metrics"]["eval_times"]) == (2, [20, 40, 50])
    assert [rates.shape for rates in out["metrics"]["reward_rates"]] == [(2,)] * 3
    assert [tree["linear_1"]["w"].shape for tree in params["Q"]] == [(8, 5)] * 2
    assert [set(model) for model in params.get("model", [])] == ([parts] * 2 if parts else [])


@pytest.mark.parametrize(
    "name", ["ER", "perfect_model", "simple_model", "categorical_latent_model", "gaussian_latent_model"]
)
def test_the_published_configs_are_accepted_as_they_are(cli, reference, name):
    status, output, error = cli("train", "-c", reference / "published" / f"{name}.json", "--dry-run")
    assert (status, json.loads(output)["steps"], "30 runs" in error, "warning" in error) == (0, 10**6, True, False)


def test_a_flat_config_that_mistakes_its_task_is_warned(cli):
    _, _, error = cli("train", saved(FLAT), "--set", "episodic_env=false", "--dry-run")
    assert "warning: ProcMaze is episodic, but the config treats it as continuing" in error


def test_a_dry_run_describes_and_writes_nothing(cli):
    status, output, error = cli("train", "paper-procmaze-replay-high", "--dry-run")
    assert (status, json.loads(output)["agent"]["batch_size"]) == (0, 320)
    assert "learner 94,405" in error  # 64·200 + 2·200² + 200·5 weights, and 605 biases
    assert "replay 13.8 MB" in error  # 100,000 rows of 64 + 64 + 4 + 4 + 1 + 1 bytes
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: COMMAND"),
        ("train", "give one config"),
        ("train missing.json", "no file or preset 'missing.json'"),
        ("train old", "is a folder"),
        ("train quickstart --sed 1", "unrecognized arguments: --sed"),
        ("train quickstart --set seeds=3", "did you mean 'seed' or 'num_seeds'?"),
        ("train flat", "did you mean 'flat.json'?"),
        ("train quickstart --seed x", "not a whole number"),
        ("train quickstart --set stepz=1 -o old --overwrite", "did you mean 'steps'"),
        ("train quickstart --set env.name=gymnax/Pendulum-v1", "dqn needs discrete actions"),
        ("train quickstart --set agent.model.learn_obs_std=true", "has no effect"),
        ("train quickstart --set eval.env.name=OpenGrid", "eval.env: has observations [100]"),
        ("train quickstart --only 4", "numbered 0 to 3"),
        ("train quickstart --shard 2/2", "0 <= I < N"),
        ("train quickstart --devices 0", "--devices"),
        ("train quickstart -o old", "old/results.pkl exists"),
        ("train quickstart -o old --resume", "cannot resume"),
        ("train quickstart -o file/run", "is a file, not a folder"),
        ("train quickstart -o /proc/run", "cannot write /proc/run"),
        ("train flat.json -o paper", "paper.out exists"),
        ("plot missing -o a.png", "cannot read missing"),
        ("plot . -o a.png", "holds no results.pkl"),
        ("plot old -o file/a.png", "is a file"),
        ("report old -o old/results.pkl", "must end in .html"),
        ("export old --format csv -o old/results.pkl", "a run's own file"),
        ("collect quickstart --steps 5 -o a.npz", "pass --random"),
        ("collect quickstart --random --steps 5 -o data.npz", "data.npz exists"),
        ("collect quickstart --random --steps 1e14 -o a.npz", "lower --steps"),
        ("check-env ProcMaze --set grid_size=0", "env.grid_size"),
        ("eval old", "has no params.pkl"),
        ("submit quickstart --shards 5 --cluster local", "the number of runs"),
    ],
)
def test_bad_input_gives_one_message_and_changes_nothing(cli, arguments, message):
    write_pickle(Path("old/results.pkl"), made_up_results(tiny(), lambda *_: 0))
    saved(FLAT, "flat.json")
    for name in ("file", "paper.out", "data.npz"):
        Path(name).write_text("mine")
    before = snapshot("."), set(Path().iterdir())
    status, output, error = cli(*arguments.split())
    assert (status, output, error.count("\n")) == (2, "", 1), error
    assert message in error
    assert (snapshot("."), set(Path().iterdir())) == before


def test_a_configs_form_and_its_environment_are_refused_together(cli):
    _, _, error = cli("train", "quickstart", "--set", "stepz=1", "--set", "env.pipes=3")
    assert ("stepz" in error, "env.pipes" in error) == (True, True)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_read_only_folder_is_refused(cli):
    Path("locked").mkdir(0o500)
    assert "Permission denied" in cli("train", "quickstart", "-o", "locked")[2]


def test_overwrite_replaces_the_run_but_not_the_users_files_and_divergence_exits_1(cli):
    write_pickle(Path("run/snapshots/run-0/5.pkl"), {})
    mine = [Path("run/notes.txt"), Path("run/videos/talk.mp4"), Path("scratch/best/weights.pt")]
    for path in (*mine, stale := Path("scratch/wave-7/5/manifest.json")):
        write_pickle(path, "mine")
    Path("run/checkpoints").symlink_to(Path("scratch").absolute())
    status, _, error = cli("train", saved(trivial(agent__lr=1e30)), "-o", "run", "--overwrite")
    assert (status, "every run diverged" in error) == (1, True)
    assert all(map(Path.exists, mine)) and not stale.exists() and not Path("run/snapshots").exists()
    assert Path("scratch/wave-0").is_dir()


def test_collect_marks_time_limits_as_timeouts_and_follows_its_seed(cli):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        flags = ["--random", "--steps", "1e1", "--set", "env.max_episode_steps=4", "-s", seed]
        assert cli("collect", "quickstart", *flags, "-o", f"{name}.npz")[0] == 0
    a, b, c = (dict(np.load(f"{name}.npz")) for name in "abc")
    assert (np.flatnonzero(a["timeouts"]).tolist(), a["terminals"].any()) == ([3, 7], False)
    assert a["actions"].tolist() == b["actions"].tolist() != c["actions"].tolist()


def test_check_env_finds_a_module_in_the_working_directory(cli):
    Path("my_task.py").write_text("from probes import Counter\ndef make(length: int): return Counter(length)")
    status, output, _ = cli("check-env", "my_task:make", "--set", "length=3")
    assert (status, "800 terminations" in output) == (0, True)


@pytest.mark.parametrize(
    "arguments",
    ["--help", "train --help", "list", "plot r -o a.png", "report r -o a.html", "export r -o a.csv", "merge r -o m"],
)
def test_these_commands_never_import_jax(arguments):
    write_pickle(Path("r/results.pkl"), made_up_results(tiny(), lambda *_: 0))
    process = python("-X", "importtime", "-m", "worldmodel", *arguments.split())
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert (process.returncode, "argparse" in imported, "jax" in imported) == (0, True, False)
    assert process.stdout


def test_list(cli):
    words = cli("list")[1].split()
    assert {"quickstart", "paper-buttongrid-gaussian-low", "OpenGrid", "gymnax/Pong-misc", "perfect", "dqn"} <= set(
        words
    )


def test_a_users_environments_file_is_stepped_around_or_named():
    Path("environments.py").write_text("raise SystemExit('imported')")
    assert python("-m", "worldmodel", "list").returncode == 0
    assert "environments.py hides" in python("-c", "import worldmodel; worldmodel.train").stderr


def test_importing_sets_nothing_and_training_makes_a_device_per_core(monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    script = """
import jax, worldmodel, worldmodel.api.training
from worldmodel.runtime.devices import usable_cores
assert jax.config.jax_num_cpu_devices == -1
worldmodel.set_up_devices()
print(len(jax.devices("cpu")), usable_cores())
"""
    devices, cores = python("-c", script).stdout.split()
    assert devices == cores
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=5")
    assert python("-c", script).stdout.split()[0] == "5"


def test_none_is_a_norm_and_nan_is_refused_in_either_environment(cli):
    out = cli("train", saved(tiny("rssm")), "--dry-run", "--set", "agent.model.network.norm=none")[1]
    assert json.loads(out)["agent"]["model"]["network"]["norm"] == "none"
    flags = "--set", "eval.env.name=gymnax/CartPole-v1", "--set", "eval.env.gravity=nan"
    assert "eval.env.gravity: must be a finite number" in cli("train", "cartpole-replay", *flags)[2]


def test_merging_results_files_keeps_their_parameters_and_outputs_may_start_with_a_tilde(cli, monkeypatch):
    for number, name in enumerate("ab"):
        cli("train", saved(trivial()), "--only", number, "-o", name)
    assert "is one of the runs" in cli("merge", "a/results.pkl", "b/results.pkl", "-o", "a", "--overwrite")[2]
    cli("merge", "a/results.pkl", "b/results.pkl", "-o", "both")
    assert None not in pickle.loads(Path("both/params.pkl").read_bytes())["params"]
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    for command, name in (("plot", "x.png"), ("export", "x.csv"), ("report", "x.html")):
        assert cli(command, "both", "-o", f"~/{name}")[0] == 0 and Path("home", name).is_file()
