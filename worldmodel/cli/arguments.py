"""Flags that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from worldmodel.config.loading.reading import parse_assignments
from worldmodel.errors import InputError


def count(text: str) -> int:
    """An integer, which may be written as 1e6."""
    try:
        if float(text).is_integer():
            return int(float(text))
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a whole number")


def add_set(parser: ArgumentParser, example: str = "agent.learner.lr=0.001") -> None:
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help=f"change an option, as in {example}; repeatable"
    )


def add_trust_code(parser: ArgumentParser) -> None:
    parser.add_argument("--trust-code", action="store_true", help="import the module:factory that a stored run names")


def add_overwrite(parser: ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace even a file that this command did not write")


def add_final(parser: ArgumentParser) -> None:
    parser.add_argument("--final", type=float, default=0.1, help="the share of training that a final score averages")


def add_experiment(parser: ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG", help="a JSON file, or a preset's name")
    parser.add_argument("-c", "--config", dest="config_flag", metavar="CONFIG", help="the same")
    parser.add_argument("-s", "--seed", type=count, help="runs of different seeds share no random numbers")
    parser.add_argument("-o", "--output", metavar="DIR", help="the run folder (default: runs/NAME)")
    add_set(parser)
    parser.add_argument("--only", type=_numbers, metavar="3,7", help="train only the runs with these numbers")
    parser.add_argument("--devices", type=count, metavar="N", help="use N devices (default: all, or one per core)")
    parser.add_argument("--dry-run", action="store_true", help="check and describe, but write nothing")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on from the last checkpoint, if there is one")
    existing.add_argument("--overwrite", action="store_true", help="replace the run in the folder")


def experiment_of(options: Namespace) -> tuple[str, dict[str, Any]]:
    """The config, and the overrides."""
    if (options.config is None) == (options.config_flag is None):
        raise InputError("give one config: a JSON file or a preset's name, such as quickstart")
    seed = {} if options.seed is None else {"seed": options.seed}
    return options.config or options.config_flag or "", parse_assignments(options.set) | seed


def _numbers(text: str) -> list[int]:
    return [count(part) for part in text.split(",")]
