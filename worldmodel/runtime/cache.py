"""Compiled programs, kept between launches. A cache that cannot be used only makes a launch slower."""

import contextlib
import hashlib
import importlib.util
import json
import os
import pickle
import platform
import stat
import warnings
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import jax

from worldmodel.errors import InputError
from worldmodel.runtime.devices import processor_description
from worldmodel.runtime.files import replacing

T = TypeVar("T")

MAX_BYTES = 1_000_000_000  # of JAX's entries, and of ours
TRACED_PACKAGES = ("worldmodel", "environments", "haiku", "optax", "gymnax", "mctx")


def cache_folder() -> Path | None:
    """This processor's: a home folder is often shared by machines that cannot run each other's code."""
    chosen = os.environ.get("WORLDMODEL_CACHE")
    if chosen is not None and chosen.lower() in ("", "off"):
        return None
    try:
        root = Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "worldmodel").expanduser()
        user = os.getuid() if hasattr(os, "getuid") else 0
        folder = root / f"user-{user}-{_digest(processor_description())[:16]}"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = folder.stat()
        # Entries are code, so nobody else may be able to write them.
        if os.name == "posix" and (found.st_uid != user or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
            raise OSError(f"others can write {folder}")
        if not os.access(folder, os.W_OK):
            raise OSError(f"{folder} is read-only")
    except (OSError, RuntimeError) as error:
        warnings.warn(
            f"compiled programs are not kept ({error}); set WORLDMODEL_CACHE to a folder, or off", stacklevel=1
        )
        return None
    return folder


def keep_compilations() -> None:
    """Turn on JAX's own cache, unless the user has. It knows a program by its text, so it is safe for any code."""
    if jax.config.values["jax_compilation_cache_dir"] is None and (folder := cache_folder()):
        jax.config.update("jax_compilation_cache_dir", str(folder / "jax"))
        jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)  # which also makes JAX lock the folder


class TraceCache:
    """What tracing gave for one program, known by its config and the source files, so that tracing is skipped too.

    That holds only where nothing else can shape the program: no user's code, and nothing patched while running.
    """

    def __init__(self, folder: Path | None = None, identity: str = "") -> None:
        self.folder = folder
        self._identity = identity

    @staticmethod
    def of(identity: str) -> "TraceCache":
        folder = cache_folder()
        return TraceCache(folder and folder / "programs", identity + _installation())

    def remembered(
        self,
        name: str,
        make: Callable[[], T],
        pack: Callable[[T], Any] = lambda value: value,
        unpack: Callable[[Any], T] = lambda packed: packed,
        store: bool = True,
    ) -> T:
        if self.folder is None:
            return make()
        path = self.folder / _digest(self._identity + name)
        with contextlib.suppress(Exception):  # absent, damaged, or just removed by another process
            content = path.read_bytes()
            if hashlib.sha256(content[32:]).digest() == content[:32]:
                path.touch()
                return unpack(pickle.loads(content[32:]))
        value = make()
        if not store:
            return value
        with contextlib.suppress(OSError, InputError, ValueError, TypeError, RuntimeError, pickle.PicklingError):
            content = pickle.dumps(pack(value))
            with replacing(path) as file:
                file.write(hashlib.sha256(content).digest() + content)
            _remove_oldest(self.folder)
        return value


NO_TRACE_CACHE = TraceCache()


def _remove_oldest(folder: Path) -> None:
    total = 0
    for path in sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime):
        total += path.stat().st_size
        if total > MAX_BYTES:
            path.unlink()


def _installation() -> str:
    """All that tracing and compiling depend on, besides the config and the devices."""
    settings = {name: value for name, value in jax.config.values.items() if "cache" not in name}
    versions = [platform.python_version(), *map(version, ("jax", "jaxlib", "numpy"))]
    return json.dumps([_sources(), versions, settings, os.environ.get("XLA_FLAGS")], default=str, sort_keys=True)


@cache
def _sources() -> str:
    specs = [importlib.util.find_spec(package) for package in TRACED_PACKAGES]
    files = sorted(path for spec in specs if spec and spec.origin for path in Path(spec.origin).parent.rglob("*.py"))
    return _digest(str([(str(path), (found := path.stat()).st_size, found.st_mtime_ns) for path in files]))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
