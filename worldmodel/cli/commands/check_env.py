"""Check an environment against the contract."""

from argparse import ArgumentParser, Namespace

import worldmodel
from worldmodel.cli.arguments import add_set
from worldmodel.config.loading.reading import parse_assignments


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="anything that env.name takes, such as module:factory")
    add_set(parser, "grid_size=5")


def run(options: Namespace) -> None:
    changes = {key.removeprefix("env."): value for key, value in parse_assignments(options.set).items()}
    print(worldmodel.check_env(options.name, changes), f"ok: {options.name} keeps the contract", sep="\n")
