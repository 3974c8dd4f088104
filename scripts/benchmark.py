"""Time the paper's five published configs, alone or beside the paper's own code. Run nothing else meanwhile.

Each side is a process that trains and evaluates in blocks. They take turns, a block at a time, the other
being paused, so that both meet the same machine. Times are medians over blocks.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import jax
import numpy as np
import psutil
from jax.extend.core import Jaxpr, jaxprs_in_params

import worldmodel
from worldmodel.run.experiment import Experiment

# Our name for each, and the reference's trainer and config.
CONFIGS = {
    "categorical": ("train_latent_model_DQN.py", "categorical_latent_model.json"),
    "gaussian": ("train_latent_model_DQN.py", "gaussian_latent_model.json"),
    "observation": ("train_simple_model_DQN.py", "simple_model.json"),
    "perfect": ("train_perfect_model_DQN.py", "perfect_model.json"),
    "replay": ("train_ER_DQN.py", "ER.json"),
}
OUR_SIDE = """
import json, sys, worldmodel
def report(steps, *_):
    if steps: print("time:", steps, flush=True)
worldmodel.train(json.loads(sys.argv[1]), sys.argv[2], on_eval=report, progress=False)
"""


class Side:
    """A training process that prints a line with `time:` after each block."""

    def __init__(self, arguments: list[Any], folder: Path) -> None:
        with (folder / "errors").open("a") as errors:
            command = [sys.executable, "-u", *map(str, arguments)]
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True)
        self.errors = folder / "errors"
        self.seconds: list[float] = []
        self.resident: list[int] = []

    def run_block(self) -> None:
        started = time.perf_counter()
        self.process.send_signal(signal.SIGCONT)
        if not any("time:" in line for line in self.process.stdout or []):
            sys.exit(f"a side ended early:\n{self.errors.read_text()[-2000:]}")
        self.process.send_signal(signal.SIGSTOP)
        self.seconds.append(time.perf_counter() - started)
        self.resident.append(psutil.Process(self.process.pid).memory_info().rss)

    def end(self) -> int:
        """Its peak memory, in bytes."""
        os.kill(self.process.pid, signal.SIGKILL)
        return os.wait4(self.process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def multiply_rate(size: int = 1024, repeats: int = 10) -> float:
    """FLOP/s of all devices together on large float32 products, at their best."""
    matrices = [jax.device_put(np.eye(size, dtype=np.float32), device) for device in worldmodel.set_up_devices()]
    power = jax.jit(lambda x: jax.lax.fori_loop(0, repeats, lambda _, y: y @ x, x))
    seconds = []
    for _ in range(8):
        started = time.perf_counter()
        jax.block_until_ready([power(matrix) for matrix in matrices])
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 * repeats * len(matrices) / min(seconds)


def multiply_flops(jaxpr: Jaxpr) -> int:
    """Of the products really made: sums of gathered rows count for nothing."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            left: Any = equation.invars[0].aval
            result: Any = equation.outvars[0].aval
            summed = math.prod(left.shape[axis] for axis in equation.params["dimension_numbers"][0][0])
            total += 2 * summed * math.prod(result.shape)
        total += equation.params.get("length", 1) * sum(map(multiply_flops, jaxprs_in_params(equation.params)))
    return total


def measure(name: str, options: argparse.Namespace, folder: Path, rate: float) -> dict[str, str]:
    block, seeds = options.block, options.seeds
    config = {"extends": f"paper-procmaze-{name}-high", "num_seeds": seeds}
    config |= {"eval": {"every": block}, "loop": {"learning_starts": block}}
    commands = [["-c", OUR_SIDE, json.dumps(config), folder / "ours"]]
    if options.reference:
        trainer, published = CONFIGS[name]
        flat = json.loads((options.reference / "configs" / published).read_text())
        flat |= {"num_seeds": seeds, "eval_frequency": block, "training_start_time": block}
        (folder / "flat.json").write_text(json.dumps(flat))
        commands.append([options.reference / trainer, "-c", folder / "flat.json", "-o", folder / "theirs"])

    sides: list[Side] = []
    try:
        for command in commands:  # the warm-up and the first trained block hold all the compiling
            sides.append(Side(command, folder))
            sides[-1].run_block()
            sides[-1].run_block()
        for _ in range(options.blocks):
            for side in sides:
                side.run_block()
    finally:
        peaks = [side.end() for side in sides]

    times = [np.array(side.seconds[2:]) / (block * seeds) for side in sides]
    group = Experiment(config).groups[0]
    loop, state = group.loop, group.loop.state_spec
    update = jax.make_jaxpr(loop.learn)(state.agent, state.ring, loop.setup.schedule.clock_at(1), jax.random.key(0))
    row = {
        "Config": name,
        "Compile, s": f"{worldmodel.load(folder / 'ours')['meta']['compile_seconds']:.0f}",
        "ms per seed-step": f"{median(times[0]) * 1e3:.2f}",
        "Of multiply rate": f"{multiply_flops(update.jaxpr) / median(times[0]) / rate:.0%}",
        "State per seed, MB": f"{sum(group.footprint) / 1e6:.1f}",
        "Peak, MB": f"{peaks[0] / 1e6:.0f}",
        "Growth, MB": f"{(sides[0].resident[-1] - sides[0].resident[1]) / 1e6:+.0f}",
    }
    if options.reference:
        ratios = times[1] / times[0]
        row["Reference: ms"], row["Reference: peak, MB"] = f"{median(times[1]) * 1e3:.2f}", f"{peaks[1] / 1e6:.0f}"
        row["Speed-up (range)"] = f"{median(ratios):.1f}× ({ratios.min():.1f}–{ratios.max():.1f})"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", help=f"default: {' '.join(CONFIGS)}")
    parser.add_argument("--reference", type=Path, help="a checkout of the paper's code that runs on this JAX")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--block", type=int, default=200, help="steps between evaluations")
    parser.add_argument("--blocks", type=int, default=3, help="timed blocks on each side")
    options = parser.parse_args()
    if unknown := set(options.configs) - set(CONFIGS):
        parser.error(f"unknown configs: {', '.join(unknown)}")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # three processes share an accelerator

    rate, devices = multiply_rate(), worldmodel.set_up_devices()
    print(f"{len(devices)} × {devices[0].device_kind}: {rate / 1e9:.0f} GFLOP/s; {options.seeds} seeds\n")
    for number, name in enumerate(options.configs or CONFIGS):
        with tempfile.TemporaryDirectory() as folder:
            row = measure(name, options, Path(folder), rate)
        if number == 0:
            print("", *row, "\n" + "|-" * len(row) + "|", sep="|")
        print("", *row.values(), "", sep="|", flush=True)


if __name__ == "__main__":
    main()
