"""Install the last commit with plain pip into a new environment, and train in a folder with an environments.py."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GIT_URL = "git+" + ROOT.as_uri().replace("://", "://localhost")  # older pips want a host
NETWORKS = [f"--set=agent.{name}_network.hidden_units=8" for name in ("actor", "critic")]
BRIEFLY = ["--set=num_seeds=1", "--set=steps=64", "--set=loop.learning_starts=32", "--set=eval.max_steps=5"]
SAC = ["train", "sac-pendulum", *NETWORKS, *BRIEFLY, "--overwrite"]
EXAMPLES = {
    "brax": [*SAC, "--set=env.name=brax/inverted_pendulum", "--set=env.backend=spring"],
    "playground": [*SAC, "--set=env.name=playground/PendulumSwingup"],
    "dm_control": [*SAC, "--set=env.name=dm_control/pendulum-swingup"],
    "robotics": ["train", "her-fetch-reach", *BRIEFLY, "--set=eval.episodes=2"],
    "cuda": SAC,  # on the CPU, where there is no GPU
    "datasets": ["dataset", "data.h5"],
    "cluster": ["submit", *SAC[1:], "--shards=1", "--cluster=local", "-o", "submitted"],
    "tensorboard": [*SAC, "--set=log.tensorboard=true"],
    "wandb": [*SAC, "--set=log.wandb={}"],
}
WRITE_HDF5 = """
import h5py
with h5py.File("data.h5", "w") as file:
    file.update(observations=[[0.0], [1.0]], actions=[[0.0], [1.0]], rewards=[0.0, 1.0], terminals=[False, True])
"""


def run(step: str, *command: object, folder: Path) -> None:
    started = time.perf_counter()
    clean = ["env", "-u", "PYTHONPATH", "WANDB_MODE=offline"]
    done = subprocess.run([*clean, *map(str, command)], cwd=folder, capture_output=True, text=True)
    if done.returncode or "training goes on without it" in done.stderr:
        sys.exit(f"{step} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    score = next((line for line in done.stdout.splitlines() if "last score" in line), "")
    print(f"{step}: {time.perf_counter() - started:.0f} s  {score}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=["wheel", "git"])
    parser.add_argument("extras", nargs="*", help=f"added one after another: {' '.join(EXAMPLES)}")
    parser.add_argument("--python", default=sys.executable)
    options = parser.parse_args()
    if unknown := set(options.extras) - set(EXAMPLES):
        parser.error(f"there is no example for {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as name:
        scripts, folder, source = Path(name, "venv", "bin"), Path(name, "my café runs"), GIT_URL
        folder.mkdir()
        (folder / "environments.py").write_text("MINE = True\n")
        run("venv", options.python, "-m", "venv", scripts.parent, folder=folder)
        if options.source == "wheel":
            run("build", scripts / "pip", "wheel", "--no-deps", "-w", name, source, folder=folder)
            source = next(Path(name).glob("*.whl")).as_uri()
        run("install", scripts / "pip", "install", f"worldmodel @ {source}", folder=folder)
        run("quickstart", scripts / "worldmodel", "train", "quickstart", folder=folder)
        for extra in options.extras:
            run(f"install {extra}", scripts / "pip", "install", f"worldmodel[{extra}] @ {source}", folder=folder)
            if extra == "datasets":
                run("write a dataset", scripts / "python", "-c", WRITE_HDF5, folder=folder)
            run(f"use {extra}", scripts / "worldmodel", *EXAMPLES[extra], folder=folder)


if __name__ == "__main__":
    main()
