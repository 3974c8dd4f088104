"""Train the preset `finding`, or go on with it, then print its table and draw its figure."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import worldmodel
from environments.contract import WINDOW_STEPS as EVAL_STEPS
from worldmodel.results.record import run_options

METHODS = ("replay", "perfect", "observation", "latent")


def best_rate(pipes: int) -> float:
    """The best policy's expected score. An evaluation starts in silence; between the chords played, luck pays."""
    chords = (EVAL_STEPS - 1) // pipes
    return (chords + (EVAL_STEPS - 1 - chords) / pipes**2) / EVAL_STEPS


def curves_by_task(results: dict[str, Any]) -> dict[str, dict[str, np.ndarray]]:
    """Scores [evaluations, runs] by task and method. PanFlute's are shares of its best possible reward rate."""
    tasks: dict[str, dict[str, list[np.ndarray]]] = {}
    for run, scores in zip(results["runs"], results["metrics"]["score"].T, strict=True):
        method, pipes = run["variant"].split()[0], run_options(results["config"], run)["env"].get("num_pipes")
        task = f"PanFlute, {pipes} pipes" if pipes else "ProcMaze, size 3"
        best = best_rate(pipes) if pipes else 1
        tasks.setdefault(task, {}).setdefault(method, []).append(scores / best)
    return {task: {method: np.transpose(runs) for method, runs in methods.items()} for task, methods in tasks.items()}


def mean_and_deviation(runs: np.ndarray) -> str:
    """Six runs are too few for an interval of their mean."""
    return f"{runs.mean():.2f} ({runs.std(ddof=1):.2f})"


def print_table(tasks: dict[str, dict[str, np.ndarray]], rows: slice) -> None:
    print("|Task|" + "|".join(METHODS) + "|observation − replay|latent − replay|\n" + "|-" * 7 + "|")
    for task, methods in tasks.items():
        scores = {method: curves[rows].mean(axis=0) for method, curves in methods.items()}
        cells = [mean_and_deviation(scores[method]) for method in METHODS]
        cells += [f"{scores[method].mean() - scores['replay'].mean():+.2f}" for method in METHODS[2:]]
        print("", task, *cells, "", sep="|")


def draw(tasks: dict[str, dict[str, np.ndarray]], steps: np.ndarray, output: Path) -> None:
    figure = Figure(figsize=(3.2 * len(tasks), 3.2), layout="constrained")
    for axes, (task, methods) in zip(figure.subplots(1, len(tasks)), tasks.items(), strict=True):
        for method in METHODS:
            mean, deviation = methods[method].mean(axis=1), methods[method].std(axis=1, ddof=1)
            (line,) = axes.plot(steps, mean, label=method)
            axes.fill_between(steps, mean - deviation, mean + deviation, color=line.get_color(), alpha=0.15)
        axes.set(title=task, xlabel="steps", ylabel="share of the best rate" if "Flute" in task else "return")
        axes.set_ylim((0, 1.1) if "Flute" in task else (None, 0))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(METHODS), frameon=False)
    figure.savefig(output, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs/finding"))
    folder = parser.parse_args().folder
    results = worldmodel.train("finding", folder, resume=True)
    if not results["meta"]["finished"]:
        parser.exit(75, "stopped; repeat the command to go on\n")
    tasks = curves_by_task(results)
    for title, rows in (("The last three evaluations", slice(-3, None)), ("The whole curve", slice(None))):
        print(f"\n{title}, with the runs' standard deviation:\n")
        print_table(tasks, rows)
    draw(tasks, results["metrics"]["steps"][:, 0], folder / "finding.png")


if __name__ == "__main__":
    main()
