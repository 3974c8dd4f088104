"""Draw learning curves, or the final score against an option."""

from argparse import ArgumentParser, Namespace

import worldmodel
from worldmodel.cli.arguments import add_final, add_overwrite, count


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run folders, or the paper's .out files")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="a .png, .pdf or .svg")
    parser.add_argument("--metric", default="score", help="any metric of the results (default: score)")
    parser.add_argument("--window", type=count, default=1, help="average over this many evaluations")
    parser.add_argument("--by", metavar="KEY", help="a line per value of these options, `variant` or `source`")
    parser.add_argument("--panel", metavar="KEY", help="a panel per value")
    parser.add_argument("--x", metavar="KEY", help="show the final score against this option")
    add_final(parser)
    parser.add_argument("--best-over", metavar="KEY,KEY", help="keep only the best setting of these options")
    parser.add_argument("--members", action="store_true", help="show every member of a population")
    add_overwrite(parser)


def run(options: Namespace) -> None:
    names = ("metric", "window", "by", "panel", "x", "final", "best_over", "members", "overwrite")
    worldmodel.plot(options.runs, options.output, **{name: getattr(options, name) for name in names})
    print(options.output)
