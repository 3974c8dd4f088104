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
    task = parser.add_mutually_exclusive_group()
    task.add_argument("--env", metavar="NAME", help="train on this environment; with no config, the `auto` agent does")
    task.add_argument(
        "--suite", metavar="NAME", help="train on every task of quick, control, minatar or a file's suite"
    )
    parser.add_argument("--tasks", metavar="A,B", help="only these of the suite's tasks")
    parser.add_argument("-s", "--seed", type=count, help="runs of different seeds share no random numbers")
    parser.add_argument("-o", "--output", metavar="DIR", help="the run folder (default: runs/NAME)")
    add_set(parser)
    parser.add_argument("--only", type=_numbers, metavar="3,7", help="train only the runs with these numbers")
    parser.add_argument("--devices", type=count, metavar="N", help="use N devices (default: all, or one per core)")
    parser.add_argument("--dry-run", action="store_true", help="check and describe, but write nothing")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on from the last checkpoint, if there is one")
    existing.add_argument("--overwrite", action="store_true", help="replace the run in the folder")


def experiment_of(options: Namespace) -> tuple[Any, dict[str, Any]]:
    """The config, and the overrides."""
    from worldmodel.config.loading.sources import replacing_environment

    configs = [config for config in (options.config, options.config_flag) if config is not None]
    if len(configs) > 1 or not (configs or options.env or options.suite):
        raise InputError("give one config (a JSON file, or a preset's name such as quickstart), or --env or --suite")
    config = configs[0] if configs else {}
    flags = {name: getattr(options, name) for name in ("suite", "tasks", "seed") if getattr(options, name) is not None}
    env = {} if options.env is None else replacing_environment(config, options.env)
    return config, env | parse_assignments(options.set) | flags


def _numbers(text: str) -> list[int]:
    return [count(part) for part in text.split(",")]
