"""Time the wait for a first update, and the compiler's share of an experiment. Run nothing else meanwhile.

Each case is launched with an empty cache of compiled programs, and then again with what it left there.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from speed.sides import spread

import worldmodel

PROJECT = Path(__file__).resolve().parents[1]
COMMANDS = {"`quickstart`": "quickstart", "`auto` on CartPole": "--env gymnax/CartPole-v1 --set steps=10000"}
SILENT: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
OWN_TASK = """
import gymnasium, sys, worldmodel

def make():
    return gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda reward: {factor} * reward)

worldmodel.train({{"steps": 4000, "loop": {{"learning_starts": 190}}}}, sys.argv[-1], env=make)
"""
VARIANTS = {
    "env": {"name": "gymnax/Pendulum-v1"},
    "agent": {"kind": "auto"},
    "steps": 3000,
    "num_seeds": 2,
    "variants": {
        "usual": {},
        "shorter": {"agent": {"horizon": 3}},
        "narrower": {"agent": {"learner": {"network": {"hidden_units": 64}}}},
        "more members": {"agent": {"model": {"members": 4}}},
    },
}


def launched(arguments: list[str], output: Path, checkout: Path = PROJECT) -> subprocess.Popen[bytes]:
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve()), "WORLDMODEL_CACHE": str(output.parent / "cache")}
    command = [sys.executable, *arguments, str(output)]
    return subprocess.Popen(command, cwd=output.parent, env=environment, **SILENT)


def has_trained(metrics: Path) -> bool:
    whole_lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return any(json.loads(line)["updates"] for line in whole_lines)


def seconds_until_trained(arguments: list[str], output: Path) -> float:
    """Up to the first evaluation that follows an update."""
    started = time.perf_counter()
    with launched(arguments, output) as process:
        while not has_trained(output / "metrics.jsonl"):
            if process.poll() is not None:
                sys.exit(f"`python {' '.join(arguments)}` ended early")
            time.sleep(0.05)
        process.kill()
    return time.perf_counter() - started


def edited_each_time(output: Path) -> float:
    (output.parent / "own_task.py").write_text(OWN_TASK.format(factor=1 + (output.name == "later")))
    return seconds_until_trained(["own_task.py"], output)


def first_updates(turns: int) -> None:
    cases: dict[str, Callable[[Path], float]] = {
        name: partial(seconds_until_trained, ["-m", "worldmodel", "train", *flags.split(), "-o"])
        for name, flags in COMMANDS.items()
    }
    cases |= {"`auto` from Python, in a Gymnasium environment that is edited between the launches": edited_each_time}
    seconds: dict[str, list[list[float]]] = {name: [] for name in cases}
    for _ in range(turns):
        for name, case in cases.items():
            with tempfile.TemporaryDirectory() as folder:
                seconds[name].append([case(Path(folder, launch)) for launch in ("first", "later")])
    print("|Case|First launch, s|A later one|\n|-|-|-|")
    for name, each in seconds.items():
        print("", name, *(spread(launches, ".1f") for launches in np.transpose(each)), "", sep="|")


def four_variants(checkout: Path) -> list[float]:
    """The seconds of a first launch, those of them in which it waited for the compiler, and those of a later one."""
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "variants.json").write_text(json.dumps(VARIANTS))
        for launch in ("first", "later"):
            started = time.perf_counter()
            if launched(["-m", "worldmodel", "train", "variants.json", "-o"], Path(folder, launch), checkout).wait():
                sys.exit(f"the four variants failed in {checkout}")
            seconds.append(time.perf_counter() - started)
        return [seconds[0], worldmodel.load(Path(folder, "first"))["meta"]["compile_seconds"], seconds[1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--variants", type=Path, nargs="+", metavar="DIR", help="time four variants in these checkouts")
    options = parser.parse_args()
    if not options.variants:
        return first_updates(options.turns)
    print("|Checkout|First launch, s|Of that, waiting for the compiler|A later launch|\n|-|-|-|-|")
    for checkout in options.variants:
        print("", checkout, *(f"{each:.0f}" for each in four_variants(checkout)), "", sep="|", flush=True)


if __name__ == "__main__":
    main()
