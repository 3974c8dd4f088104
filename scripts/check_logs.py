"""`fit` on five logs, and a policy from one: python scripts/check_logs.py FOLDER DATA [SEED]

DATA holds cascaded-tanks.csv (Schoukens et al., 2016), MotorRotation.csv (of MataveID), tclab_energy.txt (of
APMonitor) and hppc.xlsx (of PyBOP).
"""

import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import worldmodel

PLANT: dict[str, Any] = {
    "observations": ["temp", "pressure"],
    "actions": "valve",
    "episode": "batch",
    "reward": "reward",
}
TCLAB = ("Heater", "%"), ("Temperature", "degC")


def plant_step(state: np.ndarray, valve: np.ndarray, noise: np.ndarray) -> np.ndarray:
    temp = state[:, 0] + 0.1 * (300 + valve - state[:, 0]) + noise[:, 0]
    return np.column_stack([temp, state[:, 1] + 0.2 * (3 * temp - state[:, 1]) + 3 * noise[:, 1]])


def play(control: Any, episodes: int, random: np.random.Generator) -> pd.DataFrame:
    state, steps = random.uniform([300, 900], [400, 1100], (episodes, 2)), []
    valve = np.full(episodes, 50.0)
    for _ in range(60):
        valve = control(state, valve)
        steps.append(
            pd.DataFrame({"batch": range(episodes), "temp": state[:, 0], "pressure": state[:, 1], "valve": valve})
        )
        state = plant_step(state, valve, random.normal(size=state.shape))
    log = pd.concat(steps).sort_values("batch", kind="stable", ignore_index=True)
    return log.assign(reward=-abs(log.temp - 360) / 10)


def fitted(name: str, data: Any, **options: Any) -> None:
    started = time.perf_counter()
    found = worldmodel.fit(data, folder / name, seed=seed, overwrite=True, progress=False, **options)
    figures = (
        f"{key} {' '.join(f'{x:.3g}' for x in found[key].values())}"
        for key in ("rmse", "linear_rmse", "repeat_rmse", "coverage")
    )
    print(f"{name}:", *figures, f"in {time.perf_counter() - started:.0f} s", flush=True)


def report(name: str, forecast: pd.DataFrame, truth: pd.DataFrame) -> None:
    for column in truth:
        inside = truth[column].between(forecast[f"{column}_low"], forecast[f"{column}_high"]).mean()
        print(
            f"{name}: {column} {np.sqrt(np.mean((forecast[column] - truth[column]) ** 2)):.3f}, coverage {inside:.3f}"
        )


def check_tanks() -> None:
    table = pd.read_csv(data / "cascaded-tanks.csv", index_col=False)
    learned, test = (pd.DataFrame({"u": table[f"u{part}"], "y": table[f"y{part}"]}) for part in ("Est", "Val"))
    fitted("tanks", learned, observations="y", actions="u", test=test)
    report(
        "tanks, run freely", worldmodel.forecast(folder / "tanks", test.assign(y=test.y[:20]))[20:], test[["y"]][20:]
    )


def check_plant(random: np.random.Generator) -> None:
    def operator(_: np.ndarray, valve: np.ndarray) -> np.ndarray:
        return np.clip(0.7 * valve + 0.3 * random.uniform(0, 100, len(valve)) + random.normal(0, 8, len(valve)), 0, 100)

    log, test = play(operator, 50, random), play(operator, 10, random)
    fitted("plant", log, test=test, horizon=20, **PLANT)
    pieces = [
        episode[: start + 21].assign(batch=60 * batch + start, temp=episode.temp[: start + 1])
        for batch, (_, episode) in enumerate(test.groupby("batch"))
        for start in range(40)
    ]
    ends = worldmodel.forecast(
        folder / "plant", pd.concat(pieces).assign(pressure=lambda x: x.pressure.where(x.temp.notna()))
    )
    ends = ends.groupby("batch").tail(1)
    truth, exact = (
        test.loc[ends.index, ["temp", "pressure"]],
        test.loc[ends.index - 20, ["temp", "pressure"]].to_numpy(),
    )
    report("plant, 20 steps from every start", ends, truth)
    for step in range(20):
        exact = plant_step(exact, test.valve[ends.index - 20 + step].to_numpy(), 0 * exact)
    print("  the plant's own equations:", np.sqrt(np.square(exact - truth.to_numpy()).mean(axis=0)).round(3))

    changes = {"dataset.path": log, "seed": seed}
    worldmodel.train(None, folder / "policy", model=folder / "plant", overrides=changes, overwrite=True, progress=False)
    policy = worldmodel.load_policy(folder / "policy")
    played = play(lambda state, _: policy(state)[:, 0], 200, random)
    print(f"policy: {played.reward.mean():.3f} a step (the log: {log.reward.mean():.3f}),", end=" ")
    print(f"valve from {played.valve.min():.1f} to {played.valve.max():.1f}")


if __name__ == "__main__":
    folder, data, seed = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 0
    warnings.simplefilter("ignore")
    check_tanks()
    fitted("motor", data / "MotorRotation.csv", observations=2, actions=1)
    heaters, temperatures = ([f"{name} {number} ({unit})" for number in (1, 2)] for name, unit in TCLAB)
    fitted("tclab", data / "tclab_energy.txt", observations=temperatures, actions=heaters)
    fitted("battery", data / "hppc.xlsx", observations="Voltage", actions="Current")
    fitted("battery, immediate", data / "hppc.xlsx", observations="Voltage", actions="Current", immediate="Current")
    check_plant(np.random.default_rng(seed))
