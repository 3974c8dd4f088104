import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy.special import erfinv

from worldmodel.runtime import devices

pytestmark = pytest.mark.threefry


def lowered(function, *arguments):
    return devices.lowered(jax.jit(function).trace(*arguments), jax.devices("cpu")[0])


def as_in_training(program):
    return program.compile(devices.compiler_options(jax.devices("cpu")[0]))


def test_the_generator_gives_the_published_answer():
    """Random123's known answer, for the digits of π."""
    key, counter = np.uint32([0x13198A2E, 0x03707344]), np.uint32([0x243F6A88, 0x85A308D3])
    assert lowered(threefry_2x32, key, counter).compile()(key, counter).tolist() == [0xC4923A9C, 0x483DF7A0]


def draws(key):
    keys = jax.random.split(jax.random.fold_in(key, 2**32 - 1), 3)
    each = jax.vmap(lambda key: jax.random.bits(key, (2, 5)))(keys)
    return each, jax.random.bits(key), jax.random.bits(key, (0, 3)), jax.random.randint(key, (37,), 0, 1000)


@pytest.mark.parametrize("partitionable", [True, False])
def test_the_generator_gives_the_bits_that_jax_gives(partitionable):
    with jax.threefry_partitionable(partitionable):
        ours, theirs = lowered(draws, jax.random.key(0)).compile(), jax.jit(draws)
        for key in map(jax.random.key, (0, 7, 2**31 - 1)):
            jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), ours(key), theirs(key))


def test_the_generator_has_no_loop_and_leaves_other_programs_and_newer_versions_alone(monkeypatch):
    def noise(key):
        return jnp.tanh(jax.random.normal(key, (4,)))

    key = jax.random.key(0)
    compiled = lowered(noise, key).compile().as_text()
    assert " while(" not in compiled
    assert " call(" in compiled
    assert "stablehlo.while" in jax.jit(noise).lower(key).as_text()
    monkeypatch.setattr(devices, "NEWEST_TUNED_JAX", (0, 0))
    assert "stablehlo.while" in lowered(noise, key).as_text()


def test_the_plain_forms_serve_where_jax_has_changed_its_private_names(monkeypatch):
    monkeypatch.setitem(sys.modules, "worldmodel.runtime.lowering", None)  # so that importing it fails
    key = jax.random.key(0)
    program = lowered(jax.random.bits, key)
    assert "stablehlo.while" in program.as_text() and program.compile()(key) == jax.random.bits(key)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, bool])
def test_sums_are_right_at_every_width_and_over_any_axes(dtype):
    arrays = [np.random.default_rng(n).integers(-9, 9, (2, 3, n)).astype(dtype) for n in (0, 32, 37, 128, 200, 1024)]

    def sums(arrays):
        return [x.sum(axis) for x in arrays for axis in (-1, 0, (0, 2), None, ())]

    for ours, right in zip(lowered(sums, arrays).compile()(arrays), sums(arrays), strict=True):
        np.testing.assert_array_equal(ours, right)


def test_the_sums_of_a_norm_and_of_its_gradient_need_no_windows():
    gradient = jax.grad(lambda x: (x / jnp.linalg.norm(x, axis=-1, keepdims=True))[0, 0])
    x = np.full((2, 64), 0.125, np.float32)
    assert "reduce-window" in as_in_training(jax.jit(gradient).lower(x)).as_text()
    compiled = as_in_training(lowered(gradient, x))
    assert "reduce-window" not in compiled.as_text()
    np.testing.assert_allclose(compiled(x)[0], np.eye(64)[0] - 1 / 64, rtol=1e-6)


def test_the_sum_of_a_tall_matrix_is_right_and_stays_one_over_rows():
    x = np.float32(np.random.default_rng(0).integers(-9, 9, (8, 1024, 3)))
    compiled = as_in_training(lowered(lambda x: x.reshape(-1, 3).sum(axis=0), x))
    assert "size=32x1 " in compiled.as_text()
    np.testing.assert_array_equal(compiled(x), x.sum(axis=(0, 1)))


@pytest.mark.parametrize(("rows", "inputs", "made_as"), [(512, 32, "[4,32]"), (511, 32, "[32,4]"), (512, 8, "[8,4]")])
def test_a_narrow_weights_gradient_over_many_rows_is_made_with_its_longer_side_last(rows, inputs, made_as):
    x, slopes = (np.float32(np.random.default_rng(n).integers(-9, 9, (rows, n))) for n in (inputs, 4))
    arguments = np.zeros((inputs, 4), np.float32), x, slopes
    compiled = as_in_training(lowered(jax.grad(lambda w, x, slopes: (x @ w * slopes).sum()), *arguments))
    assert f"f32{made_as}{{1,0}} dot(" in compiled.as_text()
    np.testing.assert_array_equal(compiled(*arguments), x.T @ slopes)


@pytest.mark.parametrize("width", [32, 33, 64, 255])
def test_maxima_are_exact_whatever_the_signs_and_keep_what_is_not_a_number(width):
    x = np.float32(np.random.default_rng(0).normal(size=(512, width)))
    x[6 : 6 + width] += 10 * np.eye(width)  # every place holds a maximum
    x[0], x[1], x[2, 3], x[3, 3], x[4, 5] = -np.abs(x[0]), -np.inf, np.nan, -np.nan, np.inf
    arrays = [x, x[:5], np.int8(9 * x[5:] - 60), x[5:] > 2, np.uint8(x[5:] > 2)]

    def maxima(arrays):
        return [x.max(axis) for x in arrays for axis in (-1, 0, None)]

    program = lowered(maxima, arrays)
    assert "stablehlo.xor" in program.as_text()
    for ours, right in zip(as_in_training(program)(arrays), maxima(arrays), strict=True):
        np.testing.assert_array_equal(ours, right, strict=True)


def test_exp_is_right_to_float32s_rounding_and_beyond_its_range():
    x = np.linspace(-87, 88, 8192, dtype=np.float32).reshape(-1, 32)
    program = lowered(jnp.exp, x)
    assert "stablehlo.exponential" not in program.as_text()
    exp = program.compile()
    np.testing.assert_allclose(exp(x), np.exp(np.float64(x)), rtol=2e-7)
    x[0, :9] = -np.inf, -1e30, -88, 0, 88.7, 88.8, 1e30, np.inf, np.nan
    right = [0, 0, 0, 1, np.exp(np.float64(x[0, 4])), np.inf, np.inf, np.inf, np.nan]
    np.testing.assert_allclose(exp(x)[0, :9], right, rtol=2e-6)
    assert lowered(jnp.exp, x[1]).compile()(x[1]).tolist() == jnp.exp(x[1]).tolist()


@pytest.mark.parametrize(
    ("ours", "right"), [(jax.lax.erf_inv, erfinv), (jnp.arcsinh, np.arcsinh), (jnp.log1p, np.log1p)]
)
def test_long_formulas_are_right_in_kernels_of_their_own(ours, right):
    many = np.linspace(-0.99, 0.99, 600, dtype=np.float32).reshape(100, 6)
    for x in (many, many[0, 0], many[:0]):
        program = lowered(lambda x: 2 * ours(x), x)
        assert "inlineable" in program.as_text() or not x.size
        np.testing.assert_allclose(as_in_training(program)(x), 2 * right(np.float64(x)), rtol=1e-5)
