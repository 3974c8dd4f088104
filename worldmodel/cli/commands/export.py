"""Write the metrics for other tools, or a policy or a model as ONNX."""

from argparse import ArgumentParser, Namespace

import worldmodel
from worldmodel.cli.arguments import add_overwrite, add_trust_code, count


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder or .out file; csv takes several")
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


def run(options: Namespace) -> None:
    flags = {name: getattr(options, name) for name in ("part", "run", "member", "trust_code", "overwrite")}
    worldmodel.export(options.runs, options.output, options.format, **flags)
    print(options.output)
