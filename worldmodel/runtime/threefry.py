"""JAX's random numbers, bit for bit, from programs that compile sooner on a CPU.

There JAX makes each use of its generator, Threefry (Salmon et al., 2011), a loop of about ten kernels, which are
compiled again for every use. Here it is one kernel in a function of its own, compiled once for each size.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir

ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
PARITY = np.uint32(0x1BD11BDA)
_HALF = np.uint64(32)


def lowering(context: Any, *arguments: Any) -> Any:
    with jax.enable_x64():
        return mlir.lower_fun(_threefry, multiple_results=True)(context, *arguments)


def _threefry(*words: Array) -> tuple[Array, Array]:
    broadcast = jnp.broadcast_arrays(*words)
    # Inlined, the rounds would be copied into every kernel that reads the result.
    joined = set_xla_metadata(_rounds(jnp.stack([x.ravel() for x in broadcast])), inlineable="false")
    joined = joined.reshape(broadcast[0].shape)
    return (joined >> _HALF).astype(np.uint32), joined.astype(np.uint32)


@jax.jit
def _rounds(words: Array) -> Array:
    """Two words of key and two of counter [4, N], to both words of the result in one [N]: a kernel has one output."""
    first, second, x, y = words
    keys = first, second, first ^ second ^ PARITY
    x, y = x + first, y + second
    for turn in range(1, 6):
        for bits in ROTATIONS[(turn - 1) % 2]:
            x = x + y
            y = (y << np.uint32(bits) | y >> np.uint32(32 - bits)) ^ x
        x, y = x + keys[turn % 3], y + keys[(turn + 1) % 3] + np.uint32(turn)
    return x.astype(np.uint64) << _HALF | y.astype(np.uint64)
