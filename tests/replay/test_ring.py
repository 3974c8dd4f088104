import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from worldmodel.replay.ring import Cursor, Transition, cursor_after, empty_ring, write
from worldmodel.replay.samplers import UniformWindows


def rows_at(time, envs):
    """The reward is the time from 1, and the action the environment."""
    flags = jnp.zeros(envs, bool)
    return Transition(jnp.ones((envs, 2), bool), jnp.arange(envs), jnp.full(envs, time + 1.0), flags, flags, flags)


def filled(slots, envs, writes):
    ring, cursor = empty_ring(rows_at(0, envs), slots), Cursor(0, 0)
    for time in range(writes):
        ring, cursor = jax.jit(write)(ring, cursor, rows_at(time, envs))
    return ring, cursor


@settings(max_examples=15)
@given(st.sampled_from([1, 3, 8]), st.sampled_from([1, 3]), st.integers(1, 20), st.integers(1, 3))
def test_windows_are_exactly_the_runs_of_consecutive_live_rows(slots, envs, writes, length):
    length = min(length, slots, writes)
    ring, cursor = filled(slots, envs, writes)
    assert cursor == cursor_after(writes, slots)
    batch = jax.jit(UniformWindows(500, length))(jax.random.key(0), ring, cursor)
    times = np.asarray(batch.reward, int) - 1
    assert (np.diff(times, axis=1) == 1).all()
    assert (batch.action == batch.action[:, :1]).all()
    expected = {(time, env) for time in range(max(writes - slots, 0), writes - length + 1) for env in range(envs)}
    assert set(zip(times[:, 0].tolist(), batch.action[:, 0].tolist(), strict=True)) == expected


def test_sampling_is_uniform():
    batch = UniformWindows(20_000)(jax.random.key(0), *filled(8, 3, 13))
    _, counts = np.unique(np.asarray(batch.reward * 10 + batch.action), return_counts=True)
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 0.001


def test_rows_keep_their_dtypes():
    ring, _ = filled(8, 3, 1)
    assert (ring.obs.dtype, ring.obs.nbytes) == (bool, 8 * 3 * 2)


def test_the_cursor_does_not_overflow():
    assert cursor_after(10**12 + 3, 10) == (3, 10)
