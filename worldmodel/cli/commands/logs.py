"""Commands for recorded data: `dataset`, `fit` and `forecast`."""

import json
import sys
import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path

import worldmodel
from worldmodel.cli.arguments import add_columns, add_overwrite, add_reading, add_set, add_trust_code, count, keywords
from worldmodel.datasets.source import account_lines
from worldmodel.results.folder import RunFolder
from worldmodel.runtime.files import with_nulls

_STATISTICS = ("mean", "std", "min", "max")
_SPREAD = "mean {:.5g}, deviation {:.3g}, from {:.6g} to {:.6g}"


def add_dataset(parser: ArgumentParser) -> None:
    parser.add_argument(
        "path", nargs="+", metavar="FILE", help="tables, an NPZ or HDF5 file, or a Minari dataset's folder or id"
    )
    parser.add_argument("--max-episode-steps", type=count, metavar="N", help="the time limit, if it marks no timeouts")
    add_columns(parser)
    parser.add_argument("--json", action="store_true", help='print {"transitions", "episodes", "mean_return", ...}')


def run_dataset(options: Namespace) -> None:
    found = worldmodel.describe_dataset(**keywords(options))
    for warning in found["warnings"]:
        warnings.warn(warning, stacklevel=1)
    if options.json:
        print(json.dumps(found))
        return
    lines = {
        "format": found["format"],
        **(account_lines(found) if "rows" in found else {}),
        "transitions": f"{found['transitions']:,}",
        "episodes": "{episodes:,}: {terminated_episodes:,} terminated, {truncated_episodes:,} cut off".format(**found),
        "return": _SPREAD.format(*(found[f"{x}_return"] for x in _STATISTICS)),
        "length": _SPREAD.format(*(found[f"{x}_length"] for x in _STATISTICS)),
    }
    for name in ("observations", "actions", "rewards"):
        lines[name] = "{dtype} {shape}, from {min:.4g} to {max:.4g}".format(**found[name])
    print(*(f"{name:<14}{value}" for name, value in lines.items()), sep="\n")


def add_fit(parser: ArgumentParser) -> None:
    parser.add_argument("data", nargs="+", metavar="FILE", help="one table or several, or any other dataset")
    parser.add_argument("-o", "--output", metavar="DIR", help="the run folder (default: runs/NAME)")
    add_columns(parser)
    parser.add_argument("--test", metavar="FILE", help="test on this (default: on the last quarter of FILE)")
    parser.add_argument("--horizon", type=count, default=50, help="steps in each tested forecast (default: 50)")
    parser.add_argument("-s", "--seed", type=count, default=0, help="fits of different seeds share no random numbers")
    add_set(parser, "dataset.action_high=100")
    parser.add_argument("--json", action="store_true", help='print {"rmse": {column: error}, "linear_rmse": ...}')
    parser.add_argument("--overwrite", action="store_true", help="replace the run in the folder")


def run_fit(options: Namespace) -> None:
    name = Path(options.data[0]).stem.strip(".") or "fit"
    options.output = options.output or Path("runs") / name
    summary = worldmodel.fit(**keywords(options))
    print(f"report: {RunFolder(options.output).fit_report}", file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(json.dumps(with_nulls(summary)))


def add_forecast(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="RUN", help="a run folder that `fit` made")
    parser.add_argument("table", metavar="FILE", help="like the fitted table, but its last rows have only actions")
    parser.add_argument("-o", "--output", required=True, metavar="OUT.csv")
    add_reading(parser)
    add_trust_code(parser)
    add_overwrite(parser)


def run_forecast(options: Namespace) -> None:
    worldmodel.forecast(**keywords(options))
    print(options.output)
