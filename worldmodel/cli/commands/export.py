"""Write the metrics for other tools."""

from argparse import ArgumentParser, Namespace

import worldmodel
from worldmodel.cli.arguments import add_overwrite


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder or .out file; csv takes several")
    parser.add_argument("-o", "--output", required=True, metavar="FILE")
    parser.add_argument(
        "--format", type=str.lower, choices=("csv", "npz", "paper"), help="default: by the file's ending"
    )
    add_overwrite(parser)


def run(options: Namespace) -> None:
    worldmodel.export(options.runs, options.output, options.format, overwrite=options.overwrite)
    print(options.output)
