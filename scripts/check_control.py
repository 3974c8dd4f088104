"""From a plant's log to its controller and its policy, beside linear MPC and an oracle.

    python scripts/check_control.py FOLDER [PLANT ...] [--zone FILE] [--pcgym PYTHON] [--seed N]

FILE is the heated room's simulator, and PYTHON has pcgym 0.1.8 with NumPy below 2.3.
Each plant is logged under its own controller, and every controller is then played on three other runs.
The policy is played from its ONNX file.
"""

import argparse
import json
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
from control.baselines import linear_mpc, oracle
from control.pcgym_plants import FourTanks, Reactor, Task
from control.plants import Control, KnownPlant, Neutraliser, Plant, Row, WaterTower
from control.zone import Zone

import worldmodel

LOGGED_STEPS, PLAYED_STEPS, PLAYED_SEEDS = 28 * 96, 7 * 96, (100, 200, 300)
PLANTS: dict[str, Any] = {
    "neutraliser": lambda _: Neutraliser(),
    "tower": lambda _: WaterTower(),
    "zone": lambda given: Zone(given.zone),
    "zone-dithered": lambda given: Zone(given.zone, dither=12),
    "cstr": lambda given: Reactor(given.pcgym),
    "four-tanks": lambda given: FourTanks(given.pcgym),
}


def exported(plant: Plant, file: Path) -> Control:
    session = onnxruntime.InferenceSession(file)
    memory = np.zeros((1, session.get_inputs()[2].shape[1]), np.float32)

    def control(reading: Row, ahead: pd.DataFrame) -> Row:
        inputs = np.vstack([[reading[name] for name in plant.inputs], ahead[plant.inputs][: plant.preview]])
        given = {"observation": [[reading[name] for name in plant.observations]], "inputs": [inputs], "memory": memory}
        actions, memory[:] = session.run(None, {name: np.array(x, np.float32) for name, x in given.items()})
        return dict(zip(plant.actions, actions[0], strict=True))

    return control


def scored(plant: Plant, name: str, make: Any, **more: Any) -> None:
    began, scores = time.process_time(), [plant.score(plant.play(make(x), PLAYED_STEPS, x)) for x in PLAYED_SEEDS]
    true_cost, cost, over_limits = np.mean(scores, axis=0)
    milliseconds = 1000 * (time.process_time() - began) / PLAYED_STEPS / len(PLAYED_SEEDS)
    figures = {"true cost": true_cost, "stated cost": cost, "over_limits": over_limits, "ms": milliseconds}
    figures |= {f"assessed {key}": x for key, x in more.items()}
    print(f"  {name}:", json.dumps({key: float(f"{x:.4g}") for key, x in figures.items()}), flush=True)


def check(plant: KnownPlant | Task, folder: Path, seed: int) -> None:
    log = plant.play(plant.operator(np.random.default_rng(0)), LOGGED_STEPS, 0)
    columns: Any = {"observations": list(plant.observations), "actions": list(plant.actions), "inputs": plant.inputs}
    worldmodel.fit(log, folder / "model", **columns, seed=seed, overwrite=True, progress=False)
    problem: Any = {"cost": plant.cost, "limits": plant.limits | plant.actions}

    controller = worldmodel.load_controller(folder / "model", **problem, horizon=plant.horizon)
    scored(
        plant, "controller", lambda _: controller.reset() or controller, **controller.assess(log, preview=plant.preview)
    )

    controller.reset()
    print(f"  its stated cost on the log's own inputs: {plant.score(plant.play(controller, LOGGED_STEPS, 0))[1]:.4g}")

    options = {"model": folder / "model", "preview": plant.preview, "overrides": {"dataset.path": log}, "seed": seed}
    results = worldmodel.train(None, folder / "policy", **problem, **options, overwrite=True, progress=False)
    worldmodel.export(folder / "policy", folder / "policy.onnx", overwrite=True)
    scored(plant, "policy", lambda _: exported(plant, folder / "policy.onnx"), **results["runs"][0]["assessment"])

    scored(plant, "logged", lambda x: plant.operator(np.random.default_rng(x)))
    scored(plant, "linear MPC", lambda _: linear_mpc(plant, log))
    scored(plant, "oracle", lambda _: oracle(plant) if isinstance(plant, KnownPlant) else plant.oracle)
    if isinstance(plant, Zone):
        print("  the valve at 70% for 12 hours:", plant.what_if(folder / "model"), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("plants", nargs="*", default=["neutraliser", "tower"])
    parser.add_argument("--zone", type=Path)
    parser.add_argument("--pcgym")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for chosen in arguments.plants:
        print(chosen, flush=True)
        check(PLANTS[chosen](arguments), arguments.folder / chosen, arguments.seed)
