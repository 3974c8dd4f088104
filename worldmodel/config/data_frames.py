"""A config is plain JSON, so a DataFrame in one is replaced by a name, under which it is found while it lives."""

import os
import weakref
import zlib
from typing import Any

from worldmodel.errors import InputError

_PREFIX = "<DataFrame "
_NAMED: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def as_path(data: Any) -> Any:
    """A DataFrame's name, which follows from its content. A path becomes text, and a list of either a list."""
    if isinstance(data, list | tuple):
        return [as_path(each) for each in data]
    if isinstance(data, os.PathLike):
        return os.fspath(data)
    if not hasattr(data, "to_parquet"):
        return data
    from pandas.util import hash_pandas_object

    try:
        hashes = hash_pandas_object(data, categorize=False)
    except (TypeError, ValueError):  # its cells may hold anything, such as lists
        hashes = hash_pandas_object(data.astype(str), categorize=False)
    rows = hashes.to_numpy().tobytes()
    name = f"{_PREFIX}{zlib.crc32(rows + repr(list(data)).encode()):08x}>"
    _NAMED[name] = data
    return name


def data_frame_at(path: str) -> Any:
    """None if this is a file's path."""
    if path.startswith(_PREFIX) and path not in _NAMED:
        raise InputError("it was given in Python, and is not stored; give it again, as dataset.path")
    return _NAMED.get(path)
