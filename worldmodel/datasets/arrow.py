"""Minari's Arrow and Parquet storages, which keep a folder for each episode."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from worldmodel.datasets.minari import minari_source
from worldmodel.datasets.source import Column, Source, in_memory
from worldmodel.errors import InputError, require_extra


def read_arrow(folder: Path) -> Source:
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


def _column(table: Any, path: tuple[Any, ...]) -> Column | None:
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
