"""How the cost of a run-step and the memory grow with seeds, replay and steps, and how soon a second launch trains.

The agent is the benchmark's cheapest, DQN on CartPole, where any overhead shows most. Each side fills its replay,
or takes its million steps, in a warm-up with evaluations. Then they take turns at blocks with updates.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from speed.sides import Side, our_command
from speed.work import WORK

from worldmodel.config import trees
from worldmodel.experiment.experiment import Experiment
from worldmodel.host_memory import in_words

BLOCK, BLOCKS = 5000, 7
# Seeds, rows of replay, and steps before the timed ones.
CASES = {
    "4 seeds, 1e5 rows, after 1e5 steps": (4, 10**5, 10**5),
    "40 seeds": (40, 10**5, 10**5),
    "After 1e6 steps": (4, 10**5, 10**6),
    "1e6 rows, after 1e6 steps": (4, 10**6, 10**6),
}


def scaling(folder: Path) -> None:
    sides, states = [], []
    try:
        for number, (seeds, rows, steps) in enumerate(CASES.values()):
            loop = {"buffer_size": rows, "learning_starts": steps}
            changes = {"num_seeds": seeds, "steps": 2 * 10**6, "loop": loop, "eval": {"every": BLOCK}}
            config = trees.merge(WORK["dqn"].config, changes)
            states.append(seeds * sum(Experiment(config).groups[0].footprint))
            sides.append(Side(our_command(config, folder / str(number)), folder / "errors"))
            for _ in range(steps // BLOCK + 1):
                sides[-1].run_block()
        for _ in range(BLOCKS):
            for side in sides:
                side.run_block()
    finally:
        peaks = [side.end() for side in sides]
    times = [np.array(side.seconds[-BLOCKS:]) / case[0] for side, case in zip(sides, CASES.values(), strict=True)]
    print("|Case|µs per run-step|Against the first (range)|The runs' states|Peak memory|\n" + "|-" * 5 + "|")
    for name, seconds, state, peak in zip(CASES, times, states, peaks, strict=True):
        ratios = seconds / times[0]
        ratio = f"{np.median(ratios):.2f} ({ratios.min():.2f}–{ratios.max():.2f})"
        cost = f"{np.median(seconds) / BLOCK * 1e6:.0f}"
        print("", name, cost, ratio, in_words(state), in_words(peak), "", sep="|")


def seconds_until_training(output: Path, cache: Path) -> float:
    """From the launch of `quickstart` until its first evaluation is on disk."""
    started, command = time.perf_counter(), [sys.executable, "-m", "worldmodel", "train", "quickstart", "-o", output]
    environment = os.environ | {"WORLDMODEL_CACHE": str(cache)}
    with subprocess.Popen(list(map(str, command)), env=environment, stderr=subprocess.DEVNULL) as process:
        while not (output / "results.pkl").exists():
            if process.poll() is not None:
                sys.exit("quickstart ended early")
            time.sleep(0.02)
        process.kill()
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        first, *later = (seconds_until_training(folder / f"launch-{n}", folder / "cache") for n in range(4))
        print(f"quickstart trains after {first:.1f} s, and from the cache after", *(f"{x:.1f}" for x in later), "s\n")
        os.environ["WORLDMODEL_CACHE"] = "off"  # so that every side's peak includes the compiler
        scaling(folder)


if __name__ == "__main__":
    main()
