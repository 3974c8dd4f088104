"""The races as a picture: a column for each task, with real steps above and seconds below."""

from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

from speed.peers import OURS, RACES
from speed.racing import Finish

MEASURES = {"real steps": lambda finish: mean(finish.steps), "seconds": lambda finish: finish.seconds}


def draw_races(races: dict[str, dict[str, Finish]], output: Path) -> None:
    """By task and then by side, ours first. A side that fell short has no figure to draw, and is left to the table."""
    races = {task: _drawn(sides) for task, sides in races.items()}
    figure = Figure(figsize=(3.9 * len(races), 3.8), layout="constrained")
    rows = figure.subplots(len(MEASURES), len(races), squeeze=False)
    for row, (unit, measure) in zip(rows, MEASURES.items(), strict=True):
        for axes, (task, sides) in zip(row, races.items(), strict=True):
            for place, (name, finish) in enumerate(sides.items()):
                bar = axes.barh(-place, measure(finish), color="C0" if name == OURS else "0.6")
                axes.bar_label(bar, [f"{measure(finish):,.0f}"], padding=3, fontsize=9)
            axes.set_yticks(range(0, -len(sides), -1), list(sides))
            axes.set(xticks=[], xlim=(0, 1.5 * max(map(measure, sides.values()))))
            goal = f"{RACES[task].score:g}".replace("-", "−")
            axes.set_title(f"{task.partition('-v')[0]} to {goal}: {unit}", loc="left", fontsize=10, fontweight="bold")
            axes.spines[["top", "right", "bottom"]].set_visible(False)
            axes.tick_params(length=0, labelsize=9)
    figure.savefig(output, dpi=90)


def _drawn(sides: dict[str, Finish]) -> dict[str, Finish]:
    """`auto`, and then the peers that finished, by their steps."""
    finished = {name: finish for name, finish in sides.items() if all(finish.reached)}
    peers = sorted((name for name in finished if name != OURS), key=lambda name: mean(finished[name].steps))
    return {name: finished[name] for name in (OURS, *peers) if name in finished}
