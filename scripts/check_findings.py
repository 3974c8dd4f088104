"""Train a run with each of the faults that `train` should name, and show what it says."""

import argparse
import sys
from pathlib import Path
from typing import Any

import worldmodel

SMALL = {"hidden_layers": 2, "hidden_units": 64}
FINDINGS = ("exploded", "collapsed", "nothing to learn from", "no better than repeating", "more in imagination")
FAULTS: dict[str, dict[str, Any]] = {
    "no-target-network": {
        "extends": "cartpole-replay",
        "agent": {"learner": {"lr": 0.03, "use_target": False, "double": False}},
        "steps": 6000,
    },
    "a-far-goal-in-small-units": {"extends": "quickstart", "env": {"name": "gymnax/MountainCar-v0"}, "steps": 3000},
    "large-units": {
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
    folder, said = parser.parse_args().folder, []
    for name, config in FAULTS.items():
        changes = {"num_seeds": 2, "eval.every": config["steps"] // 20}
        results = worldmodel.train(config, folder / name, overrides=changes, resume=True, progress=False)
        print(f"{name}:", *results["meta"]["findings"], sep="\n  ", flush=True)
        said += results["meta"]["findings"]
    missed = [words for words in FINDINGS if not any(words in line for line in said)]
    sys.exit(f"not found: {', '.join(missed)}" if missed else None)


if __name__ == "__main__":
    main()
