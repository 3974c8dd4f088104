"""Writing files so that a reader, a crash or a full disk never meets half of one."""

import json
import os
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from worldmodel.errors import InputError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into a message."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_pickle(path: Path, value: Any) -> None:
    with replacing(path) as file:
        pickler = pickle.Pickler(file, protocol=4)
        pickler.fast = True  # no memo, which would keep a second copy of every array until the end
        pickler.dump(value)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="replace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def with_nulls(value: Any) -> Any:
    """The value, with None for every number that strict JSON lacks: NaN and the infinities."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def check_writable(folder: Path) -> None:
    """Find out by trying, without creating `folder`."""
    with writing(folder):
        nearest = next(parent for parent in (folder, *folder.absolute().parents) if parent.exists())
        if not nearest.is_dir():
            raise InputError(f"cannot write {folder}: {nearest} is a file, not a folder")
        tempfile.TemporaryFile(dir=nearest).close()


def check_output_file(path: Path, suffixes: tuple[str, ...], overwrite: bool = True) -> None:
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"{path}: the name must end in {' or '.join(suffixes)}")
    check_writable(path.parent)
    with writing(path):
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists; choose another name, or pass --overwrite")
