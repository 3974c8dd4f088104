"""HDF5 files, in the layouts of D4RL, d3rlpy and Minari."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from environments import Box, Discrete
from environments.contract import GOAL_KEYS
from worldmodel.datasets.source import Column, Source, joined, last_rows
from worldmodel.errors import InputError
from worldmodel.extras import require_extra


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[Source]:
    require_extra("h5py", "datasets", "an HDF5 file")
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        if "episode_0" in file:
            yield _minari(file, path.with_name("metadata.json"))
        elif "observations_0" in file:
            yield _d3rlpy_episodes(file)
        else:
            columns = {name: _column(file, name) for name in file if _is_array(file, name)}
            yield Source("d3rlpy HDF5" if "episode_terminals" in columns else "D4RL HDF5", columns)


def _is_array(group: Any, name: str) -> bool:
    import h5py

    return isinstance(group.get(name, getlink=True), h5py.HardLink) and isinstance(group[name], h5py.Dataset)


def _column(group: Any, name: str) -> Column:
    """A dataset is one file: links to other files are not followed."""
    if not _is_array(group, name):
        raise InputError(f"{group.name.strip('/') or 'the file'} has no column {name}")
    array = group[name]

    def read() -> np.ndarray:
        if array.external or array.is_virtual:
            raise InputError(f"{array.name.strip('/')} is stored in another file")
        return array[()]

    return Column(array.shape or (), array.dtype, read)


def _episodes(columns: dict[str, list[Column]], extra_observations: int) -> list[int]:
    """Their lengths, once the columns of each agree."""
    lengths = [column.shape[0] if column.shape else 0 for column in columns["rewards"]]
    for name, parts in columns.items():
        for number, (part, length) in enumerate(zip(parts, lengths, strict=True)):
            expected = (length + extra_observations * (name == "observations"), *parts[0].shape[1:])
            if part.shape != expected or not length:
                raise InputError(f"{name} of episode {number} has shape {list(part.shape)}, not {list(expected)}")
    return lengths


def _d3rlpy_episodes(file: Any) -> Source:
    """Read the layout that d3rlpy has written since version 2."""
    count = sum(name.startswith("rewards_") for name in file)
    parts = {
        name: [_column(file, f"{name}_{i}") for i in range(count)] for name in ("observations", "actions", "rewards")
    }
    lengths, terminated = _episodes(parts, 0), [bool(_column(file, f"terminated_{i}").read()) for i in range(count)]
    flags = {"terminals": last_rows(lengths, terminated), "episode_terminals": last_rows(lengths)}
    return Source("d3rlpy HDF5", {name: joined(each) for name, each in parts.items()} | flags)


def _minari(file: Any, metadata_path: Path) -> Source:
    numbers = sorted(int(name[8:]) for name in file if name.startswith("episode_") and name[8:].isdecimal())
    groups = [file[f"episode_{number}"] for number in numbers]
    parts = {name: [_column(group, name) for group in groups] for name in ("actions", "rewards", "terminations")}
    parts["observations"] = [_flattened(group, "observations") for group in groups]
    lengths, observations = _episodes(parts, 1), parts.pop("observations")
    columns = {name: joined(each) for name, each in parts.items()} | {
        "observations": joined(observations, slice(-1)),
        "next_observations": joined(observations, slice(1, None)),
        "episode_terminals": last_rows(lengths),
    }
    metadata = json.loads(metadata_path.read_bytes()) if metadata_path.is_file() else dict(file.attrs)
    source = Source("Minari", columns, _action_space(json.loads(metadata.get("action_space", "{}"))))
    if "ref_min_score" in metadata and "ref_max_score" in metadata:
        source.reference_scores = float(metadata["ref_min_score"]), float(metadata["ref_max_score"])
    return source


def _flattened(group: Any, name: str) -> Column:
    """A dict of observations, in the order in which the Gymnasium adapter joins it."""
    if _is_array(group, name) or name not in group:
        return _column(group, name)
    keys = GOAL_KEYS if set(group[name]) == set(GOAL_KEYS) else sorted(group[name])
    parts = [_flattened(group[name], key) for key in keys]
    shape = (parts[0].shape[0], sum(math.prod(part.shape[1:]) for part in parts))

    def read() -> np.ndarray:
        return np.concatenate([part.read().reshape(shape[0], -1) for part in parts], axis=1)

    return Column(shape, np.result_type(*(part.dtype for part in parts)), read)


def _action_space(described: dict[str, Any]) -> Box | Discrete | None:
    if described.get("type") == "Box":
        return Box(
            np.array(described["low"], np.float32), np.array(described["high"], np.float32), tuple(described["shape"])
        )
    return Discrete(int(described["n"])) if described.get("type") == "Discrete" and not described.get("start") else None
