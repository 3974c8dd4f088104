"""Time all that users call, from the launch of a process to its end. Run nothing else meanwhile.

The command and Python each begin with an empty cache of compiled programs. Python is then launched again.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from speed.calls import Call, calls, write_inputs


def seconds_of(arguments: list[str], folder: Path, cache: Path) -> float:
    environment, started = os.environ | {"WORLDMODEL_CACHE": str(cache)}, time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"a call failed, with the status {done.returncode}:\n{done.stderr[-2000:]}")
    return time.perf_counter() - started


def row(call: Call, folder: Path) -> list[str]:
    python = ["-c", f"import worldmodel\n{call.python}"]
    command = call.command and ["-m", "worldmodel", *call.command.split()]
    with tempfile.TemporaryDirectory() as caches:
        cells = [f"{seconds_of(command, folder, Path(caches, 'command')):.1f}" if command else ""]
        cells += [f"{seconds_of(python, folder, Path(caches, 'python')):.1f}" for _ in range(2)]
    return [f"`{call.name}`", call.input, *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the inputs, and what the calls write")
    parser.add_argument("names", nargs="*", help="default: all. The others need what `train` and `fit` have written")
    options = parser.parse_args()
    if unknown := set(options.names) - {call.name for call in calls()}:
        parser.error(f"unknown names: {', '.join(unknown)}")
    options.folder.mkdir(parents=True, exist_ok=True)
    write_inputs(options.folder)
    print("|Call|Input|The command, s|Python, s|A later launch, s|\n|-|-|-|-|-|")
    for call in calls():
        if call.name in options.names or not options.names:
            print("", *row(call, options.folder), "", sep="|", flush=True)


if __name__ == "__main__":
    main()
