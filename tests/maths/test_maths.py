import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from worldmodel.maths import distributions as d
from worldmodel.maths.moments import no_moments, update_moments
from worldmodel.maths.returns import q_learning_targets, survival_weights


def test_gaussian_kl_worked_example():
    kl = d.gaussian_kl(jnp.array([0.5, -1]), jnp.array([0.6, 1.1]), jnp.zeros(2), jnp.array([1.0, 2]))
    assert kl.sum() == pytest.approx(0.689913, rel=1e-5)


def test_likelihoods_match_scipy():
    logits, bits = jnp.array([-30.0, -1, 0, 2]), jnp.array([1.0, 0, 1, 1])
    expected = -stats.bernoulli.logpmf(np.array(bits), stats.logistic.cdf(np.array(logits, float)))
    np.testing.assert_allclose(d.bernoulli_nll(logits, bits), expected, rtol=1e-5)
    assert d.gaussian_nll(jnp.array(1.0), 2.0, jnp.array(-0.5)) == pytest.approx(-stats.norm.logpdf(-0.5, 1, 2))


def test_targets_and_weights_worked_example():
    c, r = jnp.array([0.9, 0.5, 0.8]), jnp.array([-1, -0.5, 0])
    target, online = jnp.array([[-1, -1.5], [-0.4, -0.1], [0, 0.3]]), jnp.array([[-2, -1], [0, -1], [0.1, 0.2]])
    np.testing.assert_allclose(survival_weights(c), [1, 0.9, 0.45], rtol=1e-5)
    np.testing.assert_allclose(q_learning_targets(r, 0.9 * c, target), [-1.81, -0.545, 0.216], rtol=1e-5)
    np.testing.assert_allclose(q_learning_targets(r, 0.9 * c, target, online), [-2.215, -0.68, 0.216], rtol=1e-5)


@pytest.mark.parametrize("classes", [1, 5, 32, 100])
def test_cumulative_sum_is_cumsum(classes):
    x = np.random.default_rng(0).random((3, 4, classes), np.float32)
    np.testing.assert_allclose(d.cumulative_sum(jnp.asarray(x)), x.cumsum(-1), rtol=1e-5)


def test_inverse_cdf_gives_each_class_its_share():
    probabilities = np.array([0.0, 0.1, 0.0, 0.6, 0.3, 0.0])
    uniform = (jnp.arange(1000) + 0.5) / 1000
    classes = d.inverse_cdf(jnp.tile(jnp.log(probabilities) + 50, (1000, 1)), uniform)
    assert np.bincount(classes, minlength=6).tolist() == [0, 100, 0, 600, 300, 0]


def test_inverse_cdf_never_draws_an_impossible_class_at_the_ends():
    logits = jnp.tile(jnp.log(jnp.array([0.0, 0.3, 0.7, 0.0])), (2, 1))
    assert d.inverse_cdf(logits, jnp.array([0.0, 1 - 2**-23])).tolist() == [1, 2]


def test_sampling_agrees_with_gumbel_noise():
    logits = jnp.tile(jnp.array([1.0, 0, -1, 2]), (20_000, 1))
    counts = [
        np.bincount(sample(jax.random.key(0), logits)) for sample in (d.sample_categorical, jax.random.categorical)
    ]
    assert stats.chi2_contingency(counts).pvalue > 0.001


def test_straight_through_is_one_hot_with_the_gradient_of_softmax():
    logits = jnp.array([0.3, -1, 2])
    assert d.straight_through(jnp.array(1), logits).tolist() == [0, 1, 0]
    np.testing.assert_allclose(
        jax.jacobian(d.straight_through, 1)(jnp.array(1), logits), jax.jacobian(jax.nn.softmax)(logits)
    )


@given(st.integers(0, 1000), st.integers(1, 6))
def test_running_moments_match_numpy(seed, batches):
    rng = np.random.default_rng(seed)
    values, counted = rng.normal(5, 2, (batches, 4, 2)).astype(np.float32), rng.random((batches, 4)) < 0.6
    counted[-1, 0] = True
    moments = no_moments(2)
    for batch in zip(values, counted, strict=True):
        moments = update_moments(moments, *batch)
    np.testing.assert_allclose(moments["mean"], values[counted].mean(0), rtol=1e-4)
    np.testing.assert_allclose(moments["variance"], values[counted].var(0), atol=1e-4)
