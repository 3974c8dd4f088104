"""A faster form of the scan that passes gradients back through time, where each step has only a few rows.

JAX's own form reads and writes all the weights several times in every step: it multiplies by their transpose, and
adds that step's product to their gradient. Here they are transposed once, before the loop. The factors of those
products are kept, and after the loop a single product sums over rows and steps (Appleyard et al., 2016).
"""

from collections import Counter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun
from jax.extend.core.primitives import dot_general_p, jit_p

FEWEST_STEPS = 4
REARRANGING = {"transpose", "reshape", "broadcast_in_dim", "squeeze", "concatenate", "stack", "add_any"}


class Gradient(NamedTuple):
    """A carry to which every step adds `products`, by way of the linear `equations`."""

    equations: list[JaxprEqn]
    products: list[JaxprEqn]


class BackwardScan:
    """From the parameters of JAX's `scan_p`. Calling it gives what that would."""

    def __init__(self, jaxpr: Any, length: int, unroll: int, **layout: Any) -> None:
        self._body, self._length, self._unroll = jaxpr, length, unroll
        self._fixed, self._carried = _counts(**layout)
        self._inputs = [Var(x.aval) for x in jaxpr.jaxpr.invars]
        self._equations: list[JaxprEqn] = []
        self._outputs = _inlined(jaxpr.jaxpr, self._inputs, self._equations)
        self._makers = {x: equation for equation in self._equations for x in equation.outvars}
        read = [*self._outputs, *(x for equation in self._equations for x in equation.invars)]
        self._uses = Counter(x for x in read if isinstance(x, Var))

        found = {place: self._gradient_at(place) for place in range(self._carried)}
        self._gradients = {place: gradient for place, gradient in found.items() if gradient}
        fixed = self._inputs[: self._fixed]
        self._transposed = {x: Var(_swapped(x.aval)) for x in fixed if any(_transposes(e, x) for e in self._equations)}

    @property
    def is_faster(self) -> bool:
        is_plain = not self._body.effects and not self._body.consts
        return is_plain and self._length >= FEWEST_STEPS and bool(self._gradients or self._transposed)

    def __call__(self, *arguments: Array) -> list[Array]:
        given, end = dict(zip(self._inputs, arguments, strict=True)), self._fixed + self._carried
        products = [product for gradient in self._gradients.values() for product in gradient.products]
        carries = self._inputs[self._fixed : end]
        # A gradient is handed on as it came, so XLA drops all that would have added to it.
        handed_on = [carries[place] if place in self._gradients else x for place, x in enumerate(self._outputs)]
        outputs = handed_on + [x for product in products for x in product.invars]
        equations = list(map(self._with_transposed_weights, self._equations))
        body = self._function([*self._transposed.values(), *self._inputs], outputs, equations)
        fixed = [*(jnp.matrix_transpose(given[x]) for x in self._transposed), *arguments[: self._fixed]]

        def step(carry: list[Array], inputs: tuple[Array, ...]) -> tuple[list[Array], list[Array]]:
            results = body(*fixed, *carry, *inputs)
            return results[: self._carried], results[self._carried :]

        start = list(arguments[self._fixed : end])
        last, stacked = jax.lax.scan(step, start, arguments[end:], self._length, reverse=True, unroll=self._unroll)
        results, factors = [*last, *stacked][: len(handed_on)], iter([*last, *stacked][len(handed_on) :])
        for place, gradient in self._gradients.items():
            totals = [_over_all_steps(product, next(factors), next(factors)) for product in gradient.products]
            inputs = [carries[place], *(product.outvars[0] for product in gradient.products)]
            (results[place],) = self._function(inputs, [self._outputs[place]], gradient.equations)(
                start[place], *totals
            )
        return results

    def _gradient_at(self, place: int) -> Gradient | None:
        """Only if nothing else in the loop reads that carry, or any part of what is added to it."""
        carry, found = self._inputs[self._fixed + place], Gradient([], [])

        def collect(x: Any, is_summand: bool) -> bool:
            if not isinstance(x, Var) or self._uses[x] != 1:
                return False
            if (maker := self._makers.get(x)) is None:
                return x is carry and is_summand
            if maker.primitive is dot_general_p:
                found.products.append(maker)
                return _has_few_rows(maker)
            parts = _linear_inputs(maker)
            is_linear = bool(parts) and all(collect(y, is_summand and maker.primitive.name == "add_any") for y in parts)
            found.equations.append(maker)
            return is_linear

        is_sum = collect(self._outputs[place], True) and any(
            x is carry for each in found.equations for x in each.invars
        )
        return found if is_sum else None

    def _with_transposed_weights(self, equation: JaxprEqn) -> JaxprEqn:
        for weights, transposed in self._transposed.items():
            if _transposes(equation, weights):
                (rows, (last,)), batches = equation.params["dimension_numbers"]
                params = equation.params | {"dimension_numbers": ((rows, (last - 1,)), batches)}
                return equation.replace(invars=[equation.invars[0], transposed], params=params)
        return equation

    def _function(self, inputs: list[Var], outputs: list[Any], equations: list[JaxprEqn]) -> Any:
        unnamed = self._body.jaxpr.debug_info.with_unknown_names()
        return jaxpr_as_fun(ClosedJaxpr(Jaxpr([], inputs, outputs, equations, debug_info=unnamed), []))


def _counts(num_consts: int = 0, num_carry: int = 0, ft_in: Any = None, **_: Any) -> tuple[int, int]:
    """Of a scan's fixed inputs, and of its carries. From JAX 0.11 on, they are in a tree."""
    if ft_in is None:
        return num_consts, num_carry
    fixed, carries, _inputs = ft_in.unpack()
    return len(fixed), len(carries)


def _inlined(jaxpr: Jaxpr, inputs: list[Any], equations: list[JaxprEqn]) -> list[Any]:
    """Its outputs. Its equations, and those of the jitted functions that it calls, are appended to `equations`."""
    names = dict(zip(jaxpr.invars, inputs, strict=True))

    def renamed(variables: Any) -> list[Any]:
        return [names.get(x, x) if isinstance(x, Var) else x for x in variables]

    for equation in jaxpr.eqns:
        if equation.primitive is jit_p and not equation.params["jaxpr"].consts:
            made = _inlined(equation.params["jaxpr"].jaxpr, renamed(equation.invars), equations)
        else:
            made = [Var(x.aval) for x in equation.outvars]
            equations.append(equation.replace(invars=renamed(equation.invars), outvars=made))
        names.update(zip(equation.outvars, made, strict=True))
    return renamed(jaxpr.outvars)


def _linear_inputs(equation: JaxprEqn) -> list[Any]:
    """Those in which the equation is linear, if it has no others."""
    if equation.primitive.name == "pad":
        filling = equation.invars[1]
        return equation.invars[:1] if isinstance(filling, Literal) and filling.val == 0 else []
    return list(equation.invars) if equation.primitive.name in REARRANGING else []


def _has_few_rows(product: Any) -> bool:
    """Whether keeping its factors moves less memory than adding up its results."""
    return sum(x.aval.size for x in product.invars) < product.outvars[0].aval.size


def _transposes(equation: Any, weights: Any) -> bool:
    if equation.primitive is not dot_general_p or equation.invars[1] is not weights or weights.aval.ndim < 2:
        return False
    (_, summed), (_, batches) = equation.params["dimension_numbers"]
    return tuple(summed) == (weights.aval.ndim - 1,) and weights.aval.ndim - 2 not in batches


def _swapped(matrices: Any) -> Any:
    return jax.make_jaxpr(jnp.matrix_transpose)(matrices).out_avals[0]


def _over_all_steps(product: JaxprEqn, left: Array, right: Array) -> Array:
    """The sum of the product over the first axis [T, ...] of its factors."""
    summed, batches = jax.tree.map(lambda axis: axis + 1, product.params["dimension_numbers"])

    def with_steps_in_rows(x: Array, summed: tuple[int, ...], batches: tuple[int, ...]) -> Array:
        """Left to itself, XLA would choose a layout in which the product is several times slower."""
        leading = (*batches, 0, *summed)
        return jax.lax.collapse(jnp.moveaxis(x, leading, range(len(leading))), len(batches), len(leading))

    factors, count = map(with_steps_in_rows, (left, right), summed, batches), len(batches[0])
    axes = ((count,), (count,)), (tuple(range(count)),) * 2
    return dot_general_p.bind(*factors, **product.params | {"dimension_numbers": axes})
