import jax
import jax.numpy as jnp
import numpy as np

from worldmodel.replay.offline import Offline
from worldmodel.replay.replay import HIGHEST_PRIORITY, by_priority
from worldmodel.replay.ring import Cursor, Transition

KEY = jax.random.key(0)


def ring_of(numbers):
    numbers = jnp.asarray(numbers, jnp.float32)
    return Transition(numbers, numbers, numbers, numbers, numbers < 0, numbers < 0)


def test_windows_are_whole_and_in_order_in_a_wrapped_ring_and_in_a_dataset():
    ring, offline = ring_of([[4, 14], [5, 15], [2, 12], [3, 13]]), Offline(ring_of([[20], [21], [22], [23]]), None)
    windows, weights, _ = by_priority(KEY, jnp.full(12, HIGHEST_PRIORITY), ring, Cursor(2, 4), offline, 500, 3, 0.5)
    assert set(windows.obs[:, 0].tolist()) == {2, 3, 12, 13, 20, 21}
    assert (np.diff(windows.obs) == 1).all() and np.allclose(weights, 1)
    only_recorded, _, _ = by_priority(KEY, jnp.full(12, HIGHEST_PRIORITY), ring, Cursor(0, 0), offline, 500, 3, 0.5)
    assert set(only_recorded.obs[:, 0].tolist()) == {20, 21}


def test_draws_follow_the_priorities_and_the_weights_undo_that():
    ring = ring_of([[0], [1], [2], [3], [99]])
    _, weights, ends = by_priority(KEY, jnp.array([0, 0, 1, 3, 5.0]), ring, Cursor(4, 4), None, 20_000, 1, 0.5)
    np.testing.assert_allclose(np.bincount(ends) / 20_000, [1 / 8, 1 / 8, 1 / 4, 1 / 2], atol=0.01)
    np.testing.assert_allclose(weights, np.array([2, 2, 1, 0.5])[ends], rtol=1e-5)
