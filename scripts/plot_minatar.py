"""Runs of the suite `minatar`, with and without imagination: python scripts/plot_minatar.py RUN... -o minatar.png"""

import argparse
from pathlib import Path

from worldmodel.analysis.charts import curve_line, draw, save_figure, spread_in_words
from worldmodel.analysis.curves import curves_of
from worldmodel.analysis.sources import named_results

METHODS = {True: "with the model", False: "with no model"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("-o", "--output", type=Path, required=True)
    options = parser.parse_args()
    games: dict = {}
    for curve in curves_of(named_results(options.runs)):
        game = curve.full_options["env"]["name"].removeprefix("gymnax/").removesuffix("-MinAtar")
        games.setdefault(game, {}).setdefault(METHODS[curve.full_options["agent"].get("imagine", False)], []).append(
            curve
        )
    panels = {
        game: [curve_line(name, runs[name], style) for style, name in enumerate(METHODS.values()) if name in runs]
        for game, runs in sorted(games.items())
    }
    spread = spread_in_words(line for lines in panels.values() for line in lines)
    published = "dotted: the best published score, from ten times the steps; for SpaceInvaders, on another version"
    figure = draw(panels, "steps", "score", note=f"{spread}\n{published}")
    for axes, game in zip(figure.axes, panels, strict=True):
        if reference := next(iter(games[game].values()))[0].reference_scores:
            axes.axhline(reference[1], color="grey", linestyle=":")
    save_figure(figure, options.output, options.output.suffix[1:])


if __name__ == "__main__":
    main()
