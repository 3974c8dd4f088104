"""What users call, each on a small input and on larger ones. Later calls read what earlier ones wrote."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from speed.inputs import plant_log, plant_plan, roles, write_results

LOGS = (3000, 20), (30_000, 20), (3000, 200)  # rows and columns
PLANS = 100, 1000
SEEDS = 2, 20

CONTROLLING = """
import pandas as pd
controller = worldmodel.load_controller("fit-3000-20", lambda now, after: (after["o0"] - 0.5) ** 2, horizon=16)
for reading in pd.read_csv("log-3000-20.csv").drop(columns=["a0", "a1"]).head({0}).to_dict("records"):
    controller(reading)
"""
LEARNING = """
import gymnasium, tempfile
rig = gymnasium.make("Acrobot-v1")
with worldmodel.Trainer(tempfile.mkdtemp(dir="."), rig.observation_space, rig.action_space, steps=20_000) as trainer:
    obs, _ = rig.reset(seed=0)
    while trainer.steps < {0}:
        obs, reward, terminated, truncated, _ = rig.step(trainer.act(obs))
        trainer.observe(obs, reward, terminated, truncated)
        if terminated or truncated:
            obs, _ = rig.reset()
"""
ACTING = """
policy = worldmodel.load_policy("train-4000")
for _ in range({0}):
    policy([1, 0, 1, 0, 0.1, 0.2])
"""


class Call(NamedTuple):
    name: str
    input: str
    command: str | None  # its arguments
    python: str


def write_inputs(folder: Path) -> None:
    for rows, columns in LOGS:
        plant_log(rows, columns).to_csv(folder / f"log-{rows}-{columns}.csv", index=False)
    for steps in PLANS:
        plant_plan(steps, 20).to_csv(folder / f"plan-{steps}.csv", index=False)
    for seeds in SEEDS:
        write_results(folder / f"sweep-{seeds}", seeds)


def calls() -> Iterator[Call]:
    for steps in (4000, 40_000):
        config = {"env": {"name": "gymnax/Acrobot-v1"}, "steps": steps, "num_seeds": 2}
        flags = f"--env gymnax/Acrobot-v1 --set steps={steps} --set num_seeds=2"
        yield _writing("train", f"Acrobot, {steps:,} steps", f"train-{steps}", flags, config)
    for rows, columns in LOGS:
        log, names = f"log-{rows}-{columns}.csv", roles(columns)
        flags = " ".join([log, *(f"--{role} {','.join(own)}" for role, own in names.items())])
        yield _writing("fit", f"{rows:,} rows of {columns} columns", f"fit-{rows}-{columns}", flags, log, **names)
    for steps in PLANS:
        given = "fit-3000-20", f"plan-{steps}.csv"
        yield _writing("forecast", f"{steps:,} steps", "forecast.csv", " ".join(given), *given)
    for count in (100, 1000):
        yield Call("load_controller", f"{count:,} decisions", None, CONTROLLING.format(count))
    for steps in (1000, 10_000):
        yield Call("Trainer", f"{steps:,} steps", None, LEARNING.format(steps))
    for count in (1000, 10_000):
        yield Call("load_policy", f"{count:,} actions", None, ACTING.format(count))
    for count in (128, 1280):
        flags = f"train-4000 --episodes {count}"
        yield _writing("dream", f"{count:,} episodes", "dream", flags, "train-4000", episodes=count)
    for columns in (20, 200):
        yield _writing("export", f"a model of {columns} columns", "model.onnx", *[f"fit-3000-{columns}"] * 2)
    for seeds in SEEDS:
        yield _writing("report", f"{100 * seeds:,} runs", "report.html", *[f"sweep-{seeds}"] * 2)


def _writing(name: str, input: str, output: str, flags: str, *arguments: Any, **keywords: Any) -> Call:
    function = {"dream": "dream_run"}.get(name, name)
    python = f"worldmodel.{function}(*{arguments!r}, {output!r}, overwrite=True, **{keywords!r})"
    return Call(name, input, f"{name} {flags} -o {output} --overwrite", python)
