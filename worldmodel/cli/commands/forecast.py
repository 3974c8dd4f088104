"""Fill in what a fitted model expects under the actions in a table."""

from argparse import ArgumentParser, Namespace

import worldmodel
from worldmodel.cli.arguments import add_overwrite, add_reading, add_trust_code, columns_of


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="a run folder that `fit` made")
    parser.add_argument("file", metavar="FILE", help="like the fitted table, but its last rows have only actions")
    parser.add_argument("-o", "--output", required=True, metavar="OUT.csv")
    add_reading(parser)
    add_trust_code(parser)
    add_overwrite(parser)


def run(options: Namespace) -> None:
    flags = {"trust_code": options.trust_code, "overwrite": options.overwrite}
    worldmodel.forecast(options.folder, options.file, options.output, **flags, **columns_of(options))
    print(options.output)
