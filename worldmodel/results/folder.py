"""The run folder: where everything lies, and who may write it."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from worldmodel.errors import InputError
from worldmodel.results.files import check_writable, writing

_OWN_ENTRY = re.compile(r"(wave|run)-\d+|waves\.json")


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.json"
        self.results = self.path / "results.pkl"
        self.metrics = self.path / "metrics.jsonl"
        self.params = self.path / "params.pkl"
        self.curve = self.path / "curve.png"
        self.checkpoints = self.path / "checkpoints"
        self.snapshots = self.path / "snapshots"
        self.videos = self.path / "videos"
        self.tensorboard = self.path / "tensorboard"
        self.paper_results = Path(f"{os.path.abspath(self.path)}.out")  # noqa: PTH100 (keeps symbolic links)
        self.paper_params = self.paper_results.with_suffix(".params")

    @staticmethod
    def holding(path: str | os.PathLike[str]) -> "RunFolder":
        """From the folder's own path, or that of its results or parameters."""
        path = Path(path)
        return RunFolder(path.parent if path.name in ("results.pkl", "params.pkl") else path)

    def of_process(self, number: int) -> "RunFolder":
        return RunFolder(self.path / f"process-{number}")

    def snapshot(self, run: int, steps: int) -> Path:
        return self.snapshots / f"run-{run}" / f"{steps}.pkl"

    def video(self, run: int, steps: int) -> Path:
        return self.videos / f"run-{run}" / f"{steps}.gif"

    def shard(self, number: int, count: int) -> "RunFolder":
        return RunFolder(self.path / f"shard-{number}-of-{count}")

    def shards(self) -> list["RunFolder"]:
        return [RunFolder(path.parent) for path in sorted(self.path.glob("shard-*-of-*/results.pkl"))]

    def contents(self, paper_files: bool = False) -> list[Path]:
        """Those of a run's files that exist. Anything else in the folder is the user's, and never touched."""
        paths = [self.results, self.config, self.metrics, self.params, self.curve]
        paths += [self.checkpoints, self.snapshots, self.videos, self.tensorboard]
        paths += [self.paper_results, self.paper_params] if paper_files else []
        return [path for path in paths if path.exists()]

    def check_writable(self, paper_files: bool = False) -> None:
        check_writable(self.path)
        if paper_files:
            check_writable(self.paper_results.parent)

    def clear(self, paper_files: bool = False) -> None:
        """`checkpoints` and `videos` are common names, so within the folders too, only our own entries go."""
        for path in self.contents(paper_files):
            with writing(path):
                if not path.is_dir():
                    path.unlink()
                    continue
                for entry in (entry for entry in path.iterdir() if _OWN_ENTRY.fullmatch(entry.name)):
                    shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
                with suppress(OSError):  # it holds the user's files, or is their link to another disk
                    path.rmdir()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer. The system drops the lock with the process, however that ends."""
        created = [path for path in (self.path, *self.path.parents) if not path.exists()]
        lock = FileLock(self.path / ".lock", blocking=False)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise InputError(f"another process is writing {self.path}; wait, or choose another --output") from None
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink()
        try:
            yield
        finally:
            if created and not self.contents():  # a refused run leaves nothing behind
                with suppress(OSError):
                    Path(lock.lock_file).unlink()
                    for path in created:
                        path.rmdir()
            lock.release()
