import numpy as np
import pytest
from scipy import stats

from worldmodel.analysis import statistics as s

SCORES = [np.array([0.0, 1, 2, 9]), np.array([4.0, 4, 4, 4]), np.array([10.0, 20, 30, 40])]


def test_aggregates_by_hand():
    assert s.mean(SCORES) == pytest.approx((3 + 4 + 25) / 3)
    assert s.median(SCORES) == 4
    assert s.median_run_with_interval(SCORES[0]).value == 1.5
    assert s.interquartile_mean(SCORES) == pytest.approx((4 * 4 + 9 + 10) / 6)
    np.testing.assert_allclose(s.performance_profile(SCORES, np.array([-1, 4, 40])), [1, 5 / 12, 0])


@pytest.mark.parametrize("runs", range(1, 10))
def test_the_interquartile_mean_is_scipys_trimmed_mean(runs):
    scores = np.random.default_rng(runs).normal(size=runs)
    assert s.interquartile_mean([scores]) == pytest.approx(stats.trim_mean(scores, 0.25))


def test_probability_of_improvement_counts_ties_half():
    first, second = [np.array([1.0, 3]), np.array([5.0])], [np.array([1.0, 2, 4]), np.array([0.0, 0])]
    assert s.probability_of_improvement(first, second) == pytest.approx((2.5 / 6 + 1) / 2)
    assert s.improvement_with_interval(SCORES, SCORES).value == 0.5


def test_a_means_interval_is_students_with_one_more_run_at_each_extreme():
    runs = np.linspace(4, 6, 20)
    low = stats.ttest_1samp([*runs, -10], 0).confidence_interval().low
    high = stats.ttest_1samp([*runs, 30], 0).confidence_interval().high
    assert s.mean_with_interval([np.append(runs, np.nan)], [(-10, 30)]) == pytest.approx((5, low, high))


def test_across_two_tasks_it_is_welchs():
    first, second = np.linspace(4, 6, 5), np.linspace(0, 1, 12)
    low = stats.ttest_ind([*first, -50], -second, equal_var=False).confidence_interval().low
    assert s.mean_with_interval([first, second], [(-50, 6), (0, 1)]).low == pytest.approx(low / 2)


def test_shares_have_the_exact_binomial_interval():
    runs = np.arange(10.0)
    _, low, high = s.profile_with_interval([runs], np.array([6.5]))
    assert (*low, *high) == pytest.approx(stats.binomtest(3, 10).proportion_ci())
    assert s.improvement_with_interval([runs + 10], [runs[:4]]) == pytest.approx((1, 0.025**0.25, 1))


def test_there_is_no_interval_where_nothing_is_known_of_the_spread():
    assert np.isnan(s.mean_with_interval([np.ones(30)], [(1, 1)]).low)
    assert np.isnan(s.interquartile_mean_with_interval([np.ones(30)], [(1, 1)]).low)
    lone = [np.array([float(task)]) for task in range(30)]
    assert np.isnan(s.mean_with_interval(lone, [(0, 30)] * 30).low)
    assert np.isnan(s.improvement_with_interval(lone, lone).low)


def test_area_under_the_curve_weighs_uneven_steps():
    assert s.area_under_curve(np.array([0, 10, 40]), np.array([0, 2, 2])) == pytest.approx(70 / 40)
