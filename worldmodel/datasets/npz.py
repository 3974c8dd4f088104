"""NumPy's archives."""

import contextlib
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from worldmodel.datasets.source import Column, Source


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Source]:
    """Only headers are read here, so a column that is not needed may hold anything, pickles too."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy") and "/" not in name]
        yield Source("NPZ", {name.removesuffix(".npy"): _column(archive, name) for name in names})


def _column(archive: zipfile.ZipFile, name: str) -> Column:
    with archive.open(name) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    return Column(shape, dtype, partial(_read, archive, name))


def _read(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as file:
        return npy.read_array(file, allow_pickle=False)
