"""Commands that play a stored run: `eval`, `dream` and `collect`."""

import json
import math
from argparse import ArgumentParser, Namespace

import worldmodel
from worldmodel.cli.arguments import add_overwrite, add_set, add_trust_code, count, keywords
from worldmodel.results.folder import RunFolder
from worldmodel.runtime.files import with_nulls

_DREAM_COLUMNS = {
    "horizon": "steps",
    "count": "episodes",
    "obs_error": "imagined",
    "repeat_error": "repeated",
    "reconstruction_error": "reconstructed",
    "reward_error": "reward",
    "exact_frames": "exact frames",
}


def add_eval(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="RUN", help="a run folder")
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


def run_eval(options: Namespace) -> None:
    scores = worldmodel.evaluate_run(**keywords(options))
    if options.json:
        print(json.dumps(with_nulls(scores)))
    elif "rmse" in scores:
        _print_errors([dict(zip(scores, values, strict=True)) for values in zip(*scores.values(), strict=True)])
    else:
        for run_id, episodes, score in zip(scores["run"], scores["episodes"], scores["score"], strict=True):
            outcome = f"score {score:.4g} over {episodes} episodes" if math.isfinite(score) else "diverged"
            print(f"run {run_id}: {outcome}")


def _print_errors(summaries: list[dict]) -> None:
    from worldmodel.analysis.tables import as_text
    from worldmodel.trained.forecasting.scores import as_table, method_in_words

    print(method_in_words(summaries[0]))
    for summary in summaries:
        print(f"run {summary['run']}:", as_text(as_table(summary)), *summary["verdicts"], sep="\n")


def add_dream(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="RUN", help="a run folder")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="for the pictures and dream.json")
    parser.add_argument(
        "--actions", metavar="0,1,2", help="take these instead of the policy's; vectors as [[0.5,-1],[0,0]]"
    )
    parser.add_argument("--greedy", action="store_true", help="act as in evaluation instead of exploring")
    parser.add_argument("--horizon", type=count, help="steps to imagine (default: 15, or one for each action)")
    parser.add_argument("--context", type=count, help="steps to observe first (default: 5)")
    parser.add_argument("--episodes", type=count, help="default: 128, or 32 of images")
    parser.add_argument("--run", type=count, metavar="I", help="the run, by its place in the results (default: 0)")
    parser.add_argument("--at", type=count, metavar="STEPS", help="use a snapshot of eval.keep_params")
    parser.add_argument("-s", "--seed", type=count, help="draw other episodes")
    add_set(parser, "env.sticky_actions=0.1")
    add_trust_code(parser)
    add_overwrite(parser)


def run_dream(options: Namespace) -> None:
    report = worldmodel.dream_run(**keywords(options))
    run = worldmodel.load(RunFolder.holding(options.path).results)["runs"][report["run"]]
    swept = [f"{key}={value}" for key, value in run["sweep"].items()]
    labels = [run["variant"], *swept, f"number {run['index']}"]
    print(f"run {report['run']}: {', '.join(filter(None, labels))}")
    print("squared error of observations: imagined, the last one repeated, reconstructed; absolute error of the reward")
    errors = report["open_loop"]
    columns = {title: errors[name] for name, title in _DREAM_COLUMNS.items() if name in errors}
    print(*(f"{title:>13}" for title in columns))
    for row in zip(*columns.values(), strict=True):
        print(*(f"{'-':>13}" if value is None else f"{value:>13.5g}" for value in row))
    print(f"pictures and dream.json: {options.output}")


def add_collect(parser: ArgumentParser) -> None:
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


def run_collect(options: Namespace) -> None:
    data = worldmodel.collect(**keywords(options))
    episodes = int((data["terminals"] | data["timeouts"]).sum())
    reward = data["rewards"].mean()
    print(f"{options.output}: {options.steps} rows, {episodes} finished episodes, {reward:.4g} reward per step")
