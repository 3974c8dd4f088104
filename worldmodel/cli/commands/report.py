"""Write one page of statistics and plots, and print its tables."""

from argparse import ArgumentParser, Namespace

import worldmodel
from worldmodel.cli.arguments import add_final, add_overwrite


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run folders, or the paper's .out files")
    parser.add_argument("-o", "--output", metavar="FILE.html", help="the page; without it, only the tables")
    add_final(parser)
    parser.add_argument("--best-over", metavar="KEY,KEY", help="the options to tune (default: every swept number)")
    add_overwrite(parser)


def run(options: Namespace) -> None:
    flags = {name: getattr(options, name) for name in ("final", "best_over", "overwrite")}
    print(worldmodel.report(options.runs, options.output, **flags))
