"""How the cost of a run-step and the memory grow with seeds, replay and steps.

The agent is the benchmark's cheapest, DQN on CartPole, where any overhead shows most. Each side fills its replay,
or takes its million steps, in a warm-up with evaluations. Then they take turns at blocks with updates.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
from speed.sides import Side, our_command, spread
from speed.work import WORK

from worldmodel.config import trees
from worldmodel.experiment.experiment import Experiment
from worldmodel.runtime.host_memory import in_words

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
        ratio = spread(seconds / times[0], ".2f")
        cost = f"{np.median(seconds) / BLOCK * 1e6:.0f}"
        print("", name, cost, ratio, in_words(state), in_words(peak), "", sep="|")


def main() -> None:
    os.environ["WORLDMODEL_CACHE"] = "off"  # so that every side's peak includes the compiler
    with tempfile.TemporaryDirectory() as folder:
        scaling(Path(folder))


if __name__ == "__main__":
    main()
