"""Training processes that take turns, a block at a time, so that all of them meet the same machine."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

OUR_SIDE = """
import json, sys, worldmodel
def report(steps, *_):
    if steps: print("time:", steps, flush=True)
worldmodel.train(json.loads(sys.argv[1]), sys.argv[2], on_eval=report, progress=False)
"""


def our_command(config: dict[str, Any], output: Path) -> list[Any]:
    return [sys.executable, "-c", OUR_SIDE, json.dumps(config), output]


def spread(values: np.ndarray, form: str) -> str:
    return f"{np.median(values):{form}} ({values.min():{form}}–{values.max():{form}})"


def peak_bytes(pid: int) -> int:
    """Of a living process, on Linux. `ru_maxrss` would count the peak of the process that launched it."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])


class Side:
    """A process that prints a line with `time:` after each block, and is paused between its turns."""

    def __init__(self, command: list[Any], errors: Path) -> None:
        self.errors = errors
        self.seconds: list[float] = []
        with errors.open("a") as file:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
            )

    def run_block(self) -> None:
        started = time.perf_counter()
        self.process.send_signal(signal.SIGCONT)
        if not any("time:" in line for line in self.process.stdout or []):
            sys.exit(f"a side ended early:\n{self.errors.read_text()[-2000:]}")
        self.process.send_signal(signal.SIGSTOP)
        self.seconds.append(time.perf_counter() - started)

    def end(self) -> int:
        """Its peak memory, in bytes."""
        peak = peak_bytes(self.process.pid) if self.process.poll() is None else 0
        self.process.kill()
        self.process.wait()
        return peak
