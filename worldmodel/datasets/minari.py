"""Minari's datasets, in any of its storages."""

import io
import json
import pathlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from environments.contract import MASK_KEY, AnySpace, Box, Other
from environments.spaces.nesting import Path, leaves, name_of, shape_of
from environments.spaces.observations import in_agents_order
from environments.spaces.spaces import space_from
from worldmodel.datasets.episodes import before_and_after, check_episodes
from worldmodel.datasets.source import Column, Source, as_vectors, in_memory, joined, last_rows
from worldmodel.errors import InputError, require_extra

Episode = Callable[[Path], Column | None]  # the array at a path such as ("observations", "arm", 0), if there is one


def minari_source(
    episodes: list[Episode], metadata: Mapping[str, Any], layout: tuple[Any, Any] = (None, None)
) -> Source:
    """`layout` has the spaces of observations and actions that the arrays show, for metadata that states none."""
    observations, actions = (
        space_from(json.loads(metadata[name])) if name in metadata else shown
        for name, shown in zip(("observation_space", "action_space"), layout, strict=True)
    )
    if observations is None or actions is None:
        raise InputError("its metadata.json does not state its spaces")
    observations, notes = in_agents_order(observations), list[str]()
    parts = {name: [_required(x, (name,)) for x in episodes] for name in ("rewards", "terminations")}
    for name, space in (("observations", observations), ("actions", actions)):
        parts[name] = [_of_space(episode, name, space, notes) for episode in episodes]
    lengths = check_episodes(parts, 1)
    columns = before_and_after("observations", parts.pop("observations")) | {"episode_terminals": last_rows(lengths)}
    masks: Any = [episode(("infos", MASK_KEY)) for episode in episodes]
    if all(x and x.shape[:1] == (length + 1,) for x, length in zip(masks, lengths, strict=True)):
        columns |= before_and_after("action_masks", masks)
    columns = {name: joined(each) for name, each in parts.items()} | columns
    stated_actions = actions if "action_space" in metadata else None
    source = Source("Minari", columns, observations, stated_actions, notes=list(dict.fromkeys(notes)))
    if "ref_min_score" in metadata and "ref_max_score" in metadata:
        source.reference_scores = float(metadata["ref_min_score"]), float(metadata["ref_max_score"])
    return source


def _required(episode: Episode, path: Path) -> Column:
    if (column := episode(path)) is None:
        raise InputError(f"an episode has no column {name_of(path)}")
    return column


def _of_space(episode: Episode, name: str, space: AnySpace, notes: list[str]) -> Column:
    parts = []
    for path, leaf in leaves(space):
        if isinstance(leaf, Other):
            notes.append(f"`{name_of(path or (name,))}` is left out, as it is {leaf.own}, and no fixed set of numbers")
            continue
        column, shape = _required(episode, (name, *path)), shape_of(leaf)
        is_image = isinstance(leaf, Box) and len(shape) in (2, 3) and np.dtype(leaf.dtype) == np.uint8
        if is_image and (column.dtype.hasobject or (len(column.shape) == 2 and _is_jpeg(column, shape))):
            notes.append(
                f"its {name} are stored as JPEG, so they are close to what the environment showed, not the same"
            )
            column = _decoded(column, shape)
        elif column.dtype.hasobject:
            raise InputError(f"{name_of((name, *path))} is text or JPEG, and no stated space says which")
        elif len(column.shape) == 2 and column.shape[1] == np.prod(shape):  # Arrow keeps rows flat
            column = _reshaped(column, shape)
        parts.append(column)
    if not parts:
        raise InputError(f"its {name} hold no numbers")
    return as_vectors(parts) if isinstance(space, dict | tuple) else parts[0]


def _is_jpeg(column: Column, shape: tuple[int, ...]) -> bool:
    return column.shape[1] != np.prod(shape) or bytes(column.read()[0, :3]) == b"\xff\xd8\xff"


def _reshaped(column: Column, shape: tuple[int, ...]) -> Column:
    return Column((column.shape[0], *shape), column.dtype, lambda: column.read().reshape(column.shape[0], *shape))


def _decoded(column: Column, shape: tuple[int, ...]) -> Column:
    def read() -> np.ndarray:
        from PIL import Image

        frames = [np.asarray(Image.open(io.BytesIO(bytes(row)), formats=["JPEG"])) for row in column.read()]
        return np.reshape(frames, (len(frames), *shape))

    return Column((column.shape[0], *shape), np.dtype(np.uint8), read)


def read_arrow(folder: pathlib.Path) -> Source:
    metadata = json.loads((folder / "metadata.json").read_bytes())
    if (storage := metadata.get("data_format", "hdf5")) not in ("arrow", "parquet"):
        raise InputError(f"this Minari dataset is stored as {storage}, but has no main_data.hdf5")
    require_extra("pyarrow", "datasets", f"a Minari dataset stored as {storage}")
    from pyarrow.dataset import dataset

    episodes = sorted((path for path in folder.iterdir() if path.name.isdecimal()), key=lambda path: int(path.name))
    if not episodes:
        raise InputError("this Minari dataset has no episodes")
    tables = [dataset(x, format=storage, ignore_prefixes=["_", ".", "metadata.json"]).to_table() for x in episodes]
    return minari_source([partial(_column, table) for table in tables], metadata)


def _column(table: Any, path: Path) -> Column | None:
    if path[0] not in table.column_names:
        return None
    array = table[path[0]].combine_chunks()
    for key in map(str, path[1:]):
        if not hasattr(array, "field") or array.type.get_field_index(key) < 0:
            return None
        array = array.field(key)
    if path[0] not in ("observations", "infos"):  # they are padded to the observations' length
        array = array[:-1]
    is_list = hasattr(array.type, "list_size")
    values = np.asarray((array.flatten() if is_list else array).to_numpy(zero_copy_only=False))
    return in_memory(values.reshape(len(array), -1) if is_list else values)
