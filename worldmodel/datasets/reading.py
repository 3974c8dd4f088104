"""Finding a dataset, and reading it whatever its format."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from worldmodel.config.options.plug_ins import is_users
from worldmodel.config.options.replay import DatasetOptions
from worldmodel.data_frames import data_frame_at
from worldmodel.datasets.arrow import read_arrow
from worldmodel.datasets.columns import read_columns
from worldmodel.datasets.hdf5 import open_hdf5
from worldmodel.datasets.npz import open_npz, read_npz_folder
from worldmodel.datasets.recording import Recording, split_into_episodes
from worldmodel.datasets.source import Source
from worldmodel.errors import InputError

HDF5_MARK = b"\x89HDF\r\n\x1a\n"
PICKLE_MARK = b"\x80"
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet")
_DAMAGE = (OSError, EOFError, ValueError, KeyError, TypeError, IndexError, RuntimeError, zipfile.BadZipFile, zlib.error)


def read_recording(
    path: str | os.PathLike[str], max_episode_steps: int | None = None, legacy: bool = False, **options: Any
) -> Recording:
    """From a table, an NPZ or HDF5 file, a folder of NPZ episodes, a Minari dataset's folder, or its id.

    The `options` are those of a config's `dataset`. With `legacy`, it ignores what the first release did: stated
    spaces of observations, and the further names.
    """
    with blaming_file(path):
        with _opened(DatasetOptions(path=os.fspath(path), **options), legacy) as source:
            columns, names = read_columns(source, legacy)
        return split_into_episodes(source, columns, names, max_episode_steps)


@contextmanager
def blaming_file(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(*(f"{path}: {problem}" for problem in error.problems)) from error
    except (PermissionError, FileNotFoundError, IsADirectoryError) as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except _DAMAGE as error:
        raise InputError(f"{path}: the file is cut short or damaged ({type(error).__name__}: {error})") from error


def _opened(options: DatasetOptions, legacy: bool) -> AbstractContextManager[Source]:
    """A file's content decides, not its name; but text counts as a table only by its name, or by naming columns."""
    if data_frame_at(options.path) is None:
        path, mark = _located(options.path), b"PK"
        if not path.is_dir():
            with path.open("rb") as start:
                mark = start.read(len(HDF5_MARK))
        if mark == HDF5_MARK or mark.startswith(b"PK"):
            _refuse_columns(options, path)
            if path.is_dir():
                return nullcontext(read_arrow(path) if _is_arrow(path) else read_npz_folder(_episode_files(path)))
            return open_hdf5(path, legacy) if mark == HDF5_MARK else open_npz(path)
        kind = {b"": "it is empty", PICKLE_MARK: "it is a pickle, which is never loaded"}.get(mark[:1])
        if kind or not (options.observations or options.actions or path.suffix.lower() in TABLE_SUFFIXES):
            raise InputError(f"a dataset must be a table, or an NPZ or HDF5 file, and {kind or 'it is neither'}")
    from worldmodel.datasets.tables.logs import read_table  # pandas is slow to import

    return nullcontext(read_table(options))


def _refuse_columns(options: DatasetOptions, path: Path) -> None:
    if path.suffix.lower() in (".xlsx", ".xlsm", ".ods"):
        raise InputError("workbooks are not read; save the table as CSV")
    names_reward = isinstance(options.reward, str) and not is_users(options.reward)
    if options.observations or options.actions or options.episode or names_reward:
        raise InputError("it is no table, so its columns cannot be chosen; leave their names out")


def _episode_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.suffix.lower() == ".npz" and not path.name.startswith(".")]


def _is_arrow(folder: Path) -> bool:
    return os.path.isfile(folder / "metadata.json") and not _episode_files(folder)  # noqa: PTH113


def _located(path: str | os.PathLike[str]) -> Path:
    minari = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
    given = Path(path).expanduser()
    if os.path.isfile(given):  # noqa: PTH113 (never raises)
        return given
    for folder in (given, given / "data", minari / given / "data"):
        if os.path.isfile(folder / "main_data.hdf5"):  # noqa: PTH113
            return folder / "main_data.hdf5"
        if _is_arrow(folder):
            return folder
    if os.path.isdir(given):  # noqa: PTH112
        if not _episode_files(given):
            raise InputError("is a folder with no .npz files, and not a Minari dataset: it has no data/metadata.json")
        return given
    raise InputError(f"no such file, and no Minari dataset of that id in {minari} (nothing is downloaded)")
