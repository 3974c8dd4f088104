"""Computing only for the few rows that need it, though a program's shapes are fixed."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from environments.batch import in_any_run
from worldmodel.maths.kernels import on_cpu
from worldmodel.maths.pytrees import PyTree, indexed


def only_where(flags: Array, function: Callable[..., Array], inputs: tuple[PyTree, ...], chunk: int) -> Array:
    """`function(*inputs)` [N, ...] in the rows whose `flags` [N] are set; the others may be zeros.

    Those rows are sorted to the front, and each `chunk` of rows that has none of them is skipped.
    An accelerator computes all rows in less time than it waits for those decisions.
    """
    if not on_cpu():
        return function(*inputs)
    order = jnp.argsort(~flags, stable=True)
    chunks = jax.tree.map(lambda x: x.reshape(-1, chunk, *x.shape[1:]), indexed((flags, inputs), order))
    skipped = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *indexed(chunks[1], 0)))

    @jax.checkpoint  # or the gradient would store zeros for all that was skipped
    def compute(given: tuple[Array, PyTree]) -> Array:
        return jax.lax.cond(given[0], function, lambda *_: skipped, *given[1])

    found = jax.lax.map(compute, (in_any_run(chunks[0].any(axis=1)), chunks[1]))
    return jax.lax.collapse(found, 0, 2)[jnp.argsort(order)]
