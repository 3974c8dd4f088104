"""HDF5 files, in the layouts of D4RL, d3rlpy and Minari, or with their columns in groups."""

import contextlib
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from environments.contract import AnySpace, Box, Other
from worldmodel.datasets.columns import matched
from worldmodel.datasets.episodes import check_episodes, from_episodes, with_indices
from worldmodel.datasets.minari import minari_source
from worldmodel.datasets.source import Column, Source, joined, last_rows
from worldmodel.errors import InputError, require_extra

DEEPEST_GROUP = 4


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[Source]:
    require_extra("h5py", "datasets", "an HDF5 file")
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        if "episode_0" in file and "terminations" in _groups(file).get("episode_0", ["terminations"]):
            yield _minari(file, path.with_name("metadata.json"))
        elif "observations_0" in file:
            yield _d3rlpy_episodes(file)
        else:
            yield _wherever_they_are(file)


def _wherever_they_are(file: Any) -> Source:
    """The columns at the top, or else in the one group that has them, or in numbered groups, each an episode."""
    found = _highest_with(file, marker := "rewards") or _highest_with(file, marker := "actions")
    if len(found) > 1:
        if len({re.sub(r"\d+$", "0", name) for name in found}) > 1:
            raise InputError(
                f"the groups {', '.join(list(found)[:5])} each hold {marker}; save the one to learn from alone"
            )
        return from_episodes(
            "HDF5, an episode to a group", dict(sorted(found.items(), key=lambda x: (len(x[0]), x[0])))
        )
    columns = next(iter(found.values())) if found else _columns(file)
    return with_indices(Source("d3rlpy HDF5" if "episode_terminals" in columns else "D4RL HDF5", columns))


def _highest_with(file: Any, column: str) -> dict[str, dict[str, Column]]:
    level = [file]
    for _ in range(DEEPEST_GROUP + 1):
        if found := {group.name.strip("/"): x for group in level if column in matched(x := _columns(group))}:
            break
        level = [inner for group in level for inner in _groups(group).values()]
    return found


def _columns(group: Any) -> dict[str, Column]:
    """With those of its `infos`."""
    import h5py

    if isinstance(group.get("rewards", getlink=True), h5py.SoftLink | h5py.ExternalLink):  # it would count as absent
        raise InputError("rewards is a link, and links are not followed; store the column itself")
    holders = {"": group} | {f"{name}/": x for name, x in _groups(group).items() if name in ("info", "infos")}
    return {prefix + name: _column(x, name) for prefix, x in holders.items() for name in x if _is_array(x, name)}


def _groups(group: Any) -> dict[str, Any]:
    import h5py

    own = [name for name in group if isinstance(group.get(name, getlink=True), h5py.HardLink)]
    return {name: group[name] for name in own if isinstance(group[name], h5py.Group)}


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


def _d3rlpy_episodes(file: Any) -> Source:
    """Read the layout that d3rlpy has written since version 2."""
    count = sum(name.startswith("rewards_") for name in file)
    parts = {
        name: [_column(file, f"{name}_{i}") for i in range(count)] for name in ("observations", "actions", "rewards")
    }
    lengths, terminated = (
        check_episodes(parts, 0),
        [bool(_column(file, f"terminated_{i}").read()) for i in range(count)],
    )
    flags = {"terminals": last_rows(lengths, terminated), "episode_terminals": last_rows(lengths)}
    return Source("d3rlpy HDF5", {name: joined(each) for name, each in parts.items()} | flags)


def _minari(file: Any, metadata_path: Path) -> Source:
    numbers = sorted(int(name[8:]) for name in file if name.startswith("episode_") and name[8:].isdecimal())
    groups = [file[f"episode_{number}"] for number in numbers]
    metadata = json.loads(metadata_path.read_bytes()) if metadata_path.is_file() else dict(file.attrs)
    layout = _layout(groups[0], "observations"), _layout(groups[0], "actions")
    return minari_source([partial(_at, group) for group in groups], metadata, layout)


def _at(group: Any, path: tuple[Any, ...]) -> Column | None:
    *holders, name = (f"_index_{key}" if isinstance(key, int) else key for key in path)
    for holder in holders:
        if (group := _groups(group).get(holder)) is None:
            return None
    return _column(group, name) if _is_array(group, name) else None


def _layout(group: Any, name: str) -> AnySpace:
    """Boxes, by the names and shapes of the arrays. HDF5 keeps no order, so they go by the alphabet."""
    if (inner := _groups(group).get(name)) is not None:
        return {key: _layout(inner, key) for key in sorted(inner)}
    column = _column(group, name)
    return Other("text or JPEG") if column.dtype.hasobject else Box(-np.inf, np.inf, column.shape[1:], column.dtype)
