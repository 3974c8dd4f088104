"""The time and memory that loading a dataset takes, as it grows to ten million rows."""

import argparse
import multiprocessing
import resource
import time
from pathlib import Path

import h5py
import numpy as np

from worldmodel.datasets.fitting import returns_to_go, transitions_of
from worldmodel.datasets.reading import read_recording
from worldmodel.datasets.spaces import inferred_spaces

SIZES = (1_000_000, 3_000_000, 10_000_000)


def write(path: Path, rows: int) -> None:
    """The shapes of D4RL's Hopper: 106 bytes in each row."""
    random = np.random.default_rng(0)
    obs, timeouts = random.random((rows + 1, 11), np.float32), np.arange(rows) % 1000 == 999
    data = {"observations": obs[:-1], "next_observations": obs[1:], "actions": random.random((rows, 3), np.float32)}
    data |= {"rewards": obs[1:, 0], "terminals": np.zeros(rows, bool), "timeouts": timeouts}
    if path.suffix == ".npz":
        np.savez(path, allow_pickle=False, **data)
        return
    with h5py.File(path, "w") as file:
        file.update(data)


def load(path: Path) -> tuple[float, float]:
    """Seconds, and the megabytes by which the process's peak grew."""
    import scipy.signal  # noqa: F401 (not part of what is timed)

    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    recording = read_recording(path)
    kept = transitions_of(recording, inferred_spaces(recording)[0]), returns_to_go(recording, 0.99, 1, 0, None)
    assert len(kept[0].reward) == len(kept[1])
    return time.perf_counter() - started, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="room for a file of 1.1 GB")
    folder = parser.parse_args().folder
    print("|File|Rows|Its MB|Seconds|Peak MB|Seconds per million rows|Peak over size|\n" + "|-" * 7 + "|")
    # A fresh process for each task, so that every peak is its own.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for path in (folder / "benchmark.npz", folder / "benchmark.hdf5"):
            for rows in SIZES:
                pool.apply(write, (path, rows))
                size, (seconds, peak) = path.stat().st_size / 1e6, pool.apply(load, (path,))
                cells = f"{size:.0f}|{seconds:.1f}|{peak:.0f}|{seconds / rows * 1e6:.2f}|{peak / size:.1f}"
                print(f"|{path.suffix}|{rows:,}|{cells}|", flush=True)
                path.unlink()


if __name__ == "__main__":
    main()
