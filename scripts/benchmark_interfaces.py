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
from speed.sides import peak_bytes


def launch(arguments: list[str], folder: Path, cache: Path) -> tuple[float, int]:
    """Its seconds, and its peak memory."""
    environment, started = os.environ | {"WORLDMODEL_CACHE": str(cache)}, time.perf_counter()
    with (folder / "output").open("w") as log:
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, stdout=log, stderr=log)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"a call failed:\n{(folder / 'output').read_text()[-2000:]}")
    return time.perf_counter() - started, peak_bytes(usage)


def row(call: Call, folder: Path) -> list[str]:
    python = ["-c", f"import worldmodel\n{call.python}"]
    with tempfile.TemporaryDirectory() as caches:
        command = call.command and launch(["-m", "worldmodel", *call.command.split()], folder, Path(caches, "command"))
        first, later = (launch(python, folder, Path(caches, "python")) for _ in range(2))
    seconds = [f"{each[0]:.1f}" if each else "" for each in (command, first, later)]
    return [f"`{call.name}`", call.input, *seconds, f"{first[1] / 1e6:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the inputs, and what the calls write")
    parser.add_argument("names", nargs="*", help="default: all. The others need what `train` and `fit` have written")
    options = parser.parse_args()
    if unknown := set(options.names) - {call.name for call in calls()}:
        parser.error(f"unknown names: {', '.join(unknown)}")
    options.folder.mkdir(parents=True, exist_ok=True)
    write_inputs(options.folder)
    print("|Call|Input|The command, s|Python, s|A later launch, s|Peak, MB|\n|-|-|-|-|-|-|")
    for call in calls():
        if call.name in options.names or not options.names:
            print("", *row(call, options.folder), "", sep="|", flush=True)


if __name__ == "__main__":
    main()
