"""How training's programs are handed to XLA on a CPU: a few of JAX's operations get a faster form.

Doing it here reaches the operations that differentiating makes, and leaves the formulas plain for all other uses.
It uses JAX's private names, so only `devices.lowered` imports it, for the versions that it knows.
"""

import importlib
import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import chlo, stablehlo
from jax.extend.random import threefry2x32_p
from jax.interpreters import mlir

from worldmodel.runtime.backward_scans import BackwardScan

SHORT_AXIS = 32  # XLA sums a longer one in three kernels, and does not vectorise exp along one this short
MOST_PARTS = 16  # each is compiled apart
MANY = 8192
MANY_ROWS = 512
NARROWING = 4  # a narrow layer has this many inputs for each output, or more
OVER_ROWS = ((0,), (0,)), ((), ())  # the dimension numbers of xᵀ · y
LOG_2_ROUNDED = 355 / 512  # so few bits that its multiples are exact
ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
PARITY = np.uint32(0x1BD11BDA)
_HALF = np.uint64(32)

_as_rule = partial(mlir.lower_fun, multiple_results=False)


def with_faster_forms(traced: jax.stages.Traced) -> jax.stages.Lowered:
    """Only this program is changed, not the user's others."""
    rules: Any = (
        (threefry2x32_p, _threefry_rule),
        (jax.lax.reduce_sum_p, _as_rule(_sum)),
        (jax.lax.reduce_max_p, _as_rule(_max)),
        (jax.lax.dot_general_p, _product_rule),
        (jax.lax.scan_p, _scan_rule),
        (jax.lax.exp_p, _exp_rule),
        (jax.lax.erf_inv_p, _as_rule(partial(_apart, chlo.erf_inv))),
        (jax.lax.asinh_p, _as_rule(partial(_apart, chlo.asinh))),
        (jax.lax.log1p_p, _as_rule(partial(_apart, stablehlo.log_plus_one))),
    )
    return traced.lower(_private_parameters=mlir.LoweringParameters(override_lowering_rules=rules))


def _scan_rule(context: Any, *arguments: Any, **params: Any) -> Any:
    if params["reverse"] and (scan := BackwardScan(**params)).is_faster:
        return mlir.lower_fun(scan.__call__, multiple_results=True)(context, *arguments)
    return _usual_rule(jax.lax.scan_p)(context, *arguments, **params)


def _product_rule(context: Any, left: Any, right: Any, **params: Any) -> Any:
    """JAX makes a weight's gradient transposed. For a narrow layer that is twice as fast, but XLA would undo it."""
    product = _usual_rule(jax.lax.dot_general_p)(context, left, right, **params)
    slopes, inputs = (x.shape for x in context.avals_in)
    sums_rows = params["dimension_numbers"] == OVER_ROWS and len(slopes) == len(inputs) == 2
    if sums_rows and inputs[0] >= MANY_ROWS and inputs[1] >= NARROWING * slopes[1]:
        return stablehlo.OptimizationBarrierOp(product).results
    return product


def _usual_rule(primitive: Primitive) -> Callable[..., Any]:
    rules: Any = importlib.import_module("jax._src.interpreters.mlir")
    return (rules._platform_specific_lowerings["cpu"].get(primitive) or rules._lowerings[primitive]).rule


def _sum(x: Array, *, axes: tuple[int, ...], **_: Any) -> Array:
    """A last axis as wide as a layer is cut into parts, which are added first. Norms are mostly such sums."""
    if x.ndim - 1 in axes and (width := x.shape[-1]) > SHORT_AXIS:
        counts = range(math.ceil(width / SHORT_AXIS), MOST_PARTS + 1)
        x = reduce(jnp.add, jnp.split(x, next((count for count in counts if width % count == 0), 1), axis=-1))
    if axes == (0,) and x.ndim == 2 and len(x) >= MANY:  # XLA would undo a reshape before it, and sum slowly
        x = jax.lax.optimization_barrier(x)
    return _reduced(x, 0, jax.lax.add, axes)


def _max(x: Array, *, axes: tuple[int, ...], **_: Any) -> Array:
    """By way of integers that sort as the floats do: their maximum is vectorised, and that of floats is not."""

    def in_order(bits: Array) -> Array:
        return bits ^ (bits >> 31 & 0x7FFFFFFF)

    if axes == (x.ndim - 1,) and x.size >= MANY and SHORT_AXIS < (width := x.shape[-1]) <= SHORT_AXIS * MOST_PARTS:
        starts = [*range(0, width - SHORT_AXIS, SHORT_AXIS), width - SHORT_AXIS]  # an overlap changes no maximum
        x = reduce(jnp.maximum, [x[..., start : start + SHORT_AXIS] for start in starts])
    if axes == (x.ndim - 1,) and _are_many_logits(x):
        bits = jnp.where(jnp.isnan(x), jnp.nan, x).view(jnp.int32)  # one with its sign set would sort first
        return in_order(_max(in_order(bits), axes=axes)).view(jnp.float32)
    if x.dtype == bool:
        return _reduced(x, False, jax.lax.max, axes)
    lowest = jnp.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -math.inf
    return _reduced(x, lowest, jax.lax.max, axes)


def _exp_rule(context: Any, x: Any, **_: Any) -> Any:
    return _as_rule(_exp)(context, x) if _are_many_logits(context.avals_in[0]) else [stablehlo.exponential(x)]


def _exp(x: Array) -> Array:
    """2ⁿ · exp(r), with Taylor's series for the small r."""
    x = jnp.where(x < -88, -88, jnp.where(x > 89, 89, x))  # where the result is 0, and infinite
    n = jnp.floor(x / math.log(2) + 0.5)
    n = jnp.where(n > 127, 127, n)
    r = x - n * LOG_2_ROUNDED - n * (math.log(2) - LOG_2_ROUNDED)
    series = jnp.full_like(r, 1 / math.factorial(7))
    for power in reversed(range(7)):
        series = series * r + 1 / math.factorial(power)
    # Adding 2²³ leaves a whole number in the lowest bits, from where it is moved to the exponent's.
    return series * ((n + (2**23 + 127)).view(jnp.int32) << 23).view(jnp.float32)


def _apart(operation: Callable[[Any], Any], x: Array, **_: Any) -> Array:
    """A long formula as one flat kernel. Fused with short rows or with a concatenation, it is not vectorised."""
    return set_xla_metadata(_as_it_is(operation, x.ravel()), inlineable="false").reshape(x.shape)


# JAX's own primitive for the operation would come back to the rule above.
_elementwise_p = Primitive("elementwise")
_elementwise_p.def_abstract_eval(lambda x, operation: x)
mlir.register_lowering(_elementwise_p, lambda _, x, operation: [operation(x)])


@partial(jax.jit, static_argnums=0)
def _as_it_is(operation: Callable[[Any], Any], x: Array) -> Array:
    return _elementwise_p.bind(x, operation=operation)


def _are_many_logits(x: Any) -> bool:
    return x.dtype == jnp.float32 and x.size >= MANY and SHORT_AXIS // 2 <= x.shape[-1] <= SHORT_AXIS


def _reduced(x: Array, start: float, combine: Any, axes: tuple[int, ...]) -> Array:
    """Given a function that it knows, JAX would make the very operation that is being replaced."""
    return jax.lax.reduce(x, jnp.asarray(start, x.dtype), lambda total, entry: combine(total, entry), axes)


def _threefry_rule(context: Any, *arguments: Any) -> Any:
    """JAX's generator (Salmon et al., 2011), bit for bit, as one kernel that is compiled once for each size.

    JAX's own form is a loop of about ten kernels, which are compiled again for every use.
    """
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
