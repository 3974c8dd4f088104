"""Train sac-pendulum whole, split over two CPU devices, and split over two processes. Exits 1 if they differ."""

import argparse
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import worldmodel
from worldmodel.results.loading import load_params

LARGEST_GAP = 15  # in return: about twice the standard error of one evaluation


def train(folder: Path, runs: int, *flags_of_processes: list[str], split: int = 1) -> None:
    command = [sys.executable, "-m", "worldmodel", "train", "sac-pendulum", "-o", str(folder)]
    command += [
        "--set",
        f"num_seeds={runs}",
        "--set",
        f"loop.devices_per_run={split}",
        "--set",
        "checkpoint.every=18000",
    ]
    environment = os.environ | {"no_proxy": "127.0.0.1"}
    processes = [subprocess.Popen(command + flags, env=environment, stdout=sys.stderr) for flags in flags_of_processes]
    if any([process.wait() for process in processes]):  # noqa: C419 (waits for all)
        sys.exit(f"training {folder} failed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the runs")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--process"]
    whole, devices, processes = (options.folder / name for name in ("whole", "devices", "processes"))
    train(whole, options.runs, ["--devices", "1"])
    train(devices, options.runs, ["--devices", "2"], split=2)
    train(processes, options.runs, [*meeting, "0/2"], [*meeting, "1/2"], split=2)

    print("|Run|Score|Its runs|Seconds per run|\n|-|-|-|-|")
    means = []
    for folder in (whole, devices, processes):
        results = worldmodel.load(folder)
        runs, seconds = results["metrics"]["score"][-3:].mean(axis=0), results["meta"]["training_seconds"]
        means.append(runs.mean())
        print(f"|{folder.name}|{runs.mean():.0f}|{', '.join(f'{x:.0f}' for x in runs)}|{seconds / len(runs):.0f}|")
    params = (load_params(folder / "params.pkl") for folder in (processes, processes / "process-1"))
    same = jax.tree.all(jax.tree.map(np.array_equal, *params))
    print(f"the two processes' parameters are {'bit-identical' if same else 'DIFFERENT'}")

    # As after a crash in which only one process finished its last checkpoint.
    resumed = shutil.copytree(processes, options.folder / "resumed", ignore=shutil.ignore_patterns("*.pkl"))
    shutil.rmtree(max(resumed.glob("process-1/checkpoints/wave-0/*"), key=lambda path: int(path.name)))
    train(resumed, options.runs, [*meeting, "0/2", "--resume"], [*meeting, "1/2", "--resume"], split=2)
    exact = (resumed / "params.pkl").read_bytes() == (processes / "params.pkl").read_bytes()
    print(f"resumed from an earlier checkpoint, they end {'bit-identical' if exact else 'DIFFERENT'}")
    return int(not (same and exact and np.ptp(means) < LARGEST_GAP))


if __name__ == "__main__":
    sys.exit(main())
