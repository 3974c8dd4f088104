import jax
import jax.numpy as jnp
import numpy as np
import pytest

from worldmodel.maths.kernels import block_products
from worldmodel.runtime.devices import is_tuned_for

pytestmark = pytest.mark.skipif(not is_tuned_for(jax.devices()[0]), reason="this JAX gets the plain forms")

STEPS, ROWS, WIDTH = 7, 2, 12
ALL_ROWS = f"(tensor<{STEPS * ROWS}x{WIDTH}xf32>, tensor<{STEPS * ROWS}x{WIDTH}xf32>)"
layer = jax.jit(lambda weights, x: jnp.tanh(x @ weights))
CELLS = {
    "one layer": lambda w, x: layer(w[0], x),
    "weights that are used twice": lambda w, x: layer(w[0], layer(w[0], x)),
    "tied weights": lambda w, x: layer(w[0], x) @ w[0].T,
    "blocks": lambda w, x: jnp.tanh(sum(block_products([x, x * x], w, jnp.zeros((2, WIDTH))))),
}


def gradient_of(cell):
    def loss(weights, state, inputs):
        return jnp.square(jax.lax.scan(lambda x, given: (cell(weights, x + given),) * 2, state, inputs)[1]).sum()

    return jax.grad(loss, (0, 1, 2))


def arguments(*members):
    random, shapes = np.random.default_rng(0), ((2, WIDTH, WIDTH), (ROWS, WIDTH), (STEPS, ROWS, WIDTH))
    return [random.normal(0, 0.3, (*members, *shape)).astype(np.float32) for shape in shapes]


def checked_text(function, *given):
    """The program, once its results are known to be those of the plain form."""
    from worldmodel.runtime.lowering import with_faster_forms

    lowered = with_faster_forms(jax.jit(function).trace(*given))
    for found, expected in zip(*map(jax.tree.leaves, (lowered.compile()(*given), function(*given))), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    return lowered.as_text()


@pytest.mark.parametrize("name", CELLS)
def test_gradients_are_the_same_and_come_from_one_product_over_steps_and_rows(name):
    assert ALL_ROWS in checked_text(gradient_of(CELLS[name]), *arguments())


def test_members_keep_their_own_gradients():
    text = checked_text(jax.vmap(gradient_of(CELLS["one layer"])), *arguments(3))
    assert f"(tensor<3x{STEPS * ROWS}x{WIDTH}xf32>, tensor<3x{STEPS * ROWS}x{WIDTH}xf32>)" in text


def added(total, x):
    from jax.extend.core.primitives import add_jaxvals_p

    return add_jaxvals_p.bind(total, x)


@pytest.mark.parametrize(
    "step",
    [
        lambda total, x: (added(total, x.T @ x), total[0]),
        lambda total, x: (added(total, x.T @ x),) * 2,
        lambda total, x: (added(total.T, x.T @ jnp.sin(x)), None),
        lambda total, x: (added(total, jnp.tanh(x.T @ x)), None),
        lambda total, x: (added(total, jax.lax.pad(x[:, 1:].T @ x, 1.0, [(1, 0, 0), (0, 0, 0)])), None),
        lambda total, x: (added(x.T @ x, x.T @ jnp.sin(x)), total[0]),
    ],
    ids=["read", "kept", "transposed", "curved", "padded with ones", "replaced"],
)
def test_a_carry_that_is_more_than_a_sum_stays_in_the_loop(step):
    weights, _, inputs = arguments()
    text = checked_text(lambda *given: jax.lax.scan(step, *given, reverse=True), weights[0], inputs)
    assert f"tensor<{STEPS * ROWS}x" not in text
