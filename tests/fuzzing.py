"""Seeded fuzzing of our readers: python fuzzing.py READER CASES [SEED]. Each input must load, or raise InputError.

The process caps its own memory, and each case's time.
"""

import copy
import io
import json
import pickle
import random
import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np

import worldmodel
from worldmodel import InputError
from worldmodel.config.loading.plan import make_plan
from worldmodel.config.loading.reading import parse_assignments

MAX_BYTES, MAX_SECONDS = 3_000_000_000, 10
ODD_VALUES = [None, True, -1, 0, 2, 1e308, 10**30, 0.5, float("nan"), "", "é ", "\0", "a.b", [], [[]], [1, "x"], {}]
ODD_VALUES += [{"kind": 1}, {"": {}}, {"a": None}, [None], ["x" * 300]]
CONFIG = {
    "extends": "quickstart",
    "env": {"name": "PanFlute", "num_pipes": 4},
    "agent": {
        "planner": {"kind": "mcts", "simulations": 3},
        "model": {"network": {"hidden_units": 3}, "extra_losses": {}},
    },
    "init_from": {"run": "x", "parts": ["model"], "freeze": ["model"]},
    "sweep": {"agent.learner.lr": [0.1, 0.2]},
    "variants": {"a": {"steps": 5000}, "b": {"extends": "cartpole-observation", "eval": {"env": {"name": "PanFlute"}}}},
}
POPULATION = {
    "extends": "pbt-pendulum",
    "population": {"size": 4, "search": {"tau": [0.1, 0.2]}, "pbt": {"every": 5}},
    "dataset": {"path": "x"},
    "eval": {"reference_scores": [0, 1]},
}
FLAT = {"environment": "PanFlute", "env_config": {"num_pipes": 3}, "rollout_length": 2, "num_steps": 5000}


def scrambled(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 1, 4, 40])
        data[at : at + length] = rng.choice([b"", rng.randbytes(length), b"\xff" * length, data[at : at + length] * 2])
    return bytes(data)


def with_odd_value(rng, tree, odd=ODD_VALUES):
    """One entry, at any depth, is replaced or removed."""
    tree = node = copy.deepcopy(tree)
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.75):
            break
        node = node[key]
    if rng.random() < 0.1:
        del node[key]
    else:
        node[key] = copy.deepcopy(rng.choice(odd))
    return tree


def odd_arrays(rows):
    numbers = [np.zeros(shape) for shape in ((), (0,), (rows,), (rows, 0), (rows, 1), (rows, 2, 2), (rows + 1,))]
    return [*numbers, *(np.full(rows, x) for x in (np.nan, np.inf, 1e300, -1, "text", 1j, True, b"x"))]


def configs(rng):
    config = rng.choice([CONFIG, POPULATION, FLAT])
    if rng.random() < 0.3:
        Path("input").write_bytes(scrambled(rng, json.dumps(config).encode(rng.choice(["utf-8", "utf-16"]))))
    else:
        Path("input").write_text(json.dumps(with_odd_value(rng, config)))
    make_plan("input")


def assignments(rng):
    text = rng.choice(['agent.model={"kind": "rssm"}', "sweep.agent.learner.lr=[1e-3,]", "steps=1e6", "env.name=x"])
    make_plan("quickstart", parse_assignments([scrambled(rng, text.encode()).decode(errors="surrogateescape")]))


def results(rng):
    plan = make_plan("quickstart", {"sweep": {"agent.learner.lr": [0.1, 0.2]}, "num_seeds": 1})
    runs = [run.description() | {"status": "ok"} for run in plan.runs()]
    metrics = {name: np.arange(6.0).reshape(3, 2) for name in ("steps", "updates", "seconds", "score")}
    meta = {"name": "a", "finished": True, "shards": [[0, 2]], "versions": {"jax": "1"}, "training_seconds": 1.0}
    meta |= {"paper_config": None, "datasets": {}, "code": {"a:B": 1}, "code_edited": ["a:B"]}
    task = {"env": plan.resolved["env"], "defaults": {"episodic": True, "max_episode_steps": 9}, "window": None}
    meta |= {"tasks": [task], "init_from": {"a": 1}, "warnings": ["a"], "checkpointed": [0]}
    stored = {"format": 1, "config": plan.resolved, "meta": meta, "runs": runs, "metrics": metrics}
    odd = ODD_VALUES + odd_arrays(3)
    data = (
        scrambled(rng, pickle.dumps(stored)) if rng.random() < 0.4 else pickle.dumps(with_odd_value(rng, stored, odd))
    )
    Path("input").write_bytes(data)
    worldmodel.export("input", "output.csv")
    worldmodel.plot("input")
    worldmodel.merge(["input"])


def columns(rng):
    data = {"observations": np.ones((6, 2)), "actions": np.ones((6, 1)), "rewards": np.ones(6)}
    data |= {"next_observations": np.ones((6, 2)), "terminals": np.arange(6) == 2, "timeouts": np.arange(6) == 5}
    return (data, scrambled) if rng.random() < 0.5 else (with_odd_value(rng, data, odd_arrays(6)), lambda _, x: x)


def npz(rng):
    (data, damage), file = columns(rng), io.BytesIO()
    rng.choice([np.savez, np.savez_compressed])(file, **data)
    Path("input").write_bytes(damage(rng, file.getvalue()))
    worldmodel.describe_dataset("input")


def hdf5(rng):
    import h5py

    (data, damage), file = columns(rng), io.BytesIO()
    with h5py.File(file, "w") as stored:
        stored.update({name: x.astype("S") if x.dtype.kind == "U" else x for name, x in data.items()})
    Path("input").write_bytes(damage(rng, file.getvalue()))
    worldmodel.describe_dataset("input")


def fuzz(reader, cases, seed=0):
    """How many loaded, and the failures by their last lines."""
    loaded, failures = 0, {}
    for case in range(cases):
        signal.alarm(MAX_SECONDS)  # its default action ends the process
        try:
            reader(random.Random(f"{seed} {case}"))
            loaded += 1
        except InputError:
            pass
        except Exception:
            lines = traceback.format_exc().splitlines()
            failures.setdefault(lines[-1][:60], f"case {case}:\n" + "\n".join(lines[-7:]))
    signal.alarm(0)
    return loaded, failures


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    warnings.simplefilter("ignore")
    loaded, failures = fuzz(globals()[sys.argv[1]], *map(int, sys.argv[2:]))
    print(loaded)
    sys.exit("\n\n".join(failures.values()) or None)
