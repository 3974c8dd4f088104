"""Record transitions as a dataset."""

from argparse import ArgumentParser, Namespace

import worldmodel
from worldmodel.cli.arguments import add_set, add_trust_code, count
from worldmodel.config.loading.reading import parse_assignments


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a run folder; with --random, also a config or preset")
    parser.add_argument("--steps", type=count, required=True, metavar="N", help="rows to record")
    parser.add_argument("-o", "--output", required=True, metavar="FILE.npz")
    parser.add_argument("--random", action="store_true", help="take uniform actions")
    parser.add_argument("--explore", action="store_true", help="act as in training instead of as in evaluation")
    parser.add_argument(
        "--run", type=count, default=0, metavar="I", help="the run that acts, by its place in the results"
    )
    parser.add_argument("-s", "--seed", type=count, default=0)
    add_set(parser, "env.grid_size=5")
    parser.add_argument("--overwrite", action="store_true", help="replace the file")
    add_trust_code(parser)


def run(options: Namespace) -> None:
    names = ("source", "steps", "output", "random", "explore", "run", "seed", "overwrite", "trust_code")
    data = worldmodel.collect(
        overrides=parse_assignments(options.set), **{name: getattr(options, name) for name in names}
    )
    episodes = int((data["terminals"] | data["timeouts"]).sum())
    reward = data["rewards"].mean()
    print(f"{options.output}: {options.steps} rows, {episodes} finished episodes, {reward:.4g} reward per step")
