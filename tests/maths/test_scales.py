from functools import reduce

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from worldmodel.maths.scales import Scale, magnitude, no_statistics, update_robustly, update_statistics

# A real entry, a flag that is rarely set, and a constant.
ROWS = np.array([[1, 0, 7], [3, 0, 7], [5, 0, 7], [7, 2, 7]], np.float32)


def statistics_of(*batches):
    return reduce(update_statistics, map(jnp.asarray, batches), no_statistics(batches[0].shape[1]))


def standardised(statistics, values):
    return Scale.of(statistics).standardised(values)


def test_worked_example():
    statistics = statistics_of(ROWS[:1], ROWS[1:3], ROWS[3:])
    assert [statistics[name].tolist() for name in ("low", "high", "two_valued")] == [[1, 0, 7], [7, 2, 7], [0, 1, 1]]
    np.testing.assert_allclose(standardised(statistics, ROWS[3]), [3 / 5**0.5, 1.5, 0], rtol=1e-6)
    assert standardised(statistics, jnp.array([1e6, -1e6, 8])).tolist() == [10, -10, 1]
    np.testing.assert_allclose(Scale.of(statistics).in_own_units(standardised(statistics, ROWS)), ROWS, atol=1e-6)


def test_an_entry_with_a_third_value_is_never_a_flag_again():
    assert statistics_of(*np.array([0, 1, 2, 0, 2], np.float32).reshape(5, 1, 1))["two_valued"] == 0


def test_before_any_row_values_stay_as_they_are():
    np.testing.assert_array_equal(standardised(no_statistics(3), 100 * ROWS), 100 * ROWS)


@pytest.mark.parametrize(
    ("rewards", "expected"), [([0, 0], 1), ([-1, -1], 1), ([3, -4], 12.5**0.5), ([1e-6] * 2, 1e-6)]
)
def test_the_size_of_rewards_is_their_root_mean_square(rewards, expected):
    assert magnitude(statistics_of(np.array(rewards, np.float32)[:, None])) == pytest.approx(expected, rel=1e-5)


@given(st.sampled_from([1e-3, 1, 1e3]), st.integers(-500, 500), st.integers(1, 3))
@example(1e-3, -374, 3)
def test_units_do_not_matter(factor, shift, split):
    other = (factor * (ROWS + shift)).astype(np.float32)
    expected = standardised(statistics_of(ROWS), ROWS)
    np.testing.assert_allclose(standardised(statistics_of(other[:split], other[split:]), other), expected, atol=1e-3)


def test_a_fitted_scale_gives_a_constant_column_the_unit_asked_for():
    rows = np.float32([[1, 0.1], [5, 0.1], [3, 0.1]] * 11)
    np.testing.assert_allclose(Scale.fitted(rows, if_constant=7).unit, [(8 / 3) ** 0.5, 7], rtol=1e-6)


def spread_by_two(rows):
    """A mean of 1 and a deviation of 2."""
    return update_statistics(no_statistics(1), jnp.resize(jnp.array([-1.0, 3]), (rows, 1))) | {
        "two_valued": jnp.zeros(1)
    }


@pytest.mark.parametrize(("later", "unit"), [(61.0, 2), (-199.0, 4)])
def test_settled_scales_stay_unless_a_value_is_fifty_deviations_out(later, unit):
    scale = Scale.of(update_robustly(spread_by_two(2), jnp.full((1000, 1), later), settled=jnp.bool(True)))
    np.testing.assert_allclose([scale.mean[0], scale.unit[0]], [1, unit], rtol=1e-6)


@pytest.mark.parametrize(("earlier", "counts_as"), [(1000, 41.0), (1002, 5.0)])
def test_after_the_first_values_a_stray_one_counts_for_two_deviations(earlier, counts_as):
    found = update_robustly(spread_by_two(earlier), jnp.full((earlier, 1), 41.0), settled=jnp.bool(False))
    counted = np.append(np.resize([-1.0, 3], earlier), np.full(earlier, counts_as))
    np.testing.assert_allclose([found["mean"][0], found["variance"][0]], [counted.mean(), counted.var()], rtol=1e-4)
    assert found["high"][0] == 41


def test_squashing_keeps_usual_values_and_the_order_of_far_ones():
    found = Scale.of(spread_by_two(2)).squashed(jnp.array([[1.2], [-7.0], [101], [201]]))[:, 0]
    np.testing.assert_allclose(found, [0.1, -3 * np.log(3), 10.522, 12.6], rtol=1e-3)
