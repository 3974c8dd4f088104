"""The `worldmodel` command. Each subcommand imports what it needs only when it runs."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from worldmodel import refuse_shadowed_environments
from worldmodel.errors import InputError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def main(arguments: Sequence[str] | None = None) -> int:
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            refuse_shadowed_environments()
            options = _parser().parse_args(arguments)
            status = options.handler(options) or 0
            sys.stdout.flush()
            return status
        except InputError as error:
            print(f"worldmodel: error: {error}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:  # the reader, such as `head`, has seen enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0


def _parser() -> argparse.ArgumentParser:
    from worldmodel.cli.commands import COMMANDS  # late, as it needs `environments`, which a user's file may hide

    description = (
        "Learn a world model, and train an agent in its imagination. Try: worldmodel train --env gymnax/Acrobot-v1"
    )
    parser = _Parser(prog="worldmodel", description=description)
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (add_arguments, run, about) in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=about, description=about, allow_abbrev=False)
        add_arguments(subparser)
        subparser.set_defaults(handler=run)
    return parser


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
