"""Kill one run again and again, resume it, and check that it ends bit-identical to an undisturbed one."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import worldmodel
from worldmodel.results.loading import load_params

STEPS_PER_KILL = 600


def differences(first: Path, second: Path) -> list[str]:
    """The metrics, timings aside, and the parameters that are not the same to the last bit."""

    def arrays(folder: Path) -> dict[str, bytes]:
        metrics = {name: x for name, x in worldmodel.load(folder)["metrics"].items() if name != "seconds"}
        leaves = jax.tree.leaves_with_path({"metrics": metrics, "params": load_params(folder / "params.pkl")})
        return {jax.tree_util.keystr(path): np.asarray(x).tobytes() for path, x in leaves}

    ours, theirs = arrays(first), arrays(second)
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def kill_once(command: list[str], folder: Path, during_save: bool, chance: random.Random) -> bool:
    """Kill it some time after it has made a new checkpoint, and say whether that left half of the next."""
    saved = folder / "checkpoints" / "wave-0"
    before = set(saved.glob("[0-9]*"))
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:

        def wait_until(condition: Callable[[], object]) -> None:
            while process.poll() is None and not condition():
                time.sleep(0.0005)

        wait_until(lambda: set(saved.glob("[0-9]*")) - before)
        time.sleep(chance.uniform(0, 0.1))
        if during_save:
            wait_until(lambda: any(saved.glob("partial/part-*")))
            time.sleep(chance.uniform(0, 0.005))
        if process.poll() is not None:
            sys.exit(f"the run ended by itself, with status {process.returncode}")
        process.kill()
    return (saved / "partial").exists()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    settings = [f"steps={options.kills * STEPS_PER_KILL}", "checkpoint.every=70", "eval.every=100", "num_seeds=2"]
    settings += ["loop.learning_starts=50", "loop.buffer_size=500", "agent.horizon=3"]
    settings += [f"agent.{part}.network.hidden_layers=1" for part in ("model", "learner")]
    train = [sys.executable, "-m", "worldmodel", "train", "quickstart", "--resume", *(f"--set={s}" for s in settings)]

    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{scratch}/cache")
        calm, killed = Path(scratch, "calm"), Path(scratch, "killed")
        subprocess.run([*train, "--set=checkpoint.every=null", "-o", str(calm)], check=True, capture_output=True)
        torn = sum(kill_once([*train, "-o", str(killed)], killed, n % 2 == 1, chance) for n in range(options.kills))
        reached = worldmodel.load(killed)["metrics"]["steps"][-1, 0]
        subprocess.run([*train, "-o", str(killed)], check=True, capture_output=True)
        different = differences(calm, killed)
    print(f"{options.kills} kills in the first {reached:.0f} steps, {torn} of them during a save")
    print(f"different: {', '.join(different)}" if different else "metrics and parameters are bit-identical")
    return int(bool(different))


if __name__ == "__main__":
    sys.exit(main())
