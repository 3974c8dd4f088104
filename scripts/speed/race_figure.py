"""The races as a picture: a column for each task, with real steps above and seconds below."""

from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

from speed.peers import OUR_SIDES, RACES
from speed.racing import Finish

MEASURES = {"real steps": lambda finish: mean(finish.steps), "seconds": lambda finish: finish.seconds}


def draw_races(races: dict[str, dict[str, Finish]], output: Path) -> None:
    """By task and then by side, ours first. One that fell short is hollow: it would have needed more."""
    figure = Figure(figsize=(3.7 * len(races), 4.4), layout="constrained")
    rows = figure.subplots(len(MEASURES), len(races), squeeze=False)
    for row, (unit, measure) in zip(rows, MEASURES.items(), strict=True):
        for axes, (task, sides) in zip(row, races.items(), strict=True):
            for place, (name, finish) in enumerate(sides.items()):
                colour, reached, value = "C0" if name in OUR_SIDES else "0.6", all(finish.reached), measure(finish)
                bar = axes.barh(-place, value, color=colour if reached else "white", edgecolor=colour)
                axes.bar_label(bar, [f"{value:,.0f}" if reached else f"over {value:,.0f}"], padding=3, fontsize=9)
            axes.set_yticks(range(0, -len(sides), -1), list(sides))
            axes.set(xticks=[], xlim=(0, 1.5 * max(map(measure, sides.values()))))
            goal = f"{RACES[task].score:g}".replace("-", "−")
            axes.set_title(f"{task.partition('-')[0]}: {unit} to {goal}", loc="left", fontsize=10, fontweight="bold")
            axes.spines[["top", "right", "bottom"]].set_visible(False)
            axes.tick_params(length=0, labelsize=9)
    figure.savefig(output, dpi=90)
