"""Time every family of agents, alone or beside its peers. Run nothing else meanwhile.

Each side is a process that trains and evaluates in blocks. They take turns, the others being paused, and the
machine's multiply rate is measured after each turn. Figures are medians over blocks, with their range.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from speed.arithmetic import flops_per_step, rate_meter
from speed.sides import Side, our_command, spread
from speed.work import WORK, Work

import worldmodel
from worldmodel.config import trees
from worldmodel.config.loading.plan import make_plan
from worldmodel.experiment.experiment import Experiment


def config_of(work: Work, options: argparse.Namespace) -> dict[str, Any]:
    """It trains until it is killed, after a warm-up of whole blocks."""
    agent, loop = (getattr(make_plan(work.config).points[0].config, name) for name in ("agent", "loop"))
    warm_up = -(-getattr(agent, "window_length", 1) * loop.num_envs // work.block) * work.block
    timing = {"eval": {"every": work.block, "model_errors": False}, "loop": {"learning_starts": warm_up}}
    if options.precision:
        timing["precision"] = options.precision
    return trees.merge(work.config, timing | {"steps": 10**6, "num_seeds": options.seeds})


def peer_command(work: Work, warm_up: int, options: argparse.Namespace, folder: Path) -> list[Any] | None:
    if work.reference and options.reference:
        trainer, published = work.reference
        flat = json.loads((options.reference / "configs" / published).read_text())
        flat |= {"num_seeds": options.seeds, "eval_frequency": work.block, "training_start_time": warm_up}
        (folder / "flat.json").write_text(json.dumps(flat))
        return [sys.executable, options.reference / trainer, "-c", folder / "flat.json", "-o", folder / "theirs"]
    if work.rejax and options.rejax:
        name, theirs = work.rejax
        theirs = theirs | {"fill_buffer": warm_up, "eval_freq": work.block, "total_timesteps": work.block}
        return [options.rejax, Path(__file__).parent / "speed/rejax_side.py", name, json.dumps(theirs), options.seeds]
    if work.dreamerv3 and options.dreamerv3:
        (python, checkout), updates = options.dreamerv3, work.config["loop"]["updates_per_iter"] * options.seeds
        return [python, Path(__file__).parent / "speed/dreamerv3_side.py", checkout, work.dreamerv3, updates]
    return None


def measure(name: str, options: argparse.Namespace, folder: Path, meter: Callable[[], float]) -> dict[str, str]:
    work, blocks, rates = WORK[name]._replace(block=options.block or WORK[name].block), options.blocks, []
    config = config_of(work, options)
    warm_up = config["loop"]["learning_starts"]
    commands = [our_command(config, folder / "ours"), peer_command(work, warm_up, options, folder)]
    sides: list[Side] = []
    try:
        for command in filter(None, commands):
            sides.append(Side(command, folder / "errors"))
            has_replay = len(sides) == 1 or not work.dreamerv3
            # The first trained block holds the last of the compiling.
            for _ in range(has_replay * warm_up // work.block + 1):
                sides[-1].run_block()
        for _ in range(blocks):
            for side in sides:
                side.run_block()
            rates.append(meter())
    finally:
        peaks = [side.end() for side in sides]

    times = [np.array(side.seconds[-blocks:]) / (work.block * options.seeds) for side in sides]
    starts = [sum(side.seconds[:-blocks]) for side in sides]  # from the launch to the end of the first trained block
    group = Experiment(config).groups[0]
    row = {
        "Work": name,
        "Compile, s": f"{worldmodel.load(folder / 'ours')['meta']['compile_seconds']:.0f}",
        "Start, s": f"{starts[0]:.0f}",
        "ms per run-step": spread(times[0] * 1e3, "#.3g"),
        "Of multiply rate": spread(flops_per_step(group.loop) / times[0] / np.array(rates), ".0%"),
        "GFLOP/s": f"{np.median(rates) / 1e9:.0f}",
        "State per run, MB": f"{sum(group.footprint) / 1e6:.1f}",
        "Peak, MB": f"{peaks[0] / 1e6:.0f}",
    }
    row["Peer: ms"] = f"{np.median(times[1]) * 1e3:#.3g}" if len(sides) > 1 else ""
    row["Peer: start, s"] = f"{starts[1]:.0f}" if len(sides) > 1 else ""
    row["Peer: peak, MB"] = f"{peaks[1] / 1e6:.0f}" if len(sides) > 1 else ""
    row["Speed-up"] = spread(times[1] / times[0], ".2f") if len(sides) > 1 else ""
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help=f"default: {' '.join(WORK)}")
    parser.add_argument("--reference", type=Path, help="a checkout of the paper's code that runs on this JAX")
    parser.add_argument("--rejax", metavar="PYTHON", help="of an environment with rejax 0.1.3 and gymnax 0.0.9")
    parser.add_argument("--dreamerv3", nargs=2, metavar=("PYTHON", "DIR"), help="with its requirements; its checkout")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--block", type=int, help="steps between evaluations (default: a few seconds' worth)")
    parser.add_argument("--blocks", type=int, default=5, help="timed blocks on each side")
    parser.add_argument("--precision", choices=["bfloat16"], help="of our side")
    options = parser.parse_args()
    if unknown := set(options.work) - set(WORK):
        parser.error(f"unknown work: {', '.join(unknown)}")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # three processes share an accelerator
    os.environ["WORLDMODEL_CACHE"] = "off"  # so that compiling is timed

    meter, devices = rate_meter(), worldmodel.set_up_devices()
    print(f"{len(devices)} × {devices[0].device_kind}; {options.seeds} seeds\n")
    for number, name in enumerate(options.work or WORK):
        with tempfile.TemporaryDirectory() as folder:
            row = measure(name, options, Path(folder), meter)
        if number == 0:
            print("", *row, "\n" + "|-" * len(row) + "|", sep="|")
        print("", *row.values(), "", sep="|", flush=True)


if __name__ == "__main__":
    main()
