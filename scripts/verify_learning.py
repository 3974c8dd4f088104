"""Train the small presets, and hold the mean of their last three evaluations against a bar. Exits 1 on a miss."""

import argparse
import math
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

import worldmodel
from worldmodel.results.record import Results


class Check(NamedTuple):
    preset: str
    lowest: float = -math.inf
    highest: float = math.inf
    overrides: dict[str, Any] | None = None
    dataset: str | None = None  # a file in --data
    untrained: bool = False  # whether it is the first evaluation that counts
    model_of: str | None = None  # an earlier check, whose model is loaded and frozen


# The RSSM's sizes and batch, without its memory.
ONE_STEP_AGENT = {
    "model": {
        "kind": "latent",
        "num_latents": 8,
        "num_classes": 8,
        "network": {"hidden_layers": 2, "hidden_units": 64},
    },
    "batch_size": 16,
    "window_length": 16,
}
CHECKS = {
    "quickstart": Check("quickstart", 0.18),
    "cartpole-replay": Check("cartpole-replay", 400),
    "cartpole-observation": Check("cartpole-observation", 400),
    "actor-critic-panflute": Check("actor-critic-panflute", 0.18),
    # A model knows only where its own learner went, and a new learner would exploit its errors elsewhere.
    "exploring-quickstart": Check("quickstart", overrides={"agent.learner.temperature": 0.3}),
    "frozen-model": Check("quickstart", 0.18, model_of="exploring-quickstart"),
    "search-procmaze": Check("search-procmaze", -10, untrained=True),
    "search-pendulum": Check("search-pendulum", -200, untrained=True),
    "dreamer-cartpole": Check("dreamer-cartpole", 450),
    "dreamer-pendulum": Check("dreamer-pendulum", -200),
    "dreamer-memory": Check("dreamer-memory", 0.9),
    "one-step-memory": Check("dreamer-memory", -0.15, 0.15, {"agent": ONE_STEP_AGENT}),
    "sac-pendulum": Check("sac-pendulum", -170),
    "sac-gymnasium": Check("sac-pendulum", -170, overrides={"env.name": "gymnasium/Pendulum-v1"}),
    "her-pointmaze": Check("her-pointmaze", 0.9),
    "crl-pointmaze": Check("crl-pointmaze", 0.9),
    "sac-pointmaze": Check("her-pointmaze", overrides={"agent.her": None}),
    "her-corner": Check("her-pointmaze", overrides={"env.layout": "u_corner"}),
    "crl-corner": Check("crl-pointmaze", overrides={"env.layout": "u_corner"}),
    "crl-reacher": Check("crl-reacher", 0.8),
    "her-fetch-reach": Check("her-fetch-reach", 0.9),
    "td3-pendulum": Check("td3-pendulum", -170),
    "td3-eight-updates": Check("td3-pendulum", -170, overrides={"loop.updates_per_iter": 8, "steps": 4000}),
    "population-pendulum": Check("population-pendulum", -170),
    "pbt-pendulum": Check("pbt-pendulum", -170),
    "pbt-switched-off": Check("pbt-pendulum", overrides={"population.pbt": None}),
    "rebrac-pendulum": Check("rebrac-pendulum", -170, dataset="pendulum_v1.1.0.h5"),
    "offline-model-cartpole": Check("offline-model-cartpole", 190, dataset="cartpole_v1.1.0.h5"),
}


def train(name: str, seed: int, options: argparse.Namespace, folder: Path) -> Results:
    """A folder that is already there is resumed, or only read if it is finished."""
    check = CHECKS[name]
    overrides = (check.overrides or {}) | ({"num_seeds": options.runs} if options.runs else {})
    if check.dataset:
        overrides["dataset.path"] = str(options.data / check.dataset)
    if check.model_of:
        train(check.model_of, seed, options, folder)
        overrides["init_from"] = {"run": str(folder / f"{check.model_of}-{seed}"), "freeze": ["model"]}
    output = folder / f"{name}-{seed}"
    return worldmodel.train(check.preset, output, resume=True, seed=seed, overrides=overrides, progress=False)


def row(name: str, results: Results) -> tuple[list[str], bool]:
    check, scores, meta, config = CHECKS[name], results["metrics"]["score"], results["meta"], results["config"]
    runs = scores[0] if check.untrained else scores[-3:].mean(axis=0)
    passed = check.lowest <= runs.mean() <= check.highest
    expected = " to ".join(f"{limit:g}" for limit in (check.lowest, check.highest) if math.isfinite(limit))
    return [
        f"`{name}`" + ", untrained" * check.untrained,
        f"{config['steps']:,}",
        f"{scores[0].mean():.4g}",
        f"{runs.mean():.3g}",
        ", ".join(f"{x:.3g}" for x in runs),
        expected + ("" if passed else ", **missed**"),
        f"{meta['training_seconds'] / math.ceil(len(runs) / meta['devices']):.0f}",
    ], passed


def draw_all(trained: dict[str, Results], output: Path) -> None:
    """A panel for each check, with every run, their mean, and the bar."""
    columns = min(4, len(trained))
    rows = math.ceil(len(trained) / columns)
    figure = Figure(figsize=(3.2 * columns, 2.1 * rows), layout="constrained")
    for number, (name, results) in enumerate(trained.items(), 1):
        axes, metrics = figure.add_subplot(rows, columns, number), results["metrics"]
        clock = "steps" if results["config"]["steps"] else "updates"
        axes.plot(metrics[clock], metrics["score"], color="C0", alpha=0.3, linewidth=0.8)
        axes.plot(metrics[clock][:, 0], metrics["score"].mean(axis=1), color="C0")
        for limit in filter(math.isfinite, CHECKS[name][1:3]):
            axes.axhline(limit, color="grey", linestyle=":")
        axes.set(title=name, xlabel=clock)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.savefig(output, dpi=80)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"default: {' '.join(CHECKS)}")
    parser.add_argument("--seed", type=int, nargs="+", default=[0], help="the presets were tuned on 100")
    parser.add_argument("--runs", type=int, help="of each seed (default: the preset's)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the run folders here, and go on from them")
    parser.add_argument("--data", type=Path, metavar="DIR", help="d3rlpy's datasets; without it, their checks skip")
    parser.add_argument("--curves", type=Path, metavar="FILE.png", help="draw the last seed's")
    options = parser.parse_args()
    if unknown := set(options.checks) - set(CHECKS):
        parser.error(f"no check is called {', '.join(sorted(unknown))}")

    all_passed, trained = True, {}
    with tempfile.TemporaryDirectory() as scratch:
        for seed in options.seed:
            print(f"--seed {seed}\n\n|Check|Steps|Untrained|Score|Its runs|Expected|Seconds|\n" + "|-" * 7 + "|")
            for name in options.checks or CHECKS:
                if CHECKS[name].dataset and not options.data:
                    print(f"|`{name}`|||skipped, as there is no --data||||")
                    continue
                trained[name] = train(name, seed, options, options.keep or Path(scratch))
                cells, passed = row(name, trained[name])
                all_passed &= passed
                print("", *cells, "", sep="|", flush=True)
    if options.curves and trained:
        draw_all(trained, options.curves)
    return int(not all_passed)


if __name__ == "__main__":
    sys.exit(main())
