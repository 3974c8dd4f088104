"""Which files a command may replace: an empty one, or one of the kind that it writes. Never one that it reads.

Our files carry no mark, so each kind is known by how we write it.
"""

import contextlib
import itertools
import json
import os
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

from PIL import Image

from worldmodel.config.trees import Tree
from worldmodel.errors import InputError
from worldmodel.results.files import check_output_file, writing
from worldmodel.results.folder import RunFolder
from worldmodel.results.loading import load
from worldmodel.results.safe_pickle import read_pickle

FIGURE_DPI = 130
SMALLEST_GIF_SIDE = 192
GIF_MILLISECONDS = (40, 100, 200, 400)

Recogniser = Callable[[Path], bool]


def check_output(
    path: Path, suffixes: tuple[str, ...], is_ours: Recogniser, overwrite: bool, inputs: Iterable[Path] = ()
) -> None:
    check_output_file(path, suffixes)
    if not path.exists():
        return
    if any(os.path.exists(each) and path.samefile(each) for each in inputs):  # noqa: PTH110 (never raises)
        raise InputError(f"{path} is an input of this command; choose another name")
    if not (overwrite or may_replace(path, is_ours)):
        raise InputError(f"{path} exists, and this command did not write it; choose another name, or pass --overwrite")


def may_replace(path: Path, is_ours: Recogniser) -> bool:
    with contextlib.suppress(OSError, ValueError, zipfile.BadZipFile, Image.DecompressionBombError):
        return path.is_file() and (path.stat().st_size == 0 or is_ours(path))
    return False


def files_read(sources: Iterable[object]) -> list[Path]:
    """The files that are read for those of the sources that are paths."""
    paths = [Path(source).expanduser() for source in sources if isinstance(source, str | os.PathLike)]
    folders = [each for path in paths for each in (RunFolder.holding(path), *RunFolder(path).shards())]
    return paths + [file for each in folders for file in (each.results, each.params, each.config, each.metrics)]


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


def is_exported(path: Path) -> bool:
    """Whether `export` wrote the file. The paper's own code writes no `format`."""
    head = _head(path)
    if head.startswith(b"PK"):
        with zipfile.ZipFile(path) as arrays:
            return {"run_seed.npy", "run_status.npy", "config.npy"} <= set(arrays.namelist())
    if head.startswith(b"\x80"):
        return isinstance(stored := read_pickle(path), dict) and set(stored) - {"edition"} == {
            "config",
            "metrics",
            "format",
        }
    return bool(re.match(rb"(source,)?run,seed,index,variant,status,", head))


def is_forecast(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.search(rb'_low"?,.*_high"?\r?\n', file.readline(1 << 20)))


def is_onnx(path: Path) -> bool:
    return b"\x12\nworldmodel" in _head(path)[:20]  # its producer


def is_report(path: Path) -> bool:
    return bool(re.match(rb'<!doctype html>\n<html lang="en"><head>.*?<title>Report: ', _head(path)))


def is_dream_summary(path: Path) -> bool:
    return bool(re.match(rb'\{\n  "format": \d+,\n  "run": \d+,\n  "episodes": ', _head(path)))


def is_figure(path: Path) -> bool:
    """Whether Matplotlib saved the file with the settings of `save_figure`, which are not its defaults."""
    if path.suffix.lower() == ".png":
        with Image.open(path) as image:
            return "Matplotlib" in image.info.get("Software", "") and round(image.info.get("dpi", [0])[0]) == FIGURE_DPI
    content = path.read_bytes()
    if path.suffix.lower() == ".svg":
        return b"Matplotlib" in content[:2000] and b"<text" in content and b"stroke: #0072b2" in content
    return b"/Creator (Matplotlib" in content and b"/CIDFontType2" in content and b"/CA 0.25" in content


def is_animation(path: Path) -> bool:
    with Image.open(path) as image:
        if image.format != "GIF" or image.info.get("loop") != 0 or "comment" in image.info:
            return False
        # Pillow joins equal frames, and adds up their times.
        duration = image.info.get("duration", 0)
        return max(image.size) >= SMALLEST_GIF_SIDE and any(duration and not duration % x for x in GIF_MILLISECONDS)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1000)
