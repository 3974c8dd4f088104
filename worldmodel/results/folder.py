"""The run folder: where everything lies, who may write it, and how one run takes another's place."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from worldmodel.datasets.journal import FILE_NAME
from worldmodel.errors import InputError
from worldmodel.runtime.files import check_writable, write_text, writing

REPLACEMENT = "replacement-in-progress"
# What a run keeps in each subfolder. These are common names, so anything else there is the user's.
_OWN_ENTRIES = {
    "checkpoints": re.compile(r"wave-\d+/(\d+|partial)|waves\.json"),
    "snapshots": re.compile(r"run-\d+/\d+\.pkl"),
    "videos": re.compile(r"run-\d+/\d+\.gif"),
    "tensorboard": re.compile(r"run-\d+/events\.out\.tfevents\.worldmodel"),
    "tested-model": re.compile(r"config\.json|results\.pkl|params\.pkl|fitted\.(json|npy)"),
}
_OWNER = ".owner"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.json"
        self.results = self.path / "results.pkl"
        self.metrics = self.path / "metrics.jsonl"
        self.params = self.path / "params.pkl"
        self.curve = self.path / "curve.png"
        self.fitted = self.path / "fitted.json"
        self.fit_report = self.path / "fitted.html"
        self.fitted_steps = self.path / "fitted.npy"
        self.assessment = self.path / "assessed.html"
        self.steps = self.path / FILE_NAME  # a machine's, which no command ever removes
        self.checkpoints = self.path / "checkpoints"
        self.waves = self.checkpoints / "waves.json"
        self.snapshots = self.path / "snapshots"
        self.videos = self.path / "videos"
        self.tensorboard = self.path / "tensorboard"
        self.paper_results = Path(f"{os.path.abspath(self.path)}.out")  # noqa: PTH100 (keeps symbolic links)
        self.paper_params = self.paper_results.with_suffix(".params")

    @staticmethod
    def holding(path: str | os.PathLike[str]) -> "RunFolder":
        """The run folder at this path, or the one that holds the results or parameters at this path."""
        path = Path(path)
        return RunFolder(path.parent if path.name in ("results.pkl", "params.pkl") else path)

    @property
    def replacement(self) -> "RunFolder":
        """Where a run that is to replace this one lies until it is whole."""
        return RunFolder(self.path / REPLACEMENT)

    @property
    def tested(self) -> "RunFolder":
        """Of a fit: the model that was tested, before another learned from the held-out rows too."""
        return RunFolder(self.path / "tested-model")

    @property
    def origin(self) -> "RunFolder":
        """Of a machine's run: a copy of the run and of the tables that it began from."""
        return RunFolder(self.path / "begun-from")

    @property
    def is_half_replaced(self) -> bool:
        """Whether a process died while it moved a whole new run into place."""
        return any(os.path.exists(self.replacement.path / marker) for marker in (".whole", ".moving"))  # noqa: PTH110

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
        """Those of a run's files that exist, the results first. Anything else is the user's, and never touched."""
        paths = [self.results, self.config, self.metrics, self.params, self.curve]
        paths += [self.fitted, self.fit_report, self.fitted_steps, self.assessment]
        paths += [self.paper_results, self.paper_params] if paper_files else []
        return [path for path in paths if path.exists()] + self.entries(*_OWN_ENTRIES)

    def entries(self, *subfolders: str) -> list[Path]:
        """The run's own files and checkpoints in these subfolders."""
        return [
            entry
            for name in subfolders
            for entry in sorted((*(self.path / name).glob("*"), *(self.path / name).glob("*/*")))
            if _OWN_ENTRIES[name].fullmatch(entry.relative_to(self.path / name).as_posix())
        ]

    def check_writable(self, paper_files: bool = False) -> None:
        check_writable(self.path)
        if paper_files:
            check_writable(self.paper_results.parent)
        for link in self._links():
            if not link.is_dir():
                raise InputError(f"{link} is a link to {link.readlink()}, which is no folder")
            owner = self._owner_of(link)
            if owner and owner.resolve() != self.path.resolve() and (owner / link.name).resolve() == link.resolve():
                raise InputError(
                    f"{link} is shared with the run in {owner}; replace the link with a copy of its folder"
                )

    def claim_links(self) -> None:
        """A copy of this folder will link to the same places, and must not write there."""
        for link in self._links():
            write_text(link / _OWNER, str(self.path.resolve()))

    def clear(self, paper_files: bool = False) -> None:
        for path in self.contents(paper_files):
            with writing(path):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        for name in _OWN_ENTRIES:
            for folder in (*(self.path / name).glob("run-*"), *(self.path / name).glob("wave-*"), self.path / name):
                with suppress(OSError):  # it holds the user's files, or is their link to another disk
                    folder.rmdir()

    def move_to(self, other: "RunFolder", paper_files: bool = False) -> None:
        """The results go last."""
        outside = {self.paper_results: other.paper_results, self.paper_params: other.paper_params}
        for path in reversed(self.contents(paper_files)):
            place = outside.get(path) or other.path / path.relative_to(self.path)
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, place)

    def begin_replacement(self) -> "RunFolder":
        """An empty one. What is linked to another disk goes there for the replacement too."""
        self.discard_replacement()
        new = self.replacement
        with writing(new.path):
            new.path.mkdir(parents=True, exist_ok=True)
            for link in self._links():
                (link / REPLACEMENT).mkdir(exist_ok=True)
                (new.path / link.name).symlink_to(Path("..", link.name, REPLACEMENT))
        new.clear()  # one that was deleted by hand has left its files behind the links
        return new

    def discard_replacement(self) -> None:
        new = self.replacement
        new.clear(paper_files=True)
        with writing(new.path):
            for link in new._links():
                with suppress(OSError):
                    link.resolve().rmdir()
                link.unlink()
            for hidden in (*new.path.glob(".*.partial"), new.path / ".moving"):
                hidden.unlink(missing_ok=True)
        with suppress(OSError):
            new.path.rmdir()

    def complete_replacement(self) -> None:
        """From here on the new run counts. If this is cut short, the folder's next writer completes it."""
        write_text(self.replacement.path / ".whole", "")
        self._move_replacement_in()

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
        try:
            with writing(self.path):
                for leftover in self.path.glob(".*.partial"):
                    leftover.unlink()
            self._move_replacement_in()
            yield
        finally:
            if created and not self.contents():  # a refused run leaves nothing behind
                with suppress(OSError):
                    Path(lock.lock_file).unlink()
                    for path in created:
                        path.rmdir()
            lock.release()

    def _move_replacement_in(self) -> None:
        """The old results go first and the new ones come last, so no results lie beside another run's files."""
        new = self.replacement
        whole, moving = new.path / ".whole", new.path / ".moving"
        with writing(self.path):
            if whole.exists():
                self.clear(paper_files=new.paper_results.exists())
                whole.rename(moving)
            if not moving.exists():
                return
            new.move_to(self, paper_files=True)
        self.discard_replacement()

    def _owner_of(self, link: Path) -> Path | None:
        """The run that last wrote where the link leads, even if that was before the link was made."""
        with suppress(OSError):
            return Path((link / _OWNER).read_text(encoding="utf-8"))
        if RunFolder(link.resolve().parent).config.exists():
            return link.resolve().parent
        with suppress(OSError, ValueError, KeyError, TypeError):
            return Path(json.loads(self.waves.read_text())["folder"])
        return None

    def _links(self) -> list[Path]:
        return [self.path / name for name in _OWN_ENTRIES if (self.path / name).is_symlink()]
