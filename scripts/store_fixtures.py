"""Store tiny runs in tests/stored. Existing ones are never replaced.

python scripts/store_fixtures.py            a run of each family, once stopped and once finished
python scripts/store_fixtures.py RELEASE    with that release's checkout and tests/ on PYTHONPATH:
                                            stopped runs, each with what its policy did
"""

import contextlib
import json
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

import worldmodel

STORED = Path(__file__).resolve().parents[1] / "tests" / "stored"
NETWORK = {"hidden_layers": 1, "hidden_units": 4}
STEADY = {"optimiser": {"eps": 1e-3}}  # so that another processor's rounding is not amplified
GRID, POINT = {"name": "OpenGrid", "grid_size": 3}, {"name": "Reacher", "max_episode_steps": 7}
TWO_NETWORKS = {"batch_size": 4, "actor_network": NETWORK, "critic_network": NETWORK, **STEADY}
SHARED: dict[str, Any] = {
    "steps": 60,
    "num_seeds": 1,
    "loop": {"learning_starts": 10, "buffer_size": 20},
    "eval": {"every": 20, "episodes": 2, "max_steps": 5, "model_errors": False},
    "checkpoint": {"keep": 1},
}
RSSM = {"kind": "rssm", "recurrent_units": 4, "num_latents": 2, "num_classes": 3, "encoder_layers": 1}
FAMILIES: dict[str, dict[str, Any]] = {
    "rssm-actor-critic": {
        "env": GRID,
        "agent": {
            **{"kind": "model_based", "batch_size": 2, "window_length": 3, "horizon": 2},
            "model": RSSM | {"network": NETWORK, "reward_head": {"loss": "mse"}, **STEADY},
            "learner": {"kind": "actor_critic", "network": NETWORK, "critic_head": {"bins": 5, "limit": 2}, **STEADY},
        },
    },
    "perfect-mcts": {
        "env": GRID,
        "agent": {
            **{"kind": "model_based", "batch_size": 2, "horizon": 2, "model": {"kind": "perfect"}},
            **{"learner": {"network": NETWORK}, "planner": {"kind": "mcts", "simulations": 2}},
        },
    },
    "ensemble-sac": {
        "env": POINT,
        "agent": {
            **{"kind": "model_based", "batch_size": 2, "horizon": 2, "real_batch_size": 2},
            "model": {"kind": "ensemble", "members": 2, "head_units": 4, "network": NETWORK, "bonus": 0.5, **STEADY},
            "learner": {"kind": "sac", "eval_averaging": 0.1, "network": NETWORK, **STEADY},
        },
        "loop": SHARED["loop"] | {"bursts": {"length": 2}},
    },
    "grid-dqn": {
        "env": GRID,
        "agent": {
            **{"kind": "model_based", "batch_size": 2, "window_length": 3, "horizon": 2, "real_batch_size": 2},
            "model": {"kind": "grid", "history": 3, "cell_units": 8, "summary_units": 8, "bonus": 0.5, **STEADY},
            "learner": {
                "anchors": 1,
                "real_n_step": 2,
                "dueling": True,
                "rollout_lambda": 0.8,
                "network": NETWORK,
                **STEADY,
            },
        },
    },
    "rssm-pixels": {
        "env": {"name": "gymnax/Catch-bsuite", "pixels": 10},
        "agent": {
            **{"kind": "model_based", "batch_size": 2, "window_length": 3, "horizon": 2},
            "model": RSSM | {"encoder": "image", "image": {"depth": 1}, "network": NETWORK, **STEADY},
            "learner": {"network": NETWORK, **STEADY},
        },
    },
    "sac-hindsight": {"env": POINT, "agent": {"kind": "sac", "her": {}, **TWO_NETWORKS}},
    "crl": {"env": POINT, "agent": {"kind": "crl", "batch_size": 4, "repr_dim": 2, "network": NETWORK, **STEADY}},
    "td3-population": {
        "env": POINT,
        "agent": {"kind": "td3", **TWO_NETWORKS},
        "population": {"size": 2, "pbt": {"every": 10, "episodes": 2}},
    },
    "rebrac": {
        "env": POINT,
        "agent": {"kind": "rebrac", **TWO_NETWORKS},
        "dataset": {"path": "data.npz"},
        "offline_updates": 10,
    },
}
OBSERVATION: dict[str, Any] = {"kind": "model_based", "batch_size": 4, "horizon": 2, "learner": {"network": NETWORK}}
OBSERVATION["model"] = {"kind": "observation", "network": NETWORK}
SPACES: dict[str, dict[str, Any]] = {
    "masks": {"env": {"name": "stored_tasks:Masked"}, "agent": OBSERVATION},
    "text": {"env": {"name": "stored_tasks:WithText"}, "agent": OBSERVATION},
    "wrappers": {"env": {"name": "stored_tasks:wrapped"}, "agent": OBSERVATION},
    "images": {"env": {"name": "stored_tasks:Pictures"}, "agent": OBSERVATION | {"model": {"kind": "replay"}}},
    "integer-box": {"env": {"name": "stored_tasks:Whole"}, "agent": {"kind": "sac", **TWO_NETWORKS}},
}
SPACES["images"]["agent"].pop("horizon")
LATENT = {"kind": "latent", "num_latents": 2, "num_classes": 3, "network": NETWORK}
# `auto`, in a suite, and with a sweep over an option that later went.
AUTO: dict[str, Any] = {
    **{"suite": "quick", "tasks": "Pendulum-v1", "sweep": {"agent.model.max_usual_disagreement": [0.05, None]}},
    "agent": {"model": {"head_units": 4, "network": NETWORK}, "learner": {"network": NETWORK}},
}
OF_RELEASES = {
    "c4e747d": SPACES,
    "afe109f": SPACES
    | FAMILIES
    | {"latent-dqn": {"env": GRID, "agent": OBSERVATION | {"model": LATENT}}, "suites/auto": AUTO},
}


def stop_at_40(steps: int, *_: Any) -> None:
    if steps == 40:
        raise KeyboardInterrupt


def store(name: str, config: dict[str, Any], with_actions: bool = False) -> None:
    if "dataset" in config:
        worldmodel.collect({"env": config["env"], "agent": {"kind": "td3"}}, 28, "data.npz", random=True)
    worldmodel.train(config, "stopped", on_eval=stop_at_40, progress=False)
    if with_actions:
        store_actions("stopped")
    else:
        worldmodel.train(config, "whole", progress=False)
    archive(name)


def store_actions(run: str, rows: np.ndarray | None = None) -> None:
    """What the run's policy does in four steps of eight episodes, on the `rows` [4, 8, ...] or on random ones."""
    planless = {"agent.planner": None} if worldmodel.load(run)["config"]["agent"].get("planner") else {}
    policy = worldmodel.load_policy(run, trust_code=True, overrides=planless)
    spec = policy.setup.task.obs_spec
    if rows is None:
        random, shape = np.random.default_rng(0), (4, 8, *spec.shape)
        is_real = spec.dtype == np.float32  # then they are spread widely, or a barely trained policy has one action
        rows = (
            10 * random.normal(size=shape) if is_real else random.integers(0, 2 if spec.dtype == bool else 256, shape)
        )
        rows = rows.astype(spec.dtype)
    masks = {"action_mask": np.ones((8, 3), bool)} if getattr(policy.setup.task, "masks", None) else {}
    actions = [policy(row, jax.random.key(0), **masks) for row in rows]
    np.savez_compressed("acted.npz", observations=rows, actions=actions)


def archive(name: str) -> None:
    for path in (*Path().glob("*/curve.png"), *Path().glob("*/.lock")):
        path.unlink()
    for note in Path().rglob("commit_success.txt"):  # orbax writes this machine's paths into it
        note.write_text("")
    for layout in Path().rglob("waves.json"):
        layout.write_text(json.dumps(json.loads(layout.read_text()) | {"folder": "."}))
    for manifest in Path().rglob("manifest.json"):
        stored = json.loads(manifest.read_text())
        stored["checksums"] |= {name: 0 for name in stored["checksums"] if name.endswith("commit_success.txt")}
        manifest.write_text(json.dumps(stored))
    shutil.make_archive(str(STORED / name), "zip")


def without(text: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {without(text, key): without(text, each) for key, each in value.items()}
    if isinstance(value, list):
        return [without(text, each) for each in value]
    return value.replace(text, "") if isinstance(value, str) else value


def store_fit(name: str, with_policy: bool = False) -> None:
    """A fitted run, a table to fill in, and its forecast. With a policy, the log has a switch beside its pump."""
    log = pd.DataFrame({"pump": np.random.default_rng(0).uniform(0, 10, 100)})
    log["level"] = log.pump.shift(fill_value=5).ewm(alpha=0.3).mean() ** 2
    log = log.assign(drain=log.index % 3 // 2, reward=-log.level) if with_policy else log
    log.to_csv("log.csv", index=False)
    columns: Any = {"actions": "pump,drain", "reward": "reward"} if with_policy else {"actions": "pump"}
    small = {"offline_updates": 10, "agent.model.history": 2, "agent.window_length": 4, "agent.model.network": NETWORK}
    worldmodel.fit("log.csv", "fitted", observations="level", **columns, horizon=5, overrides=small)
    log[:10].assign(level=log.level[:5]).to_csv("plan.csv", index=False)
    worldmodel.forecast("fitted", "plan.csv", "forecast.csv")
    if with_policy:
        brief = {"offline_updates": 10, "agent.learner.network": NETWORK, "checkpoint.keep": 0}
        worldmodel.train(None, "policy", model="fitted", overrides=brief)
        store_actions("policy", log.level[:32].to_numpy(np.float32).reshape(4, 8, 1))
    here = f"{Path.cwd()}/"
    for path in sorted(Path().glob("*/*")):  # a fit records where its data lie
        if path.name == "checkpoints":
            shutil.rmtree(path)
        elif path.suffix in (".html", ".png"):
            path.unlink()
        elif path.suffix == ".pkl":
            path.write_bytes(pickle.dumps(without(here, pickle.loads(path.read_bytes()))))
        else:
            path.write_text(path.read_text().replace(here, ""))
        assert not path.exists() or here.encode() not in path.read_bytes(), path
    archive(name)


def jobs_of(release: str | None) -> dict[str, Callable[[str], None]]:
    if release is None:
        runs = {name: partial(store, config=SHARED | config) for name, config in FAMILIES.items()}
        return {**runs, "logs/fitted": store_fit}
    runs = {name: partial(store, config=SHARED | x, with_actions=True) for name, x in OF_RELEASES[release].items()}
    runs |= {"logs/fitted": partial(store_fit, with_policy=True)} if hasattr(worldmodel, "fit") else {}
    return {f"{release}/{name}": job for name, job in runs.items()}


if __name__ == "__main__":
    for name, job in jobs_of(sys.argv[1] if sys.argv[1:] else None).items():
        if not (STORED / f"{name}.zip").exists():
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                job(name)
