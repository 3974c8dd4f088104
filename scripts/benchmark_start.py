"""Time commands from their launch to the first evaluation that follows an update. Run nothing else meanwhile.

They take turns. Each is launched with an empty cache of compiled programs, and then again with what it left there.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from speed.sides import spread

PROJECT = Path(__file__).resolve().parents[1]
COMMANDS = {"`quickstart`": "quickstart", "`auto` on CartPole": "--env gymnax/CartPole-v1 --set steps=10000"}


def has_trained(metrics: Path) -> bool:
    whole_lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return any(json.loads(line)["updates"] for line in whole_lines)


def seconds_until_trained(checkout: Path, arguments: str, output: Path, cache: Path) -> float:
    command = [sys.executable, "-m", "worldmodel", "train", *arguments.split(), "-o", str(output)]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve()), "WORLDMODEL_CACHE": str(cache)}
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=cache.parent, env=environment, stderr=subprocess.DEVNULL) as process:
        while not has_trained(output / "metrics.jsonl"):
            if process.poll() is not None:
                sys.exit(f"`worldmodel train {arguments}` ended early in {checkout}")
            time.sleep(0.05)
        process.kill()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--earlier", type=Path, metavar="DIR", help="a checkout of a release, to time its quickstart")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    cases = {name: (PROJECT, arguments) for name, arguments in COMMANDS.items()}
    if options.earlier:
        cases["The earlier `quickstart`"] = options.earlier, "quickstart"
    seconds: dict[str, list[list[float]]] = {name: [] for name in cases}
    for _ in range(options.turns):
        for name, case in cases.items():
            with tempfile.TemporaryDirectory() as folder:
                outputs, cache = (Path(folder, launch) for launch in ("first", "later")), Path(folder, "cache")
                seconds[name].append([seconds_until_trained(*case, output, cache) for output in outputs])
    print("|Command|First launch, s|A later one|\n|-|-|-|")
    for name, turns in seconds.items():
        print("", name, *(spread(launches, ".1f") for launches in np.transpose(turns)), "", sep="|")


if __name__ == "__main__":
    main()
