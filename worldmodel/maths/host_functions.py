"""A user's function of rows, made so that JAX can compile and differentiate it even if it is written in NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

STEP = 1e-5  # of a finite difference, as a share of the value


def differentiable(function: Callable[..., Any], widths: Sequence[int]) -> Callable[..., Array]:
    """`function` gives a number for each row of its arguments [N, width]. The result takes any leading axes.

    It is shown one row at a time where JAX can trace it, so that a sum within it cannot mix rows. What it raises
    on a trial is raised here.
    """
    ends = np.cumsum(widths)

    def of_one(row: Array) -> Array:
        return jnp.asarray(function(*jnp.split(row[None], ends[:-1], axis=1)), jnp.float32).reshape(())

    def in_numpy(rows: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.reshape(function(*np.split(np.array(rows, float), ends[:-1], axis=1)), len(rows))

    try:
        jax.eval_shape(of_one, jnp.ones(ends[-1]))
        of_rows: Callable[[Array], Array] = jax.vmap(of_one)
    except (TypeError, jax.errors.JAXIndexError):  # among them, all of JAX's errors about tracers
        in_numpy(np.ones((2, ends[-1])))
        of_rows = _by_differences(in_numpy)

    def on_any_axes(*parts: Array) -> Array:
        rows = jnp.concatenate(parts, axis=-1)
        return of_rows(rows.reshape(-1, ends[-1])).reshape(rows.shape[:-1])

    return on_any_axes


def _by_differences(function: Callable[[np.ndarray], np.ndarray]) -> Callable[[Array], Array]:
    def with_slopes(rows: np.ndarray) -> np.ndarray:
        """[..., 1 + width]: the value, and its derivatives."""
        flat = np.asarray(rows, float).reshape(-1, rows.shape[-1])
        steps = STEP * (np.abs(flat) + STEP)
        moved = flat[:, None] + steps[:, None] * np.eye(flat.shape[1] + 1, flat.shape[1], -1)
        values = function(moved.reshape(-1, flat.shape[1])).reshape(len(flat), -1)
        found = np.hstack([values[:, :1], (values[:, 1:] - values[:, :1]) / steps])
        return found.astype(np.float32).reshape(*rows.shape[:-1], -1)

    def called(rows: Array) -> Array:
        shape = jax.ShapeDtypeStruct((len(rows), rows.shape[1] + 1), jnp.float32)
        found = jax.pure_callback(with_slopes, shape, fixed := jax.lax.stop_gradient(rows), vmap_method="expand_dims")
        return found[:, 0] + (found[:, 1:] * (rows - fixed)).sum(axis=1)

    return called
