"""Time `worldmodel report` on synthetic results of 1,000 runs with 2,000 evaluations each."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from worldmodel.config.loading.plan import make_plan
from worldmodel.results.record import Record
from worldmodel.runtime.files import write_pickle

EVALUATIONS = 2000
CONFIG = {
    "env": {"name": "PanFlute"},
    "agent": {"kind": "model_based"},
    "steps": 1_000_000,
    "num_seeds": 10,
    "sweep": {"env.num_pipes": [5, 6, 7, 8, 9], "agent.learner.lr": [1e-5, 1e-4, 3e-4, 1e-3, 1e-2]},
    "variants": {kind: {"agent": {"model": {"kind": kind}}} for kind in ("replay", "perfect", "observation", "latent")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the results and the page")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True)

    plan, rng = make_plan(CONFIG), np.random.default_rng(0)
    runs = [run.description() for run in plan.runs()]
    steps = np.repeat(np.linspace(0, 1e6, EVALUATIONS).round()[:, None], len(runs), axis=1)
    pace = np.repeat(rng.uniform(1, 6, len(runs) // 10), 10) * rng.lognormal(0, 0.4, len(runs))
    score = 0.2 * (1 - np.exp(-pace * steps / 2e6)) + rng.normal(0, 0.005, steps.shape)
    record = Record(plan.resolved, runs, {"finished": True})
    record.diverged[::97] = True
    score[EVALUATIONS // 2 :, record.diverged] = np.nan
    losses = {f"loss_{number}": rng.random(steps.shape) for number in range(10)}
    record.append(range(len(runs)), {"steps": steps, "updates": steps, "seconds": steps, "score": score, **losses})
    write_pickle(folder / "results.pkl", record.results())

    page, started = folder / "report.html", time.perf_counter()
    subprocess.run([sys.executable, "-m", "worldmodel", "report", folder, "-o", page], check=True, capture_output=True)
    print(f"{len(runs)} runs: {time.perf_counter() - started:.1f} s, {page.stat().st_size / 1e6:.2f} MB, in {page}")


if __name__ == "__main__":
    main()
