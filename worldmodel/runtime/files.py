"""Writing files so that a reader, a crash or a full disk never meets half of one."""

import hashlib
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
def replacing(path: Path, command: str | None = None) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole. With a `command`, it is marked as that one's."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if command:  # the old version stays in the mark, in case the next line is never reached
                versions = [partial, path] if is_marked(path, command) else [partial]
                write_text(mark_of(path), "".join(_mark_line(version, command) for version in versions))
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def mark_of(path: Path) -> Path:
    """The hidden file that says which command wrote `path`, and with what checksum. CSV has no room for that inside."""
    return path.with_name(f".{path.name}.worldmodel")


def is_marked(path: Path, command: str) -> bool:
    """Whether that command wrote the file, and nobody has changed it since."""
    try:
        return _mark_line(path, command).encode() in mark_of(path).read_bytes()
    except OSError:
        return False


def _mark_line(path: Path, command: str) -> str:
    with path.open("rb") as file:
        return f"{command} {hashlib.file_digest(file, 'sha256').hexdigest()}\n"


def write_pickle(path: Path, value: Any, command: str | None = None) -> None:
    with replacing(path, command) as file:
        pickler = pickle.Pickler(file, protocol=4)
        pickler.fast = True  # no memo, which would keep a second copy of every array until the end
        pickler.dump(value)


def write_text(path: Path, text: str, command: str | None = None) -> None:
    with replacing(path, command) as file:
        file.write(text.encode(errors="replace"))


def write_json(path: Path, value: Any, command: str | None = None) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n", command)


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
