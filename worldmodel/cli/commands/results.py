"""Commands that read runs' results: `plot`, `report`, `export` and `merge`."""

from argparse import ArgumentParser, Namespace

import worldmodel
from worldmodel.cli.arguments import add_final, add_overwrite, add_trust_code, count, keywords


def add_plot(parser: ArgumentParser) -> None:
    parser.add_argument("results", nargs="+", metavar="RUN", help="run folders, or the paper's .out files")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="a .png, .pdf or .svg")
    parser.add_argument("--metric", default="score", help="any metric of the results (default: score)")
    parser.add_argument("--window", type=count, default=1, help="average over this many evaluations")
    parser.add_argument("--by", metavar="KEY", help="a line per value of these options, `variant` or `source`")
    parser.add_argument("--panel", metavar="KEY", help="a panel per value")
    parser.add_argument("--x", metavar="KEY", help="show the final score against this option")
    add_final(parser)
    parser.add_argument("--best-over", metavar="KEY,KEY", help="keep only the best setting of these options")
    parser.add_argument("--members", action="store_true", help="show every member of a population")
    add_overwrite(parser)


def run_plot(options: Namespace) -> None:
    worldmodel.plot(**keywords(options))
    print(options.output)


def add_report(parser: ArgumentParser) -> None:
    parser.add_argument("results", nargs="+", metavar="RUN", help="run folders, or the paper's .out files")
    parser.add_argument("-o", "--output", metavar="FILE.html", help="the page; without it, only the tables")
    add_final(parser)
    parser.add_argument("--best-over", metavar="KEY,KEY", help="the options to tune (default: every swept number)")
    add_overwrite(parser)


def run_report(options: Namespace) -> None:
    print(worldmodel.report(**keywords(options)))


def add_export(parser: ArgumentParser) -> None:
    parser.add_argument("results", nargs="+", metavar="RUN", help="a run folder or .out file; csv takes several")
    parser.add_argument("-o", "--output", required=True, metavar="FILE")
    parser.add_argument(
        "--format", type=str.lower, choices=("csv", "npz", "paper", "onnx"), help="default: by the file's ending"
    )
    onnx = parser.add_argument_group("for ONNX")
    onnx.add_argument(
        "--part", type=str.lower, choices=("policy", "model"), help="default: the policy, if there is one"
    )
    onnx.add_argument("--run", type=count, metavar="I", help="the run, by its place in the results (default: 0)")
    onnx.add_argument("--member", type=count, metavar="I", help="of a population (default: the best)")
    add_trust_code(parser)
    add_overwrite(parser)


def run_export(options: Namespace) -> None:
    worldmodel.export(**keywords(options))
    print(options.output)


def add_merge(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run folders, or a folder of shards")
    parser.add_argument("-o", "--output", required=True, metavar="DIR")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in DIR")


def run_merge(options: Namespace) -> None:
    results = worldmodel.merge(**keywords(options))
    print(f"{options.output}: {len(results['runs'])} runs")
