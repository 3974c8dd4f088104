"""What a job asks of its scheduler, checked so that only plain words reach a job script."""

import getpass
import math
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from worldmodel.errors import InputError

WARNING_SECONDS = 120  # before the time limit, to save a checkpoint in
LOCAL_MINUTES = 365 * 24 * 60  # submitit needs a limit even where there is none
_UNITS = {"K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2}


@dataclass(frozen=True)
class Resources:
    partition: str | None = None
    gpus: int | None = None
    cpus: int | None = None
    time: str | None = None  # minutes, or any of sbatch's forms
    memory: str | None = None  # gigabytes, or with a unit
    slurm: Mapping[str, str] = field(default_factory=dict)  # further options of sbatch

    def executor(self, cluster: str, logs: Path) -> Any:
        import submitit

        if re.search(r"[%\\\n\"]", str(logs)):
            raise InputError(f'a scheduler cannot write logs to {logs}; choose an --output without %, \\ or "')
        minutes = None if self.time is None else parse_minutes(self.time)
        python = f"{shlex.quote(sys.executable)} -P"  # or a user's environments.py would hide ours from the job
        if cluster == "local":
            if self.partition or self.gpus or self.cpus or self.memory or self.slurm:
                raise InputError("--partition, --gpus, --cpus, --memory and --slurm need --cluster slurm")
            local = submitit.LocalExecutor(logs, max_num_timeout=sys.maxsize, python=python)
            local.update_parameters(timeout_min=minutes or LOCAL_MINUTES)
            return local
        if cluster != "slurm":
            raise InputError(f"--cluster must be slurm or local, not {cluster!r}")
        parameters = self.slurm_parameters(minutes or 24 * 60)
        if shutil.which("sbatch") is None:
            raise InputError("SLURM's sbatch is not on the PATH; submit from a login node, or pass --cluster local")
        slurm = submitit.SlurmExecutor(logs, max_num_timeout=sys.maxsize, python=python)
        slurm.update_parameters(**parameters)
        return slurm

    def slurm_parameters(self, minutes: int) -> dict[str, Any]:
        if (self.gpus or 0) < 0 or (self.cpus is not None and self.cpus < 1):
            raise InputError("--gpus cannot be negative, and --cpus must be at least 1")
        options: dict[str, Any] = {"requeue": True}
        options |= {"partition": self.partition, "gpus_per_node": self.gpus or None}
        options |= {"mem": self.memory and f"{parse_megabytes(self.memory)}M"}
        options |= {key.lstrip("-").replace("-", "_"): value or True for key, value in self.slurm.items()}
        for key, value in options.items():
            if not re.fullmatch(r"[a-z][a-z0-9_]*", key) or not str(value).isprintable():
                raise InputError(f"{shlex.quote(f'{key}={value}')} is not an option that sbatch can take")
        return {
            "job_name": "worldmodel",
            "time": minutes,
            "cpus_per_task": self.cpus,
            "signal_delay_s": min(WARNING_SECONDS, minutes * 15),
            "additional_parameters": {key: value for key, value in options.items() if value is not None},
        }


def parse_minutes(text: str) -> int:
    """sbatch's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,7}(?::\d{1,2}){0,2})", str(text).strip())
    if match:
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        if seconds := int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False)):
            return math.ceil(seconds / 60)
    raise InputError(f"--time {text}: give minutes, HH:MM:SS or D-HH:MM:SS")


def parse_megabytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([KMGT])?(?:I?B)?", str(text).strip().upper())
    if not match:
        raise InputError(f"--memory {text}: give gigabytes, or a size such as 500M or 16G")
    return math.ceil(float(match[1]) * _UNITS[match[2] or "G"])


def jobs_in_queue() -> set[str]:
    """This user's pending and running jobs, one id per task of an array."""
    command = ["squeue", "--noheader", "--array", "--format=%i", f"--user={getpass.getuser()}"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode:
        raise InputError(f"SLURM does not answer: {answer.stderr.strip()}")
    return set(answer.stdout.split())
