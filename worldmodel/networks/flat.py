"""All of a network's tensors as one array, so that arithmetic on them is a few kernels, not hundreds."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from worldmodel.maths.pytrees import PyTree

ROW = 64


class Flat:
    """Lays trees shaped like `tree` out as [rows, ROW]. Each tensor is padded with zeros to whole rows."""

    def __init__(self, tree: PyTree) -> None:
        self._leaves, self._structure = jax.tree.flatten(tree)
        self._rows = [-(-leaf.size // ROW) for leaf in self._leaves]
        self._tensor_of_row = np.repeat(np.arange(len(self._rows)), self._rows)

    def pack(self, tree: PyTree) -> Array:
        parts = [part for x in jax.tree.leaves(tree) for part in (x.ravel(), np.zeros(-x.size % ROW, x.dtype))]
        return jnp.concatenate([part for part in parts if part.size]).reshape(-1, ROW)

    def unpack(self, packed: Array) -> Any:
        starts, numbers = ROW * np.cumsum([0, *self._rows[:-1]]), packed.ravel()
        leaves = (
            numbers[start : start + x.size].reshape(x.shape) for start, x in zip(starts, self._leaves, strict=True)
        )
        return jax.tree.unflatten(self._structure, leaves)

    def tensor_norms(self, packed: Array) -> Array:
        """[rows, 1]: for each row, the norm of the tensor that it belongs to."""
        squares = jax.ops.segment_sum(jnp.square(packed).sum(axis=1), self._tensor_of_row, len(self._rows))
        return jnp.sqrt(squares)[self._tensor_of_row, None]
