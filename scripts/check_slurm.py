"""On a real one-node SLURM: submit two shards, requeue one, warn the other of its time limit, and merge.

The result must be bit-identical to the same experiment in one process. See slurm_loopback.sh for what it needs.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from check_resume import differences

import worldmodel
from worldmodel.experiment.cluster.slurm import jobs_in_queue

CONFIG = {"extends": "quickstart", "num_seeds": 2, "steps": 12_000, "eval": {"every": 500}}


def wait_until(condition: Callable[[], object], seconds: float = 900) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("SLURM took too long")
        time.sleep(0.5)


def check(scratch: Path) -> int:
    resources = worldmodel.Resources(partition="main", cpus=1, time="30")
    folder, jobs = worldmodel.submit(CONFIG, 2, scratch / "a; b", resources=resources, devices=1)
    if worldmodel.submit(CONFIG, 2, folder.path, resources=resources)[1]:
        sys.exit("shards that were already queued were submitted again")
    for number, command in enumerate([["scontrol", "requeue"], ["scancel", "--signal=USR2"]]):
        log = folder.shard(number, 2).metrics
        wait_until(lambda log=log: log.exists() and log.read_text().count("\n") > 4)  # type: ignore[misc]
        subprocess.run([*command, jobs[number].job_id], check=True)
    checkpoints = [folder.shard(number, 2).checkpoints / "wave-0" for number in jobs]
    wait_until(lambda: not jobs_in_queue())

    stops = [min(int(path.name) for path in saved.iterdir()) for saved in checkpoints]
    worldmodel.merge([folder.path], scratch / "merged")
    worldmodel.train(CONFIG, scratch / "whole", devices=1, progress=False)
    different = differences(scratch / "whole", scratch / "merged")
    print(f"the shards were stopped at steps {stops} of {CONFIG['steps']}")
    print(f"different: {', '.join(different)}" if different else "merged, they are bit-identical to one process")
    return int(bool(different) or CONFIG["steps"] in stops)


def main() -> int:
    control = Path(__file__).with_name("slurm_loopback.sh")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SLURM_CONF"] = f"{scratch}/slurm/slurm.conf"
        subprocess.run([control, "start", f"{scratch}/slurm"], check=True)
        try:
            return check(Path(scratch))
        finally:
            subprocess.run([control, "stop", f"{scratch}/slurm"], check=True)
            time.sleep(2)  # the daemons save their state as they end


if __name__ == "__main__":
    sys.exit(main())
