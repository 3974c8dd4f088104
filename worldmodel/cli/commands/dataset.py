"""Check a dataset, and say what is in it."""

import json
import warnings
from argparse import ArgumentParser, Namespace

import worldmodel
from worldmodel.cli.arguments import add_columns, columns_of, count
from worldmodel.datasets.account import account_lines

_STATISTICS = ("mean", "std", "min", "max")
_SPREAD = "mean {:.5g}, deviation {:.3g}, from {:.6g} to {:.6g}"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="tables, an NPZ or HDF5 file, or a Minari dataset's folder or id"
    )
    parser.add_argument("--max-episode-steps", type=count, metavar="N", help="the time limit, if it marks no timeouts")
    add_columns(parser)
    parser.add_argument("--json", action="store_true", help='print {"transitions", "episodes", "mean_return", ...}')


def run(options: Namespace) -> None:
    found = worldmodel.describe_dataset(options.files, options.max_episode_steps, **columns_of(options))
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
