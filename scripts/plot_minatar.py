"""Breakout runs beside published figures: python scripts/plot_minatar.py RUN... -o docs/minatar.png"""

import argparse
from pathlib import Path

import worldmodel
from worldmodel.analysis.charts import save_figure

DREAMERV2_JAX = 30  # its training return at 500,000 steps, read off the plot in its README
GYMNAX_PPO = 28  # from gymnax's README


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("-o", "--output", type=Path, required=True)
    options = parser.parse_args()
    figure = worldmodel.plot(options.runs, by="source")
    axes = figure.axes[0]
    axes.plot(500_000, DREAMERV2_JAX, "k*", markersize=10, label="dreamerv2_JAX, full size")
    axes.axhline(GYMNAX_PPO, color="grey", linestyle=":", label="gymnax's PPO, fully trained")
    axes.legend(handles=axes.lines[-2:], title="Published", loc="upper left", frameon=False)
    axes.set_ylim(bottom=0)
    save_figure(figure, options.output, options.output.suffix[1:])


if __name__ == "__main__":
    main()
