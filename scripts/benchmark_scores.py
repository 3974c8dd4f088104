"""Time `auto` and its peers from their launch to a score, with compiling. Run nothing else meanwhile.

Each side has the whole machine for all its seeds, and is done when each seed has once had the score in an evaluation.
A peer is stopped when it has taken four times as long as we did. Finished races are kept, so it can be started again.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

from speed.peers import OURS, RACES, SHEEPRL
from speed.race_figure import draw_races
from speed.racing import Finish, race

OUR_SIDE = """
import json, sys, worldmodel
def report(steps, metrics, _):
    for seed, score in enumerate(metrics["score"]):
        print("score:", seed, steps, score)
worldmodel.train(json.loads(sys.argv[1]), on_eval=report, progress=False)
"""


def sides(task: str, options: argparse.Namespace) -> dict[str, list[list[Any]]]:
    """The commands of each, ours first."""
    entry, here, seeds = RACES[task], Path(__file__).resolve().parent / "speed", range(options.seeds)
    ours = {"env": {"name": f"{entry.library}/{task}", "action_repeat": entry.action_repeat}, "steps": entry.steps}
    ours |= {"num_seeds": options.seeds, "eval": {"every": entry.every, "episodes": entry.episodes}}
    found: dict[str, list[list[Any]]] = {OURS: [[sys.executable, "-c", OUR_SIDE, json.dumps(ours)]]}
    for name, theirs in entry.rejax.items() if options.rejax else ():
        command = [options.rejax, here / "rejax_to_score.py", name, task, json.dumps(theirs)]
        found[f"rejax, {name.upper()}"] = [[*command, options.seeds, entry.episodes]]
    for name, (algorithm, theirs) in entry.sbx.items() if options.sbx else ():
        command = [options.sbx, here / "sbx_to_score.py", algorithm, f"{entry.library}/{task}", json.dumps(theirs)]
        found[f"SBX, {name}"] = [[*command, seed, entry.episodes, entry.action_repeat] for seed in seeds]
    if options.sheeprl and entry.library == "gymnax":
        command = [options.sheeprl, "-m", "sheeprl", *SHEEPRL, f"env.id={task}"]
        found["SheepRL, DreamerV3"] = [[*command, f"seed={seed}"] for seed in seeds]
    return found


def row(task: str, name: str, finish: Finish, ours: Finish) -> list[str]:
    """A side that fell short would have needed more than it took."""
    more = "" if all(finish.reached) else "over "
    steps = f"{more}{mean(finish.steps):,.0f} ({min(finish.steps):,}–{max(finish.steps):,})"
    cells = [task, name, f"{sum(finish.reached)} of {len(finish.reached)}", steps, f"{more}{finish.seconds:.0f}"]
    if name == OURS or not all(ours.reached):
        return [*cells, "", "", ""]
    saved, lost = sum(finish.steps) - sum(ours.steps), ours.seconds - finish.seconds
    cost = "any" if lost <= 0 <= saved else f"{1000 * lost / saved:.2g} ms" if saved > 0 < lost and not more else ""
    ratios = sum(finish.steps) / sum(ours.steps), finish.seconds / ours.seconds
    return [*cells, *(f"{more}{ratio:.2f}×" for ratio in ratios), cost]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kept", type=Path, help="a JSON file for the finished races")
    parser.add_argument("tasks", nargs="*", help=f"default: {' '.join(RACES)}")
    for peer in ("rejax", "sbx", "sheeprl"):
        parser.add_argument(f"--{peer}", metavar="PYTHON", type=os.path.abspath, help="of an environment that has it")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--patience", type=float, default=4, help="times our seconds, after which a peer is stopped")
    parser.add_argument("--figure", type=Path, help="where to draw the races")
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(RACES):
        parser.error(f"unknown tasks: {', '.join(unknown)}")
    os.environ["WORLDMODEL_CACHE"] = "off"  # so that compiling is timed
    kept = json.loads(options.kept.read_text()) if options.kept.exists() else {}

    titles = ["Task", "Agent", "Seeds that reach it", "Real steps of each", "Seconds", "Steps, to ours"]
    titles += ["Seconds, to ours", "We finish first if a step costs over"]
    print("", *titles, "\n" + "|-" * len(titles) + "|", sep="|")
    races: dict[str, dict[str, Finish]] = {task: {} for task in options.tasks or RACES}
    for task, finishes in races.items():
        for name, commands in sides(task, options).items():
            if (key := f"{task}; {name}; {options.seeds} seeds") not in kept:
                with tempfile.TemporaryDirectory() as folder:
                    limit = options.patience * finishes[OURS].seconds if finishes else None
                    kept[key] = race(commands, options.seeds, RACES[task].score, limit, Path(folder))
                options.kept.write_text(json.dumps(kept, indent=1))
            finishes[name] = Finish(*kept[key])
            print("", *row(task, name, finishes[name], finishes[OURS]), "", sep="|", flush=True)
    if options.figure:
        draw_races(races, options.figure)


if __name__ == "__main__":
    main()
