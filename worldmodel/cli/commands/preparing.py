"""Commands that prepare or start an experiment: `list`, `schema`, `check-env` and `submit`."""

import json
import sys
from argparse import ArgumentParser, Namespace

import worldmodel
from worldmodel.cli.arguments import add_experiment, add_set, count, experiment_of
from worldmodel.config.loading.reading import parse_assignments


def add_list(parser: ArgumentParser) -> None:
    topics = ("presets", "suites", "environments", "agents", "models", "learners", "planners")
    parser.add_argument("topic", nargs="?", choices=topics, help="show only these")


def run_list(options: Namespace) -> None:
    for topic, names in worldmodel.list_names().items():
        if options.topic in (None, topic):
            width = max(map(len, names))
            print(f"{topic}:", *(f"  {name:<{width}}  {about}".rstrip() for name, about in names.items()), sep="\n")


def add_schema(parser: ArgumentParser) -> None:
    parser.epilog = 'Save it as config.schema.json, and begin a config with "$schema": "./config.schema.json".'


def run_schema(options: Namespace) -> None:
    print(json.dumps(worldmodel.config_schema(), indent=1))


def add_check_env(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="anything that env.name takes, such as module:factory")
    add_set(parser, "grid_size=5")


def run_check_env(options: Namespace) -> None:
    changes = {key.removeprefix("env."): value for key, value in parse_assignments(options.set).items()}
    print(worldmodel.check_env(options.name, changes), f"ok: {options.name} keeps the contract", sep="\n")


def add_submit(parser: ArgumentParser) -> None:
    add_experiment(parser)
    parser.add_argument("--shards", type=count, required=True, metavar="N")
    parser.add_argument("--cluster", choices=("slurm", "local"), default="slurm", help="local waits for its processes")
    parser.add_argument("--partition")
    parser.add_argument("--gpus", type=count, help="per job")
    parser.add_argument("--cpus", type=count, help="per job")
    parser.add_argument("--time", help="minutes or HH:MM:SS (default: a day); a job that needs more is requeued")
    parser.add_argument("--memory", help="per job: gigabytes, or such as 500M")
    parser.add_argument("--slurm", action="append", default=[], metavar="KEY=VALUE", help="any option of sbatch")


def run_submit(options: Namespace) -> int:
    config, overrides = experiment_of(options)
    extra = {key: value for key, _, value in (text.partition("=") for text in options.slurm)}
    resources = worldmodel.Resources(options.partition, options.gpus, options.cpus, options.time, options.memory, extra)
    flags = {name: getattr(options, name) for name in ("cluster", "only", "devices", "overwrite", "dry_run")}
    folder, jobs = worldmodel.submit(
        config, options.shards, options.output, resources=resources, overrides=overrides, **flags
    )
    for number, job in jobs.items():
        print(f"shard {number}: " + ("would be submitted" if job is None else f"job {job.job_id}"), flush=True)
    if not jobs:
        print("every shard is finished, queued or running")
    if options.cluster == "local" and not options.dry_run:
        for job in jobs.values():
            job.wait()
        if failed := [number for number, job in jobs.items() if job.exception()]:
            print(f"worldmodel: shards {failed} did not finish; see {folder.path / 'logs'}", file=sys.stderr)
            return 1
    print(f"shards: {folder.path}")
    return 0
