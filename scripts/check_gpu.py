"""For whoever has a GPU: every family trains and resumes exactly there, and the speed at 1, 30 and 300 seeds.

It prints the tables for docs/benchmarks.md. It also runs on a CPU, where `--seeds 1` is enough.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

from check_resume import differences

import worldmodel

FAMILIES: dict[str, Any] = {
    "auto, discrete": {"env": {"name": "gymnax/CartPole-v1"}},
    "auto, continuous": {"env": {"name": "gymnax/Pendulum-v1"}},
    "auto, on a grid": {"env": {"name": "gymnax/Breakout-MinAtar"}},
    "auto, from pixels": {"env": {"name": "gymnax/Catch-bsuite", "pixels": 64}},
    **{name: name for name in ("quickstart", "search-procmaze", "her-pointmaze", "crl-pointmaze")},
    "pbt-pendulum": {"extends": "pbt-pendulum", "population": {"pbt": {"every": 96}}},
}
STEPS = 640
BRIEFLY = {"steps": STEPS, "num_seeds": 2, "loop.learning_starts": 256, "loop.deterministic": True}
BRIEFLY |= {"loop.buffer_size": 4 * STEPS, "eval.every": STEPS // 4, "eval.episodes": 4, "eval.model_errors": False}
BENCHMARK, TIMED = Path(__file__).with_name("benchmark.py"), ("categorical", "sac")


def interrupt(steps: int, *_: Any) -> None:
    if steps >= STEPS * 3 // 4:
        raise KeyboardInterrupt


def check(config: Any, folder: Path) -> tuple[bool, bool, float]:
    """Whether its runs stay finite, whether they resume to the same bits, and the seconds that it compiled."""
    options: dict[str, Any] = {"overrides": BRIEFLY, "progress": False}
    whole = worldmodel.train(config, folder / "whole", **options)
    stopped = worldmodel.train(config, folder / "resumed", on_eval=interrupt, **options)
    worldmodel.train(config, folder / "resumed", resume=True, **options)
    trains = whole["metrics"]["updates"].max() > 0 and all(run["status"] == "ok" for run in whole["runs"])
    resumes = not stopped["meta"]["finished"] and not differences(folder / "whole", folder / "resumed")
    return trains, resumes, whole["meta"]["compile_seconds"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=FAMILIES, choices=FAMILIES, metavar="FAMILY")
    parser.add_argument("--seeds", nargs="*", type=int, default=[1, 30, 300])
    options, passed = parser.parse_args(), True
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the benchmark's processes need the device too
    warnings.simplefilter("ignore")
    print(f"{worldmodel.set_up_devices()[0].device_kind}\n\n|Family|Trains|Resumes exactly|Compile, s|\n|-|-|-|-|")
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            *found, seconds = check(FAMILIES[name], Path(folder))
        print("", name, *("yes" if each else "**no**" for each in found), f"{seconds:.0f}", "", sep="|", flush=True)
        passed &= all(found)
    for seeds in options.seeds:
        print(flush=True)
        command = [sys.executable, str(BENCHMARK), *TIMED, f"--seeds={seeds}", "--blocks=3"]
        passed &= subprocess.run(command, check=False).returncode == 0
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
