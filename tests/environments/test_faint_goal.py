import jax
import jax.numpy as jnp
import numpy as np
import pytest

from environments.faint_goal import FLOOR, GOAL, PLAYER, FaintGoal, Places


@pytest.mark.parametrize(("action", "row", "column"), [(0, 0, 4), (1, 0, 5), (2, 1, 4), (3, 0, 3)])
def test_a_move_from_the_top_row_with_the_goal_to_the_right(action, row, column):
    step = FaintGoal().step(jax.random.key(0), Places(jnp.array([0, 4]), jnp.array([0, 5])), action)
    expected = np.tile(FLOOR, (64, 64, 1))
    expected[2 + 10 * row : 12 + 10 * row, 2 + 10 * column : 12 + 10 * column] = PLAYER
    expected[5:8, 55:58] = GOAL
    np.testing.assert_array_equal(step.obs, expected)
    assert (step.reward, step.terminated) == (-1, action == 1)


def test_the_shortest_path_is_four_steps_on_average_and_never_none():
    places, _ = jax.vmap(FaintGoal().reset)(jax.random.split(jax.random.key(0), 1000))
    distances = np.abs(places.player - places.goal).sum(axis=1)
    assert (distances.min(), distances.mean()) == (1, pytest.approx(4, abs=0.2))
