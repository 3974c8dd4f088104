"""Store a tiny run of each family in tests/stored, once stopped and once finished. Existing ones are never replaced."""

import contextlib
import json
import pickle
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import worldmodel
from worldmodel.experiment.checkpoints import checksums_of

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


def stop_at_40(steps: int, *_: Any) -> None:
    if steps == 40:
        raise KeyboardInterrupt


def store(name: str, config: dict[str, Any]) -> None:
    if "dataset" in config:
        worldmodel.collect({"env": config["env"], "agent": {"kind": "td3"}}, 28, "data.npz", random=True)
    worldmodel.train(config, "stopped", on_eval=stop_at_40, progress=False)
    worldmodel.train(config, "whole", progress=False)
    archive(name)


def archive(name: str) -> None:
    for path in (*Path().glob("*/curve.png"), *Path().glob("*/.lock")):
        path.unlink()
    for note in Path().rglob("commit_success.txt"):  # orbax writes this machine's paths into it
        note.write_text("")
    for layout in Path().rglob("waves.json"):
        layout.write_text(json.dumps(json.loads(layout.read_text()) | {"folder": "."}))
    for manifest in Path().rglob("manifest.json"):
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"checksums": checksums_of(manifest.parent)}))
    shutil.make_archive(str(STORED / name), "zip")


def without(text: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {without(text, key): without(text, each) for key, each in value.items()}
    if isinstance(value, list):
        return [without(text, each) for each in value]
    return value.replace(text, "") if isinstance(value, str) else value


def store_fit() -> None:
    """A fitted run, a table to fill in, and its forecast."""
    log = pd.DataFrame({"pump": np.random.default_rng(0).uniform(0, 10, 100)})
    log["level"] = log.pump.shift(fill_value=5).ewm(alpha=0.3).mean() ** 2
    log.to_csv("log.csv", index=False)
    small = {"offline_updates": 10, "agent.model.history": 2, "agent.window_length": 4, "agent.model.network": NETWORK}
    worldmodel.fit("log.csv", "fitted", observations="level", actions="pump", horizon=5, overrides=small)
    log[:10].assign(level=log.level[:5]).to_csv("plan.csv", index=False)
    worldmodel.forecast("fitted", "plan.csv", "forecast.csv")
    shutil.rmtree("fitted/checkpoints")
    for picture in ("fitted.html", "curve.png"):
        Path("fitted", picture).unlink()
    here = f"{Path.cwd()}/"
    for path in Path("fitted").iterdir():  # a fit records where its data lie
        if path.suffix == ".pkl":
            path.write_bytes(pickle.dumps(without(here, pickle.loads(path.read_bytes()))))
        else:
            path.write_text(path.read_text().replace(here, ""))
        assert here.encode() not in path.read_bytes(), path
    archive("logs/fitted")


if __name__ == "__main__":
    jobs = {name: partial(store, name, SHARED | config) for name, config in FAMILIES.items()}
    for name, job in (jobs | {"logs/fitted": store_fit}).items():
        if not (STORED / f"{name}.zip").exists():
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                job()
