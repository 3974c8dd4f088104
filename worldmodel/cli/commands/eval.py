"""Play the stored parameters of a run on fresh episodes, or test its model on a file."""

import json
import math
from argparse import ArgumentParser, Namespace

import worldmodel
from worldmodel.cli.arguments import add_overwrite, add_set, add_trust_code, count
from worldmodel.config.loading.reading import parse_assignments
from worldmodel.runtime.files import with_nulls


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="a run folder")
    parser.add_argument("--episodes", type=count, help="default: as in training")
    parser.add_argument("--run", type=count, metavar="I", help="only this run, by its place in the results")
    parser.add_argument("--member", type=count, metavar="I", help="of a population (default: the mean of all)")
    parser.add_argument("--at", type=count, metavar="STEPS", help="play a snapshot of eval.keep_params")
    parser.add_argument("-s", "--seed", type=count, help="draw other episodes")
    add_set(parser, "env.sticky_actions=0.1")
    parser.add_argument("--video", metavar="FILE.gif", help="record one episode of the first run played")
    parser.add_argument("--json", action="store_true", help='print {"score": [one per run], ...}')
    add_trust_code(parser)
    add_overwrite(parser)


def run(options: Namespace) -> None:
    names = ("run", "member", "episodes", "seed", "at", "video", "trust_code", "overwrite")
    scores = worldmodel.evaluate_run(
        options.folder, overrides=parse_assignments(options.set), **{name: getattr(options, name) for name in names}
    )
    if options.json:
        print(json.dumps(with_nulls(scores)))
        return
    if "rmse" in scores:
        _print_errors([dict(zip(scores, values, strict=True)) for values in zip(*scores.values(), strict=True)])
        return
    for run_id, episodes, score in zip(scores["run"], scores["episodes"], scores["score"], strict=True):
        outcome = f"score {score:.4g} over {episodes} episodes" if math.isfinite(score) else "diverged"
        print(f"run {run_id}: {outcome}")


def _print_errors(summaries: list[dict]) -> None:
    from worldmodel.analysis.tables import as_text
    from worldmodel.trained.forecasting.scores import as_table, method_in_words

    print(method_in_words(summaries[0]))
    for summary in summaries:
        print(f"run {summary['run']}:", as_text(as_table(summary)), *summary["verdicts"], sep="\n")
