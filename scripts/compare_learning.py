"""Compare learning with the paper's own code, on flat configs for which its curves were recorded.

FOLDER holds NAME.json for each config, and curves.json: {NAME: {"steps": [...], "score": [[per seed], ...]}}.
Exits 1 if our runs rank below the reference's over all the configs, by a test that errs in under 5% of trials.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from scipy import stats

import worldmodel

MEASURES = {"whole curve": slice(None), "last three": slice(-3, None)}


def mean_and_error(runs: np.ndarray) -> str:
    return f"{runs.mean():.3f} ({stats.sem(runs):.3f})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    curves = json.loads((options.folder / "curves.json").read_text())

    print("|Config|Mean over|Here (standard error)|Reference|Rank test's p, for ours being worse|\n|-|-|-|-|-|")
    p_values: dict[str, list[float]] = {measure: [] for measure in MEASURES}
    for name in options.names or curves:
        config = options.folder / f"{name}.json"
        results = worldmodel.train(config, seed=options.seed, overrides={"num_seeds": options.seeds}, progress=False)
        for measure, rows in MEASURES.items():
            ours = results["metrics"]["score"][1:][rows].mean(axis=0)
            theirs = np.array(curves[name]["score"])[rows].mean(axis=0)
            p_value = stats.mannwhitneyu(ours, theirs, alternative="less").pvalue
            p_values[measure].append(p_value)
            cells = name, measure, mean_and_error(ours), mean_and_error(theirs), f"{p_value:.3f}"
            print("", *cells, "", sep="|", flush=True)
    combined = [stats.combine_pvalues(each).pvalue for each in p_values.values()]
    return 0 if np.min(combined) >= 0.05 / len(MEASURES) else 1


if __name__ == "__main__":
    sys.exit(main())
