"""A wave's checkpoints: `ITERATION/` holds the states, the metrics so far, and a checksum of each file."""

import json
import math
import shutil
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import numpy as np

from worldmodel.errors import InputError
from worldmodel.experiment.wave import Wave
from worldmodel.loop.drivers import CompiledLoop
from worldmodel.loop.loop import RunState
from worldmodel.migrations import checkpoints as migrations
from worldmodel.results.record import Table
from worldmodel.runtime.devices import tree_bytes
from worldmodel.runtime.files import write_text, writing
from worldmodel.runtime.hosts import check_all_agree, from_every_host, refusing_together

CHECKPOINT_FORMAT = 2
CHUNK_BYTES = 64_000_000  # states are copied and written in chunks, so that saving takes little extra memory


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    iteration: int
    chunks: int
    seconds: float
    diverged: list[bool]
    format: int

    def metrics(self) -> Table:
        return _read(self.path / "metrics.npz")

    def states(self, loop: CompiledLoop) -> Iterator[RunState]:
        """One per replica, in NumPy."""
        named, structure = _named_leaves(loop.state_spec), jax.tree.structure(loop.state_spec)
        for number in range(self.chunks):
            part = self.path / f"part-{number}"
            if self.format == CHECKPOINT_FORMAT:
                stored = _read(part.with_suffix(".npz"))
            else:
                cursor = loop.setup.schedule.clock_at(self.iteration).cursor
                stored = migrations.read_part(part, named, loop.replay.frames, cursor)
            for name, like in named.items():
                found = stored.get(name)
                if like.size and (found is None or (found.shape[1:], found.dtype) != (like.shape, like.dtype)):
                    raise InputError(f"{self.path} does not fit this set-up at {name}; has the environment changed?")
            for run in range(len(stored["key"])):
                leaves = (stored[name][run] if x.size else np.zeros(x.shape, x.dtype) for name, x in named.items())
                yield jax.tree.unflatten(structure, leaves)


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self.folder = folder
        self.keep = keep

    @property
    def number(self) -> int:
        """The wave's number."""
        return int(self.folder.name.removeprefix("wave-"))

    def latest(self) -> Checkpoint | None:
        """The newest one that is whole, in every process: a crash may have let only some of them finish theirs."""
        with refusing_together():
            own = self._latest_until(math.inf)
        shared = from_every_host(own.iteration if own else 0).min()
        found = own if own and own.iteration == shared else self._latest_until(shared) if own else None
        check_all_agree(str(found and found.iteration), "the checkpoints that they have")
        return found

    def _latest_until(self, iteration: float) -> Checkpoint | None:
        for path in reversed([path for path in self._saved() if int(path.name) <= iteration]):
            try:
                manifest = json.loads((path / "manifest.json").read_text())
                if manifest["format"] > CHECKPOINT_FORMAT:
                    raise InputError(f"{path} has a newer format than this release reads; upgrade worldmodel")
                manifest = migrations.MANIFEST | manifest
                if (processes := manifest["processes"]) != jax.process_count():
                    raise InputError(f"{path} was written by one of {processes} processes; resume with as many")
                if manifest["checksums"] == checksums_of(path):
                    facts = (manifest[key] for key in ("parts", "seconds", "diverged", "format"))
                    return Checkpoint(path, int(path.name), *facts)
            except InputError:
                raise
            except (OSError, ValueError, KeyError, TypeError):
                pass
            warnings.warn(f"the checkpoint {path} is damaged; going back to before it", stacklevel=2)
        return None

    def save(self, wave: Wave, metrics: Table, diverged: np.ndarray, seconds: float) -> None:
        """A checkpoint gets its name only when whole, and older ones are removed only after that."""
        if not self.keep:
            return
        path, partial = self.folder / str(wave.iteration), self.folder / "partial"
        try:
            with writing(path):
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
                np.savez(partial / "metrics.npz", allow_pickle=False, **metrics)
                manifest = {"format": CHECKPOINT_FORMAT, "seconds": seconds, "diverged": diverged.tolist()}
                manifest |= {"processes": jax.process_count()}
                manifest |= {"parts": _save_states(wave, partial), "checksums": checksums_of(partial)}
                write_text(partial / "manifest.json", json.dumps(manifest, indent=1))
                for damaged in (old for old in self._saved() if int(old.name) >= wave.iteration):
                    shutil.rmtree(damaged)
                partial.rename(path)
                for old in self._saved()[: -self.keep]:
                    shutil.rmtree(old.rename(partial))
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _saved(self) -> list[Path]:
        paths = (path for path in self.folder.glob("*") if path.name.isdecimal())
        return sorted(paths, key=lambda path: int(path.name))


def _save_states(wave: Wave, folder: Path) -> int:
    states, chunks = wave.replicas(), 0
    runs_per_chunk = max(CHUNK_BYTES // tree_bytes(wave.program.loop.state_spec), 1)
    while runs := list(islice(states, runs_per_chunk)):
        stacked = jax.tree.map(lambda *xs: np.stack(xs) if len(xs) > 1 else xs[0][None], *runs)
        del runs
        np.savez(folder / f"part-{chunks}.npz", allow_pickle=False, **_named_leaves(stacked))
        chunks += 1
    return chunks


def _read(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as file:
        return dict(file)


def _named_leaves(state: RunState) -> dict[str, Any]:
    """The state's arrays by name, not by position, so that the state can grow."""
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(state)}


def checksums_of(folder: Path) -> dict[str, int]:
    checksums = {}
    for path in folder.rglob("*"):
        if path.is_file() and path.name != "manifest.json" and not path.name.startswith("."):
            checksum = 0
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    checksum = zlib.crc32(block, checksum)
            checksums[path.relative_to(folder).as_posix()] = checksum
    return checksums
