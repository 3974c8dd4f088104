"""Made-up inputs of any size: a plant's log, a plan for it, and the results of a sweep."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from worldmodel.config.loading.plan import make_plan
from worldmodel.results.record import Record
from worldmodel.runtime.files import write_pickle

EVALUATIONS = 2000
SWEEP = {
    "env": {"name": "PanFlute"},
    "agent": {"kind": "model_based"},
    "steps": 1_000_000,
    "sweep": {"env.num_pipes": [5, 6, 7, 8, 9], "agent.learner.lr": [1e-5, 1e-4, 3e-4, 1e-3, 1e-2]},
    "variants": {kind: {"agent": {"model": {"kind": kind}}} for kind in ("replay", "perfect", "observation", "latent")},
}


def roles(columns: int) -> dict[str, list[str]]:
    """Of a log's columns, a tenth are actions, and a tenth inputs."""
    few = max(columns // 10, 1)
    counts = {"observations": columns - 2 * few, "actions": few, "inputs": few}
    return {role: [f"{role[0]}{number}" for number in range(count)] for role, count in counts.items()}


def plant_log(rows: int, columns: int) -> pd.DataFrame:
    """A ring of tanks. Each leaks into the next, and is fed by one action and one input through a valve's curve."""
    random, names = np.random.default_rng(0), roles(columns)
    tanks, few = np.arange(len(names["observations"])), len(names["actions"])
    drives = lfilter([0.4], [1, -0.9], random.normal(size=(rows, 2 * few)), axis=0)
    rates, levels = random.uniform(0.03, 0.3, len(tanks)), np.zeros((rows, len(tanks)))
    for step in range(rows - 1):
        fed = np.tanh(1.5 * drives[step, tanks % few] + 0.5 * drives[step, few + tanks // 3 % few])
        levels[step + 1] = levels[step] + rates * (fed + 0.5 * np.roll(levels[step], 1) - levels[step])
    readings = levels + random.normal(0, 0.01, levels.shape)
    return pd.DataFrame(np.hstack([readings, drives]).round(4), columns=[x for own in names.values() for x in own])


def plant_plan(steps: int, columns: int) -> pd.DataFrame:
    plan = plant_log(20 + steps, columns)
    plan.loc[20:, roles(columns)["observations"]] = np.nan
    return plan


def write_results(folder: Path, seeds: int) -> None:
    """Of 100 runs for each seed."""
    plan, random = make_plan(SWEEP | {"num_seeds": seeds}), np.random.default_rng(0)
    runs = [run.description() for run in plan.runs()]
    steps = np.repeat(np.linspace(0, 1e6, EVALUATIONS).round()[:, None], len(runs), axis=1)
    pace = np.repeat(random.uniform(1, 6, len(runs) // seeds), seeds) * random.lognormal(0, 0.4, len(runs))
    score = 0.2 * (1 - np.exp(-pace * steps / 2e6)) + random.normal(0, 0.005, steps.shape)
    record = Record(plan.resolved, runs, {"finished": True})
    record.diverged[::97] = True
    score[EVALUATIONS // 2 :, record.diverged] = np.nan
    losses = {f"loss_{number}": random.random(steps.shape) for number in range(10)}
    record.append(range(len(runs)), {"steps": steps, "updates": steps, "seconds": steps, "score": score, **losses})
    folder.mkdir(exist_ok=True)
    write_pickle(folder / "results.pkl", record.results())
