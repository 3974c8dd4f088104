import jax
import jax.numpy as jnp
import numpy as np

from worldmodel.replay.offline import Offline
from worldmodel.replay.priorities import HIGHEST, PrioritisedWindows
from worldmodel.replay.ring import Cursor, Transition

KEY = jax.random.key(0)


def ring_of(numbers):
    numbers = jnp.asarray(numbers, jnp.float32)
    return Transition(numbers, numbers, numbers, numbers, numbers < 0, numbers < 0)


def test_windows_are_whole_and_in_order_in_a_wrapped_ring_and_in_a_dataset():
    ring, offline = ring_of([[4, 14], [5, 15], [2, 12], [3, 13]]), Offline(ring_of([[20], [21], [22], [23]]), None)
    sampler = PrioritisedWindows(500, 3, 0.5)
    drawn = sampler.draw(KEY, sampler.init(ring, offline), ring, Cursor(2, 4), offline)
    assert set(drawn.windows.obs[:, 0].tolist()) == {2, 3, 12, 13, 20, 21}
    assert (np.diff(drawn.windows.obs) == 1).all() and np.allclose(drawn.weights, 1)
    only_recorded = sampler.draw(KEY, sampler.init(ring, offline), ring, Cursor(0, 0), offline)
    assert set(only_recorded.windows.obs[:, 0].tolist()) == {20, 21}


def test_draws_follow_the_priorities_and_the_weights_undo_that():
    ring, sampler = ring_of([[0], [1], [2], [3], [99]]), PrioritisedWindows(20_000, 1, 0.5)
    drawn = sampler.draw(KEY, jnp.array([0, 0, 1, 3, 5.0]), ring, Cursor(4, 4), None)
    np.testing.assert_allclose(np.bincount(drawn.ends) / 20_000, [1 / 8, 1 / 8, 1 / 4, 1 / 2], atol=0.01)
    np.testing.assert_allclose(drawn.weights, np.array([2, 2, 1, 0.5])[drawn.ends], rtol=1e-5)


def test_a_loss_becomes_the_priority_until_the_row_is_written_anew():
    ring, sampler = ring_of([[0, 1], [2, 3]]), PrioritisedWindows(100, 1, 0.5)
    drawn = sampler.draw(KEY, sampler.init(ring, None), ring, Cursor(0, 2), None)
    priorities = sampler.updated(sampler.init(ring, None), drawn, 2 * drawn.windows.reward[:, 0])
    assert priorities.tolist() == [0, 2, 4, HIGHEST]
    assert sampler.written(priorities, ring, Cursor(1, 2)).tolist() == [0, 2, HIGHEST, HIGHEST]
