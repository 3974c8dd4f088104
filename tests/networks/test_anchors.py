import jax.numpy as jnp
import numpy as np

from worldmodel.networks.cells import DECIDING_ROWS, Anchors


def frame(*entries):
    return jnp.zeros((1, 2, 3, 2)).at[(0, *np.transpose(entries))].set(1).reshape(1, -1)


def test_a_view_is_centred_on_the_channel_that_is_single_and_is_empty_while_it_is_not():
    anchors, obs = Anchors((2, 3, 2), 1), frame((0, 0, 0), (1, 1, 0), (1, 2, 1))
    seen = anchors.on_rows(anchors.init(), obs)
    whole, view = np.split(anchors.with_views(seen, obs)[0], [12])
    np.testing.assert_array_equal(whole, obs[0])
    assert np.argwhere(view.reshape(3, 5, 2)).tolist() == [[0, 0, 0], [1, 1, 0], [1, 2, 1]]
    moved = anchors.with_views(seen, frame((0, 1, 1), (0, 2, 0)))[0, 12:]
    assert np.argwhere(moved.reshape(3, 5, 2)).tolist() == [[1, 2, 1], [1, 3, 0]]
    assert not anchors.with_views(seen, frame((0, 0, 1), (1, 2, 1)))[0, 12:].any()


def test_the_first_rows_decide_the_anchors_for_good():
    anchors = Anchors((2, 3, 2), 1)
    seen = anchors.on_rows(anchors.init(), jnp.repeat(frame((0, 0, 1)), DECIDING_ROWS, axis=0))
    seen = anchors.on_rows(seen, jnp.repeat(frame((0, 0, 0)), 2 * DECIDING_ROWS, axis=0))
    assert seen["single"].tolist() == [0, DECIDING_ROWS]
