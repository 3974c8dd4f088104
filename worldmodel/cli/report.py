"""Write one page of statistics and plots, and print its tables."""

from argparse import ArgumentParser, Namespace

import worldmodel
from worldmodel.cli.arguments import add_final


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run folders, or the paper's .out files")
    parser.add_argument("-o", "--output", metavar="FILE.html", help="the page; without it, only the tables")
    add_final(parser)
    parser.add_argument("--best-over", metavar="KEY,KEY", help="the options to tune (default: every swept number)")


def run(options: Namespace) -> None:
    print(worldmodel.report(options.runs, options.output, final=options.final, best_over=options.best_over))
