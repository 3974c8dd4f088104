"""Start one cluster job per unfinished shard."""

import sys
from argparse import ArgumentParser, Namespace

import worldmodel
from worldmodel.cli.arguments import add_experiment, count, experiment_of


def add_arguments(parser: ArgumentParser) -> None:
    add_experiment(parser)
    parser.add_argument("--shards", type=count, required=True, metavar="N")
    parser.add_argument("--cluster", choices=("slurm", "local"), default="slurm", help="local waits for its processes")
    parser.add_argument("--partition")
    parser.add_argument("--gpus", type=count, help="per job")
    parser.add_argument("--cpus", type=count, help="per job")
    parser.add_argument("--time", help="minutes or HH:MM:SS (default: a day); a job that needs more is requeued")
    parser.add_argument("--memory", help="per job: gigabytes, or such as 500M")
    parser.add_argument("--slurm", action="append", default=[], metavar="KEY=VALUE", help="any option of sbatch")


def run(options: Namespace) -> int:
    config, overrides = experiment_of(options)
    extra = dict(text.partition("=")[::2] for text in options.slurm)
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
