"""Reading pickles without running their code.

Only built-in containers, `SimpleNamespace`, and arrays of plain values are allowed. NumPy's own
unpickling trusts its input, so arrays are rebuilt here from their bytes.
"""

import pickle
import pickletools
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np

from worldmodel.errors import InputError


class _Forbidden(Exception):
    pass


class _DType:
    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "biufcSU":
            raise _Forbidden(f"an array of {self.dtype}")

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: Any) -> None:
        self.array = np.zeros(0)

    def __setstate__(self, state: tuple) -> None:
        shape, dtype, fortran_order, data = state[-4:]
        self.array = _from_buffer(data, dtype, shape, "F" if fortran_order else "C")


def _from_buffer(data: bytes, dtype: _DType, shape: tuple, order: Any = "C", axes: Any = None) -> np.ndarray:
    if order == "K":
        return np.frombuffer(data, dtype.dtype).reshape(shape).transpose(axes).copy()
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order).copy()


def _from_jax(_function: Any, _arguments: Any, state: tuple, _aval: Any) -> np.ndarray:
    array = _Array()
    array.__setstate__(state)
    return array.array


_ALLOWED: dict[str, Any] = {
    "types.SimpleNamespace": SimpleNamespace,
    "collections.OrderedDict": OrderedDict,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "_codecs.encode": lambda text, _encoding: text.encode("latin-1"),  # bytes, in protocol 2
    "__builtin__.bytes": lambda: b"",
    "numpy.dtype": _DType,
    "numpy.ndarray": _Array,
    "numpy._core.multiarray._reconstruct": _Array,
    "numpy._core.multiarray.scalar": lambda dtype, data: _from_buffer(data, dtype, ())[()],
    "numpy._core.numeric._frombuffer": _from_buffer,
    "jax._src.array._reconstruct_array": _from_jax,
    "jax._src.device_array.reconstruct_device_array": _from_jax,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = _ALLOWED.get(f"{module}.{name}".replace("numpy.core.", "numpy._core."))
        if allowed is None:
            raise _Forbidden(f"{module}.{name}")
        # A pickle can set attributes on whatever it names, so it never gets our own classes and functions.
        return allowed if allowed is SimpleNamespace else lambda *arguments: allowed(*arguments)


def read_pickle(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            _check_labels(file)
            file.seek(0)
            return _with_arrays(_Unpickler(file).load(), {})
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except _Forbidden as error:
        raise InputError(f"{path} names {error}, which could run code; only plain data is read") from None
    except Exception as error:
        raise InputError(f"{path} is truncated, damaged or not a pickle ({error})") from error


def _check_labels(file: BinaryIO) -> None:
    """The unpickler fills memory up to any label that it meets, so one flipped bit could cost gigabytes."""
    for count, (opcode, label, _) in enumerate(pickletools.genops(file)):
        if opcode.name.endswith("PUT") and (label or 0) > count:
            raise ValueError(f"object {label} comes after only {count} others")


def _with_arrays(value: Any, done: dict[int, Any]) -> Any:
    """`value` with real arrays for their stand-ins. What the pickle shares is visited once."""
    if isinstance(value, _Array):
        return value.array
    if isinstance(value, _DType):
        return value.dtype
    if not isinstance(value, dict | list | tuple | SimpleNamespace):
        return value
    if id(value) not in done:
        if isinstance(value, SimpleNamespace):
            done[id(value)] = SimpleNamespace(**_with_arrays(vars(value), done))
        elif isinstance(value, dict):
            done[id(value)] = {key: _with_arrays(item, done) for key, item in value.items()}
        else:
            done[id(value)] = type(value)(_with_arrays(item, done) for item in value)
    return done[id(value)]
