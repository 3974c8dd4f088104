"""Train a run with each of the faults that `train` should name, and show what it says."""

import argparse
import sys
from pathlib import Path
from typing import Any

import worldmodel

SMALL = {"hidden_layers": 2, "hidden_units": 64}
# By the words that the finding must have.
FAULTS: dict[str, dict[str, Any]] = {
    "exploded": {
        "extends": "cartpole-replay",
        "agent": {"learner": {"lr": 0.03, "use_target": False, "double": False}},
        "steps": 6000,
    },
    "collapsed": {"extends": "cartpole-replay", "env": {"name": "gymnax/Acrobot-v1"}, "steps": 20000},
    "nothing to learn from": {"extends": "cartpole-replay", "env": {"name": "gymnax/MountainCar-v0"}, "steps": 3000},
    "no better than repeating": {"extends": "quickstart", "env": {"name": "gymnax/MountainCar-v0"}, "steps": 3000},
    "more in imagination": {
        "env": {"name": "Inventory"},
        "agent": {
            "kind": "model_based",
            "model": {"kind": "observation", "network": SMALL},
            "learner": {"network": SMALL},
        },
        "steps": 4000,
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs/findings"))
    folder, missed = parser.parse_args().folder, []
    for words, config in FAULTS.items():
        changes = {"num_seeds": 2, "eval.every": config["steps"] // 20}
        results = worldmodel.train(
            config, folder / words.replace(" ", "-"), overrides=changes, resume=True, progress=False
        )
        print(f"{words}:", *results["meta"]["findings"], sep="\n  ", flush=True)
        missed += [words] * all(words not in line for line in results["meta"]["findings"])
    sys.exit(f"not found: {', '.join(missed)}" if missed else None)


if __name__ == "__main__":
    main()
