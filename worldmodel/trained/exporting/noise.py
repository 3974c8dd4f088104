"""A function that draws random numbers, as one that is given them.

JAX makes every uniform number by reading random bits as a float in [1, 2), and every other kind from those.
So that one operation is all that needs replacing.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from worldmodel.errors import InputError

_BELOW_TWO = np.nextafter(np.float32(2), np.float32(0))  # JAX never draws 2, at which a normal number is infinite
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat2")
_CHOOSING = {"select_n": slice(1, None), "gather": slice(1)}  # with the inputs that they choose from


class GivenNoise:
    """`function(*arrays)`, whose key is fixed. Call it with the arrays and then, if it `draws` any, with its own.

    What depends on no input is computed at once, and calls are inlined, which leaves plain operations to convert.
    """

    def __init__(self, function: Callable[..., list[Array]], examples: list[Any]) -> None:
        traced = jax.make_jaxpr(function)(*examples)
        jaxpr, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.jaxpr.outvars), instantiate=True)
        self._drawn: list[np.ndarray] = []
        jax.make_jaxpr(lambda *given: self._run(jaxpr, traced.consts, given, None))(*examples)
        self.draws = np.concatenate([np.zeros(0, np.float32), *self._drawn])  # [K], those of the key

        def rewritten(*given: Array) -> list[Array]:
            self._drawn = []
            return self._run(jaxpr, traced.consts, given[: len(examples)], given[-1] if self.draws.size else None)

        self._traced = jax.make_jaxpr(rewritten)(*examples, *[self.draws] * bool(self.draws.size))

    def __call__(self, *arrays: Array) -> list[Array]:
        return core.jaxpr_as_fun(self._traced)(*arrays)

    def _run(self, jaxpr: Any, constants: Any, arguments: Any, noise: Array | None) -> list[Any]:
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

        def read(variable: Any) -> Any:
            return variable.val if isinstance(variable, core.Literal) else values[variable]

        for equation in jaxpr.eqns:
            found = self._apply(equation, [read(x) for x in equation.invars], noise)
            values.update(zip(equation.outvars, found, strict=True))
        return [read(x) for x in jaxpr.outvars]

    def _apply(self, equation: Any, inputs: list[Any], noise: Array | None) -> list[Any]:
        name, are_known = equation.primitive.name, not any(isinstance(x, jax.core.Tracer) for x in inputs)
        if name in _CALLS:
            inner = next(equation.params[x] for x in ("jaxpr", "call_jaxpr", "call") if x in equation.params)
            return self._run(getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), inputs, noise)
        if name in ("optimization_barrier", "stop_gradient"):
            return inputs
        if name == "stack" and not are_known:  # which is newer than jax2onnx
            return [
                jnp.concatenate([jnp.expand_dims(x, equation.params["axis"]) for x in inputs], equation.params["axis"])
            ]
        if name in _CHOOSING and not are_known and equation.outvars[0].aval.dtype == np.bool_:
            data = _CHOOSING[name]  # ONNX Runtime cannot choose among flags
            inputs[data] = [jnp.asarray(x, jnp.int32) for x in inputs[data]]
            return [equation.primitive.bind(*inputs, **equation.params) > 0]
        if "callback" in name or any(_is_key(x) for x in inputs if name in ("scan", "while", "cond")):
            raise InputError("it calls Python, or draws random numbers inside a loop, which an ONNX file cannot hold")
        with jax.ensure_compile_time_eval():
            found = equation.primitive.bind(*inputs, **equation.primitive.get_bind_params(equation.params))
        if name == "bitcast_convert_type" and are_known and (inputs[0].dtype, found.dtype) == (np.uint32, np.float32):
            start = sum(map(len, self._drawn))
            self._drawn.append(np.asarray(found).ravel() - 1)
            if noise is None:
                return [found]
            return [jnp.clip(1 + noise[start : start + found.size], 1, _BELOW_TWO).reshape(found.shape)]
        return found if equation.primitive.multiple_results else [found]


def _is_key(value: Any) -> bool:
    return jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)
