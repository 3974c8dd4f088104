"""How fast this machine multiplies matrices, and how much of that an update needs."""

import math
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

import worldmodel
from worldmodel.loop.drivers import CompiledLoop

SIZE, REPEATS = 1024, 10


def rate_meter() -> Callable[[], float]:
    """Each call measures the FLOP/s of all devices together on large float32 products: the best of three tries."""
    matrices = [jax.device_put(np.eye(SIZE, dtype=np.float32), device) for device in worldmodel.set_up_devices()]
    power = jax.jit(lambda x: jax.lax.fori_loop(0, REPEATS, lambda _, y: y @ x, x))

    def once() -> float:
        started = time.perf_counter()
        jax.block_until_ready([power(matrix) for matrix in matrices])
        return 2 * SIZE**3 * REPEATS * len(matrices) / (time.perf_counter() - started)

    return lambda: max(once() for _ in range(3))


def flops_per_step(loop: CompiledLoop) -> float:
    """Of the updates' products alone. Unused or repeated ones, and sums of gathered rows, count for nothing."""
    state, schedule = loop.state_spec, loop.setup.schedule
    moment = schedule.clock_at(1), schedule.phase_at(0)[0]
    jaxpr = jax.make_jaxpr(loop.update)(state.agent, state.replay, *moment, None, jax.random.key(0)).jaxpr
    used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]
    return _flops(used, [], {})[0] * loop.setup.config.loop.updates_per_iter / schedule.iteration_steps


def _flops(jaxpr: Jaxpr, inputs: list[Any], seen: dict[Any, int]) -> tuple[float, list[Any]]:
    """Values are named by how they were made, so that equal computations count once, as XLA makes them once."""
    names, total = dict(zip(jaxpr.invars, inputs, strict=False)), 0.0

    def name(value: Any) -> Any:
        return str(value.val) if isinstance(value, Literal) else names.get(value, value)

    for equation in jaxpr.eqns:
        kind, given = equation.primitive.name, [name(value) for value in equation.invars]
        inner = list(jaxprs_in_params(equation.params))
        if kind == "stop_gradient":
            made = given
        elif len(inner) == 1 and kind in ("jit", "custom_jvp_call", "custom_vjp_call"):
            flops, made = _flops(inner[0], given, seen)
            total += flops
        else:
            recipe = kind, id(equation) if inner else str(equation.params), *given
            if kind == "dot_general" and recipe not in seen:
                left: Any = equation.invars[0].aval
                result: Any = equation.outvars[0].aval
                summed = math.prod(left.shape[axis] for axis in equation.params["dimension_numbers"][0][0])
                total += 2 * summed * math.prod(result.shape)
            # A scan's body counts for every step, and a cond's branches as if they took turns.
            total += equation.params.get("length", 1) * sum(_flops(each, [], {})[0] / len(inner) for each in inner)
            number = seen.setdefault(recipe, len(seen))
            made = [(number, place) for place in range(len(equation.outvars))]
        names |= dict(zip(equation.outvars, made, strict=True))
    return total, [name(value) for value in jaxpr.outvars]
