"""Finding a dataset, and reading it whatever its format."""

import os
import zipfile
import zlib
from pathlib import Path

from worldmodel.datasets.columns import read_columns
from worldmodel.datasets.hdf5 import open_hdf5
from worldmodel.datasets.npz import open_npz
from worldmodel.datasets.recording import Recording, split_into_episodes
from worldmodel.errors import InputError

HDF5_MARK = b"\x89HDF\r\n\x1a\n"
PICKLE_MARK = b"\x80"
_DAMAGE = (OSError, EOFError, ValueError, KeyError, TypeError, IndexError, RuntimeError, zipfile.BadZipFile, zlib.error)


def read_recording(path: str | os.PathLike[str], max_episode_steps: int | None = None) -> Recording:
    """From an NPZ or HDF5 file, a Minari dataset's folder, or its id. The content decides, not the name."""
    try:
        file = _located(path)
        with file.open("rb") as start:
            mark = start.read(len(HDF5_MARK))
        if mark != HDF5_MARK and not mark.startswith(b"PK"):
            kind = {b"": "it is empty", PICKLE_MARK: "it is a pickle, which is never loaded"}.get(mark[:1])
            raise InputError(f"a dataset must be an NPZ or HDF5 file, and {kind or 'it is neither'}")
        with (open_hdf5 if mark == HDF5_MARK else open_npz)(file) as source:
            columns, names = read_columns(source)
        return split_into_episodes(source, columns, names, max_episode_steps)
    except InputError as error:
        raise InputError(*(f"{path}: {problem}" for problem in error.problems)) from error
    except PermissionError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except _DAMAGE as error:
        raise InputError(f"{path}: the file is cut short or damaged ({type(error).__name__}: {error})") from error


def _located(path: str | os.PathLike[str]) -> Path:
    minari = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
    given = Path(path).expanduser()
    if os.path.isfile(given):  # noqa: PTH113 (never raises)
        return given
    for folder in (given, given / "data", minari / given / "data"):
        if os.path.isfile(folder / "main_data.hdf5"):  # noqa: PTH113
            return folder / "main_data.hdf5"
        if os.path.isfile(folder / "metadata.json"):  # noqa: PTH113
            raise InputError("this Minari dataset has no main_data.hdf5; only its hdf5 format is read")
    if os.path.isdir(given):  # noqa: PTH112
        raise InputError("is a folder, but not a Minari dataset: it has no data/main_data.hdf5")
    raise InputError(f"no such file, and no Minari dataset of that id in {minari} (nothing is downloaded)")
