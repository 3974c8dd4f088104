"""NumPy's archives."""

import contextlib
import json
import re
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from environments.spaces.spaces import Spaces, space_from, stored_observations, stored_space
from worldmodel.datasets.episodes import from_episodes, with_indices
from worldmodel.datasets.source import Column, Source

_SPACES_MARK = b'{"worldmodel": '  # how an archive's comment begins if it holds the spaces


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Source]:
    """Only headers are read here, so a column that is not needed may hold anything, pickles too."""
    with zipfile.ZipFile(path) as archive:
        source = Source("NPZ", _columns(archive))
        if archive.comment.startswith(_SPACES_MARK):
            stated = json.loads(archive.comment)["worldmodel"]
            source.observation_space = space_from(stated["observations"])
            source.action_space = space_from(stated["actions"])
        yield with_indices(source)


def write_npz(file: IO[bytes], columns: dict[str, Any], spaces: Spaces) -> None:
    """The spaces go into the archive's comment, so that `np.load` shows nothing but columns."""
    stated = {"observations": stored_observations(spaces.observations), "actions": stored_space(spaces.actions.own)}
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, values in columns.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, values, allow_pickle=False)
        if len(comment := json.dumps({"worldmodel": stated}).encode()) < 2**16:  # the most that a comment holds
            archive.comment = comment


def read_npz_folder(paths: list[Path]) -> Source:
    """An episode in each file, in the order of their names, with numbers counted as numbers."""

    def naturally(path: Path) -> list[Any]:
        return [int(x) if index % 2 else x for index, x in enumerate(re.split(r"(\d+)", path.name))]

    def reopening(path: Path, name: str) -> np.ndarray:  # there may be more files than can be open at once
        with zipfile.ZipFile(path) as archive:
            return _read(archive, f"{name}.npy")

    episodes = {}
    for path in sorted(paths, key=naturally):
        with zipfile.ZipFile(path) as archive:
            episodes[path.name] = {
                k: x._replace(read=partial(reopening, path, k)) for k, x in _columns(archive).items()
            }
    return from_episodes("NPZ, an episode to a file", episodes)


def _columns(archive: zipfile.ZipFile) -> dict[str, Column]:
    names = [name for name in archive.namelist() if name.endswith(".npy") and re.fullmatch("(infos?/)?[^/]+", name)]
    return {name.removesuffix(".npy"): _column(archive, name) for name in names}


def _column(archive: zipfile.ZipFile, name: str) -> Column:
    with archive.open(name) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    return Column(shape, dtype, partial(_read, archive, name))


def _read(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as file:
        return npy.read_array(file, allow_pickle=False)
