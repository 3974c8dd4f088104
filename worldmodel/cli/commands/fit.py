"""Learn a model from a log, and test its forecasts."""

import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import worldmodel
from worldmodel.cli.arguments import add_columns, add_set, columns_of, count
from worldmodel.config.loading.reading import parse_assignments
from worldmodel.results.folder import RunFolder
from worldmodel.runtime.files import with_nulls


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="one table or several, or any other dataset")
    parser.add_argument("-o", "--output", metavar="DIR", help="the run folder (default: runs/NAME)")
    add_columns(parser)
    parser.add_argument("--test", metavar="FILE", help="test on this (default: on the last quarter of FILE)")
    parser.add_argument("--horizon", type=count, default=50, help="steps in each tested forecast (default: 50)")
    parser.add_argument("-s", "--seed", type=count, default=0, help="fits of different seeds share no random numbers")
    add_set(parser, "dataset.action_high=100")
    parser.add_argument("--json", action="store_true", help='print {"rmse": {column: error}, "linear_rmse": ...}')
    parser.add_argument("--overwrite", action="store_true", help="replace the run in the folder")


def run(options: Namespace) -> None:
    folder = RunFolder(options.output or Path("runs") / (Path(options.files[0]).stem.strip(".") or "fit"))
    given = {name: getattr(options, name) for name in ("test", "horizon", "seed", "overwrite")} | columns_of(options)
    summary = worldmodel.fit(options.files, folder.path, overrides=parse_assignments(options.set), **given)
    print(f"report: {folder.fit_report}", file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(json.dumps(with_nulls(summary)))
