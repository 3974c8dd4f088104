import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from worldmodel.learners.actor_critic import track_percentiles
from worldmodel.learners.dqn import q_learning_targets
from worldmodel.maths import distributions as d
from worldmodel.maths import kernels
from worldmodel.maths.distributions import mix_with_uniform, sample_categorical
from worldmodel.maths.returns import lambda_returns, survival_weights
from worldmodel.maths.scales import no_moments, update_moments
from worldmodel.networks.heads import Bins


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
    np.testing.assert_allclose(kernels.cumulative_sum(jnp.asarray(x)), x.cumsum(-1), rtol=1e-5)


def test_the_global_norm_counts_every_entry_of_large_and_small_tensors():
    tree = {"large": jnp.full((101, 41), 2.0), "even": jnp.ones((64, 64)), "small": [jnp.full(3, -3.0), jnp.ones(())]}
    assert kernels.global_norm(tree) == pytest.approx(np.sqrt(4 * 101 * 41 + 4096 + 27 + 1))
    assert kernels.global_norm({}) == 0


def test_inverse_cdf_gives_each_class_its_share():
    probabilities = np.array([0.0, 0.1, 0.0, 0.6, 0.3, 0.0])
    uniform = (jnp.arange(1000) + 0.5) / 1000
    classes = kernels.inverse_cdf(jnp.tile(jnp.log(probabilities) + 50, (1000, 1)), uniform)
    assert np.bincount(classes, minlength=6).tolist() == [0, 100, 0, 600, 300, 0]


def test_inverse_cdf_never_draws_an_impossible_class_at_the_ends():
    logits = jnp.tile(jnp.log(jnp.array([0.0, 0.3, 0.7, 0.0])), (2, 1))
    assert kernels.inverse_cdf(logits, jnp.array([0.0, 1 - 2**-23])).tolist() == [1, 2]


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


def test_lambda_returns_worked_example():
    rewards, discounts = jnp.array([[1.0], [0], [2], [5]]), 0.9 * jnp.array([[1], [0.5], [0], [1]])
    next_values = jnp.array([[1.0], [2], [3], [4]])
    np.testing.assert_allclose(lambda_returns(rewards, discounts, next_values, 0.8)[:, 0], [1.828, 0.9, 2, 8.6], 1e-5)
    np.testing.assert_allclose(survival_weights(discounts)[:, 0], [1, 0.9, 0.405, 0], 1e-5)
    firsts = [lambda_returns(rewards, discounts, next_values, lambda_)[0, 0] for lambda_ in (0, 1)]
    np.testing.assert_allclose(firsts, [1.9, 1.81], 1e-5)


def test_return_percentiles_worked_example():
    def track(low_and_high, _):
        return (track_percentiles(low_and_high, jnp.array([-10.0, 0, 10, 20, 100])),) * 2

    history = np.asarray(jax.lax.scan(track, jnp.zeros(2), length=100)[1])
    np.testing.assert_allclose(history[[0, 1, 99]], [[-0.08, 0.84], [-0.1592, 1.6716], [-5.071741, 53.253283]], 1e-5)


def test_two_hot_worked_example():
    bins = Bins(5, 2)
    np.testing.assert_allclose(bins.values, [-6.389056, -1.718282, 0, 1.718282, 6.389056], 1e-6)
    # The cross-entropy's gradient at equal logits is 1/5 less the target.
    targets = 0.2 - jax.grad(lambda x: bins.cross_entropy(x, jnp.array([3, -0.5, 10, -1e30])).sum())(jnp.zeros((4, 5)))
    expected = [[0, 0, 0, 0.725588, 0.274412], [0, 0.290988, 0.709012, 0, 0], [0, 0, 0, 0, 1], [1, 0, 0, 0, 0]]
    np.testing.assert_allclose(targets, expected, atol=1e-6)
    logits = jnp.array([0.0, 0, 1, 2, 1])
    assert (bins.mean(logits), bins.cross_entropy(logits, jnp.array(3.0))) == pytest.approx((1.480977, 0.970769), 1e-5)


def test_a_two_hot_target_decodes_to_itself_even_at_the_bins():
    bins = Bins(255, 20)
    values = np.concatenate([bins.values, np.random.default_rng(0).normal(size=200) * np.logspace(-3, 7, 200)])
    below, share = jax.jit(bins.two_hot)(values.astype(np.float32))
    logits = jnp.log(
        jax.nn.one_hot(below, 255) * (1 - share[:, None]) + jax.nn.one_hot(below + 1, 255) * share[:, None]
    )
    np.testing.assert_allclose(jax.jit(bins.mean)(logits), values, rtol=2e-5, atol=1e-6)


def test_unimix_samples_follow_the_mixture():
    logits = jnp.broadcast_to(jnp.array([-50.0, 0, np.log(3)]), (100_000, 3))
    frequencies = np.bincount(sample_categorical(jax.random.key(0), logits, 0.3)) / len(logits)
    np.testing.assert_allclose(frequencies, [0.1, 0.275, 0.625], atol=0.005)
    np.testing.assert_allclose(jnp.exp(mix_with_uniform(logits[0], 0.3)), [0.1, 0.275, 0.625], 1e-5)
