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


def add_columns(parser: ArgumentParser) -> None:
    table = parser.add_argument_group("a table's columns, by name, or by number from 0")
    table.add_argument("--observations", metavar="A,B", help="what was measured")
    table.add_argument("--actions", metavar="C,D", help="what was set; it acts between its row and the next")
    table.add_argument("--inputs", metavar="F,G", help="what acts as well but is not chosen, such as the weather")
    table.add_argument(
        "--immediate", metavar="C,F", help="actions and inputs that show in their own row's observations"
    )
    table.add_argument("--episode", metavar="E", help="names each row's episode (default: all is one)")
    table.add_argument("--reward", metavar="R", help="a column, or a function as module:name")
    table.add_argument("--step", help="resample at this step, such as 5min (default: the table's own)")
    add_reading(parser)


def add_reading(parser: ArgumentParser) -> None:
    table = parser.add_argument_group("how a table is read, where it leaves that open")
    table.add_argument("--time", metavar="T", help="the column of time stamps, or none (default: look for it)")
    table.add_argument("--missing", metavar="A,B", help="what else stands for no reading; none keeps such as -999")
    table.add_argument("--decimal", choices=[".", ","], metavar="MARK", help=". or , where 1.000 could mean either")
    table.add_argument("--sheet", help="of a workbook (default: the one that has the columns)")
    table.add_argument("--encoding", help="such as cp1252 (default: UTF-8 or UTF-16)")


def keywords(options: Namespace) -> dict[str, Any]:
    """The flags that have a value, for the Python function whose arguments they are named after."""
    given = {name: value for name, value in vars(options).items() if value is not None}
    if "set" in given:
        given["overrides"] = parse_assignments(given.pop("set"))
    return {name: value for name, value in given.items() if name not in ("handler", "json")}


def add_experiment(parser: ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG", help="a JSON file, or a preset's name")
    parser.add_argument("-c", "--config", dest="config_flag", metavar="CONFIG", help="the same")
    task = parser.add_mutually_exclusive_group()
    task.add_argument("--env", metavar="NAME", help="train on this environment; with no config, the `auto` agent does")
    task.add_argument(
        "--suite", metavar="NAME", help="train on every task of quick, control, minatar or a file's suite"
    )
    parser.add_argument(
        "--model", metavar="RUN", help="learn a policy in the model that `fit` made; with --env, go on learning there"
    )
    parser.add_argument(
        "--one-machine", action="store_true", help="the environment is a real machine: never copy or evaluate it"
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
    if options.model and (configs or options.suite):
        raise InputError("--model takes the place of a config or a suite; change its options with --set")
    if options.model and not options.env:
        from worldmodel.results.fitted import policy_config

        configs = [policy_config(options.model)]
    if len(configs) > 1 or not (configs or options.env or options.suite):
        raise InputError("give one config (a JSON file, or a preset's name such as quickstart), or --env or --suite")
    config = configs[0] if configs else {}
    flags = {name: getattr(options, name) for name in ("suite", "tasks", "seed") if getattr(options, name) is not None}
    env = {} if options.env is None else replacing_environment(config, options.env)
    machine: Any = {"machine": {}} if options.one_machine or (options.model and options.env) else {}
    return config, machine | env | parse_assignments(options.set) | flags


def _numbers(text: str) -> list[int]:
    return [count(part) for part in text.split(",")]
