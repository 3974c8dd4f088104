import jax
import jax.numpy as jnp
import numpy as np
import pytest

from worldmodel.config.options import model_free
from worldmodel.maths.contrastive import ENERGIES, all_pairs, logit_metrics, losses, row_logsumexp

F = jnp.array([[2, 0.5, -1], [1, 0, 1.5], [-0.5, 0.25, 1]])


def test_losses_worked_example():
    others = {"flatnce": 1, "flatnce_backward": 1, "binary": 0.748374, "dpo": 0.659156, "ipo": 1.979167}
    others |= {"sppo": 2.256944, "fb": -0.598958}
    names = ("infonce", "infonce_backward", "symmetric_infonce")
    for resubs, (*values, penalty) in {
        True: (0.957806, 0.921595, 1.879401, 3.928517),
        False: (0.104120, 0.285414, 0.389535, 1.598188),
    }.items():
        found = {name: float(loss(F)) for name, loss in losses(resubs).items()}
        assert found == pytest.approx(dict(zip(names, values, strict=True)) | others, abs=1e-5)
        assert jnp.square(row_logsumexp(F, resubs)).mean() == pytest.approx(penalty, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "first_row"),
    [
        ("infonce", [-0.071468, 0.058430, 0.013038]),
        ("flatnce", [-0.333333, 0.272525, 0.060809]),
        ("flatnce_backward", [-0.333333, 0.187392, 0.025286]),
    ],
)
def test_gradients_worked_example(name, first_row):
    np.testing.assert_allclose(jax.grad(losses(True)[name])(F)[0], first_row, atol=1e-5)


def test_metrics_worked_example():
    expected = {"categorical_accuracy": 2 / 3, "binary_accuracy": 4 / 9, "logits_pos": 1, "logits_neg": 0.291667}
    expected |= {"logsumexp": 3.928517, "l_align": -1, "l_unif": 1.957806}
    assert jax.tree.map(float, logit_metrics(F)) == pytest.approx(expected, abs=1e-5)


def test_a_huge_positive_is_left_out_exactly():
    assert row_logsumexp(F.at[0, 0].set(200), resubs=False)[0] == pytest.approx(0.701413, abs=1e-5)


def test_energies_worked_example():
    found = {name: float(energy(jnp.array([1.0, 2]), jnp.array([4.0, 6]))) for name, energy in ENERGIES.items()}
    assert found == pytest.approx({"l2": -5, "l2_no_sqrt": -25, "l1": -7, "dot": 16, "cos": 0.992278}, abs=1e-5)


@pytest.mark.parametrize("name", ENERGIES)
def test_all_pairs_is_the_energy_of_each_pair_far_from_the_origin_too(name):
    p, q = jax.random.normal(jax.random.key(0), (2, 3, 5)) + 100 * name.startswith("l")
    expected = [[ENERGIES[name](row, column) for column in q] for row in p]
    np.testing.assert_allclose(all_pairs(ENERGIES[name], p, q), expected, atol=2e-5)


def test_l2_has_no_gradient_where_the_two_agree_and_cos_normalises_each_vector():
    p, q = jax.random.normal(jax.random.key(0), (2, 3, 5))
    assert not jax.grad(ENERGIES["l2"])(p[0], p[0]).any()
    np.testing.assert_allclose(jax.grad(lambda x: all_pairs(ENERGIES["l2"], x, p).trace())(p), 0, atol=1e-3)
    np.testing.assert_allclose(
        all_pairs(ENERGIES["cos"], p.at[1].mul(50), q), all_pairs(ENERGIES["cos"], p, q), atol=1e-5
    )


def test_the_config_offers_exactly_these():
    assert (tuple(losses(True)), tuple(ENERGIES)) == (model_free.LOSSES, model_free.ENERGIES)
