"""Which files a command may replace: an empty one, or one that it wrote itself. Never one that it reads."""

import contextlib
import itertools
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from worldmodel.config.trees import Tree
from worldmodel.errors import InputError
from worldmodel.results.folder import RunFolder
from worldmodel.results.loading import load
from worldmodel.runtime.files import check_output_file, is_marked, writing


def check_output(
    path: Path, suffixes: tuple[str, ...], command: str, overwrite: bool, inputs: Iterable[Path] = ()
) -> None:
    """Refuse, before any work, a `path` that the `command` may not write."""
    check_output_file(path, suffixes)
    if not path.exists():
        return
    if any(os.path.exists(each) and path.samefile(each) for each in inputs):  # noqa: PTH110 (never raises)
        raise InputError(f"{path} is an input of this command; choose another name")
    if not (overwrite or is_empty(path) or is_marked(path, command)):
        raise InputError(
            f"{path} exists, and is not as this command wrote it; choose another name, or pass --overwrite"
        )


def is_empty(path: Path) -> bool:
    return os.path.isfile(path) and path.stat().st_size == 0  # noqa: PTH113 (never raises)


def files_read(sources: Iterable[object]) -> list[Path]:
    """The files that are read for those of the sources that are paths."""
    paths = [Path(source).expanduser() for source in sources if isinstance(source, str | os.PathLike)]
    folders = [each for path in paths for each in (RunFolder.holding(path), *RunFolder(path).shards())]
    return paths + [file for each in folders for file in (each.results, each.params, each.config, each.metrics)]


@contextlib.contextmanager
def replacing_run(home: RunFolder) -> Iterator[RunFolder]:
    """A folder to write a whole run into. Only if nothing goes wrong does it take the place of the locked `home`."""
    try:
        new = home.begin_replacement()
        yield new
        keep_written_config(home, json.loads(new.config.read_bytes()))
    except BaseException:
        home.discard_replacement()
        raise
    home.complete_replacement()


def keep_written_config(folder: RunFolder, new: Tree) -> None:
    """Before `config.json` is replaced: if someone wrote or edited it, it is copied to another name."""
    if not folder.config.is_file():
        return
    ours = [new]
    with contextlib.suppress(InputError):
        ours.append(load(folder.results)["config"])
    with writing(folder.config):
        text = folder.config.read_bytes()
        if not text or text in [(json.dumps(config, indent=2) + "\n").encode() for config in ours]:
            return
        names = (folder.path / f"config-before-{number}.json" for number in itertools.count(1))
        kept = next(path for path in names if not path.exists() or path.read_bytes() == text)
        if not kept.exists():
            kept.write_bytes(text)
            warnings.warn(f"{folder.config} was written or edited by hand, so it is kept as {kept.name}", stacklevel=2)
