"""Compare learning with the paper's own code, on flat configs for which its curves were recorded.

FOLDER holds NAME.json for each config, and curves.json: {NAME: {"steps": [...], "score": [[per seed], ...]}}.
Exits 1 if a mean is more than two standard errors of the difference below the reference's.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

import worldmodel

MEASURES = {"whole curve": slice(None), "last three": slice(-3, None)}


def mean_and_error(scores: np.ndarray) -> tuple[float, float]:
    """Over seeds, of scores [evaluations, seeds]."""
    per_seed = scores.mean(axis=0)
    return per_seed.mean(), per_seed.std(ddof=1) / np.sqrt(len(per_seed))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    curves = json.loads((options.folder / "curves.json").read_text())

    print("|Config|Mean over|Here|Reference|Difference, in standard errors|\n|-|-|-|-|-|")
    worst = 0.0
    for name in options.names or curves:
        config = options.folder / f"{name}.json"
        results = worldmodel.train(config, seed=options.seed, overrides={"num_seeds": options.seeds}, progress=False)
        for measure, rows in MEASURES.items():
            ours, our_error = mean_and_error(results["metrics"]["score"][1:][rows])
            theirs, their_error = mean_and_error(np.array(curves[name]["score"])[rows])
            gap = (ours - theirs) / np.hypot(our_error, their_error)
            worst = np.minimum(worst, gap)
            cells = name, measure, f"{ours:.3f} ± {our_error:.3f}", f"{theirs:.3f} ± {their_error:.3f}", f"{gap:+.1f}"
            print("", *cells, "", sep="|", flush=True)
    return 0 if worst >= -2 else 1


if __name__ == "__main__":
    sys.exit(main())
