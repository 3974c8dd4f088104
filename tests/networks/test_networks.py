import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from worldmodel.config.agents import NetworkOptions
from worldmodel.networks.activations import STD_ACTIVATIONS, elu_with_exp
from worldmodel.networks.mlp import MLP
from worldmodel.networks.one_hot import OneHot, concatenated_product, dense
from worldmodel.networks.optimiser import init_optimiser, optimiser_step


def test_optimiser_worked_example():
    hyper = {"lr": 0.1, "optimiser": {"b1": 0.9, "b2": 0.99, "eps": 1e-5, "weight_decay": 0.01}}
    x = jnp.array(2.0)
    state = init_optimiser(x)
    for gradient, expected in [(0.5, 1.880002), (-0.1, 1.809994)]:
        x, state = optimiser_step(x, state, jnp.array(gradient), hyper)
        assert x == pytest.approx(expected, rel=1e-5)


def test_elu_with_exp_is_elu():
    x = jnp.array([-200, -5, -1, -1e-4, 0, 1e-4, 3, 200])
    np.testing.assert_allclose(elu_with_exp(x), jax.nn.elu(x), atol=2e-7)
    np.testing.assert_allclose(jax.vmap(jax.grad(elu_with_exp))(x), jax.vmap(jax.grad(jax.nn.elu))(x), atol=2e-7)


def test_sigmoid2():
    assert STD_ACTIVATIONS["sigmoid2"](jnp.array(2.0)) == pytest.approx(1.462117)


@pytest.mark.parametrize(("variables", "classes", "gathers"), [(32, 32, True), (3, 16, True), (16, 4, False)])
def test_a_sum_of_rows_is_the_dense_product(variables, classes, gathers):
    rng = np.random.default_rng(0)
    inputs = [OneHot(jnp.asarray(rng.integers(0, n, (20, k))), n) for k, n in [(variables, classes), (1, 5)]]
    weights = jnp.asarray(rng.normal(size=(variables * classes + 5, 7)), jnp.float32)

    def tuned(w):
        return jnp.sin(concatenated_product(inputs, w))

    def plain(w):
        return jnp.sin(jnp.matmul(jnp.concatenate([dense(x) for x in inputs], -1), w, precision="highest"))

    if jax.default_backend() == "cpu":
        assert ("dot_general" not in str(jax.make_jaxpr(tuned)(weights))) == gathers
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(jax.jit(tuned)(weights), plain(weights), atol=1e-5)
        gradients = [jax.jit(jax.grad(lambda w, f=f: f(w).sum()))(weights) for f in (tuned, plain)]
    np.testing.assert_allclose(*gradients, atol=1e-4)


@pytest.mark.parametrize("activation", ["elu", "relu", "silu"])
def test_the_mlp_is_haikus_with_its_initialiser(activation):
    ours = MLP(NetworkOptions(hidden_layers=2, hidden_units=8, activation=activation), 3)
    theirs = hk.transform(lambda x: hk.nets.MLP([8, 8, 3], activation=getattr(jax.nn, activation))(x))
    key, x = jax.random.key(1), jax.random.normal(jax.random.key(2), (4, 5, 6))
    expected = theirs.apply(theirs.init(key, x), None, x)
    np.testing.assert_allclose(ours(ours.init(key, x), x[..., :2], x[..., 2:]), expected, atol=1e-5)
