import numpy as np
import pytest
from scipy import stats

from worldmodel.analysis import statistics as s

SCORES = [np.array([0.0, 1, 2, 9]), np.array([4.0, 4, 4, 4]), np.array([10.0, 20, 30, 40])]


def test_aggregates_by_hand():
    assert s.mean(SCORES) == pytest.approx((3 + 4 + 25) / 3)
    assert s.median(SCORES) == 4
    assert s.median_run(SCORES[:1]) == 1.5
    assert s.interquartile_mean(SCORES) == pytest.approx((4 * 4 + 9 + 10) / 6)
    np.testing.assert_allclose(s.performance_profile(SCORES, np.array([-1, 4, 40])), [1, 5 / 12, 0])


@pytest.mark.parametrize("runs", range(1, 10))
def test_the_interquartile_mean_is_scipys_trimmed_mean(runs):
    scores = np.random.default_rng(runs).normal(size=runs)
    assert s.interquartile_mean([scores]) == pytest.approx(stats.trim_mean(scores, 0.25))


def test_probability_of_improvement_counts_ties_half():
    first, second = [np.array([1.0, 3]), np.array([5.0])], [np.array([1.0, 2, 4]), np.array([0.0, 0])]
    assert s.probability_of_improvement(first, second) == pytest.approx((2.5 / 6 + 1) / 2)
    assert s.bootstrap_improvement(SCORES, SCORES).value == 0.5


def test_the_bootstrap_resamples_within_tasks():
    assert s.bootstrap(s.mean, [np.zeros(5), np.full(3, 10.0)]) == (5, 5, 5)


def test_the_bootstrap_interval_has_the_normal_width():
    scores = np.random.default_rng(0).normal(size=400)
    _, low, high = s.bootstrap(s.mean, [scores])
    assert high - low == pytest.approx(2 * 1.96 * scores.std() / 20, rel=0.08)


def test_one_run_has_no_interval():
    assert np.isnan(s.bootstrap(s.mean, [np.ones(1)]).low)
    assert np.isnan(s.mean_with_interval(np.ones(1)).low)


def test_the_t_interval_leaves_out_nan():
    expected = stats.t.interval(0.95, 2, loc=3, scale=stats.sem([1, 2, 6]))
    assert s.mean_with_interval(np.array([1, 2, np.nan, 6])) == pytest.approx((3, *expected))


def test_area_under_the_curve_weighs_uneven_steps():
    assert s.area_under_curve(np.array([0, 10, 40]), np.array([0, 2, 2])) == pytest.approx(70 / 40)
