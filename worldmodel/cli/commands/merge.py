"""Join shards, or several seeds of one config, into one run folder."""

from argparse import ArgumentParser, Namespace

import worldmodel


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run folders, or a folder of shards")
    parser.add_argument("-o", "--output", required=True, metavar="DIR")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in DIR")


def run(options: Namespace) -> None:
    results = worldmodel.merge(options.runs, options.output, overwrite=options.overwrite)
    print(f"{options.output}: {len(results['runs'])} runs")
