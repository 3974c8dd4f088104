from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from probes import Line

from worldmodel.replay.goals import FutureGoals, Hindsight, truncated_geometric
from worldmodel.replay.ring import Cursor, EpisodeIndex, Transition, write

KEY = jax.random.key(0)
STEPS = [(0, 1), (1, 1.3), (1.3, 3), (10, 11), (11, 12), (20, 21)]
COMMANDED, STORED_REWARD = 50, -7


def example(slots=8, commanded=COMMANDED):
    """Three episodes: one terminates, one times out, and one is unfinished. Unwritten rows are NaN."""
    ring = Transition(
        *(jnp.full((slots, 1, *shape), jnp.nan) for shape in ((2,), (1,), (), (2,))), *jnp.zeros((2, slots, 1), bool)
    )
    cursor, index = Cursor(0, 0), EpisodeIndex.empty(slots, 1)
    for t, (state, following) in enumerate(STEPS):
        fields = [state, commanded], [t], STORED_REWARD, [following, commanded]
        row = Transition(*(jnp.array([x], jnp.float32) for x in fields), jnp.array([t == 2]), jnp.array([t == 4]))
        index = index.written(cursor, jnp.array([t in (0, 3, 5)]))
        ring, cursor = write(ring, cursor, row)
    return ring, cursor, index


def drawn(sampler, hyper, **buffer):
    """For each row of the example, the share of each (goal, reward, terminated) that it was drawn with."""
    rows = jax.tree.map(lambda x: np.asarray(x)[:, 0], jax.jit(sampler)(KEY, *example(**buffer), hyper))
    times = rows.action[:, 0].astype(int)
    np.testing.assert_array_equal(rows.obs[:, 1], rows.next_obs[:, 1])
    np.testing.assert_allclose(np.stack([rows.obs[:, 0], rows.next_obs[:, 0]], 1), np.array(STEPS)[times], 1e-6)
    outcomes = np.stack([rows.obs[:, 1], rows.reward, rows.terminated], 1).astype(float).round(4)
    counts = {t: Counter(map(tuple, outcomes[times == t].tolist())) for t in np.unique(times).tolist()}
    return {t: {key: n / seen.total() for key, n in seen.items()} for t, seen in counts.items()}


def hindsight(strategy, fraction=1, slots=8, commanded=COMMANDED, **task):
    sampler = Hindsight(30_000, Line(**task).goal, strategy)
    return drawn(sampler, {"her": {"fraction": fraction}}, slots=slots, commanded=commanded)


def evenly(*outcomes):
    return pytest.approx(dict.fromkeys(outcomes, 1 / len(outcomes)), abs=0.025)


@pytest.mark.parametrize(("dense", "rewards"), [(False, [0, 0, 1, 0, 1, 1]), (True, [-2, -1.7, 0, -1, 0, 0])])
def test_final_worked_example(dense, rewards):
    expected = zip([3, 3, 3, 12, 12, 21], rewards, [0, 0, 1, 0, 0, 0], strict=True)
    assert hindsight("final", dense_reward=dense) == {t: {outcome: 1} for t, outcome in enumerate(expected)}


def test_future_and_episode_worked_examples():
    assert hindsight("future")[0] == evenly((1, 1, 0), (1.3, 1, 0), (3, 0, 0))
    assert hindsight("episode")[2] == evenly((1, 0, 1), (1.3, 0, 1), (3, 1, 1))
    overwritten = hindsight("episode", slots=5)
    assert (list(overwritten), overwritten[2]) == ([1, 2, 3, 4, 5], evenly((1.3, 0, 1), (3, 1, 1)))


def test_only_the_fraction_is_relabelled():
    assert hindsight("final", fraction=0) == {t: {(COMMANDED, STORED_REWARD, t == 2): 1} for t in range(6)}
    shares = hindsight("final", fraction=0.8)[3]
    assert shares == pytest.approx({(12, 0, 0): 0.8, (COMMANDED, STORED_REWARD, 0): 0.2}, abs=0.02)


def test_where_success_terminates_the_new_goal_decides_but_a_fall_stays():
    fell, arrived = (hindsight("episode", commanded=goal, terminate_on_success=True) for goal in (COMMANDED, 3))
    assert fell[2] == evenly((1, 0, 1), (1.3, 0, 1), (3, 1, 1))
    assert arrived[2] == evenly((1, 0, 0), (1.3, 0, 0), (3, 1, 1))
    assert arrived[0] == evenly((1, 1, 1), (1.3, 1, 1), (3, 0, 0))


def test_future_goals_worked_example():
    assert truncated_geometric(jnp.array([0.1, 0.5, 0.9, 0.99999994]), 0.9, 3).tolist() == [0, 1, 2, 2]
    shares = drawn(FutureGoals(60_000, Line().goal), {"gamma": 0.9})
    goals = {t: {outcome[0]: share for outcome, share in row.items()} for t, row in shares.items()}
    assert goals[0] == pytest.approx({1: 0.369004, 1.3: 0.332103, 3: 0.298893}, abs=0.012)
    assert goals[1] == pytest.approx({1.3: 0.526316, 3: 0.473684}, abs=0.012)
    assert (goals[2], goals[4], goals[5]) == ({3: 1}, {12: 1}, {21: 1})


WRITTEN, EXTENT = jax.jit(EpisodeIndex.written), jax.jit(EpisodeIndex.extent)


@given(st.sampled_from([1, 2, 5]), st.lists(st.tuples(st.booleans(), st.booleans()), max_size=25))
def test_the_index_agrees_with_a_search_of_the_history(slots, later_firsts):
    firsts, index = np.array([(True, True), *later_firsts]), EpisodeIndex.empty(slots, 2)
    for t, first in enumerate(firsts):
        index = WRITTEN(index, Cursor(t % slots, min(t, slots)), first)
    episodes, count = firsts.cumsum(axis=0), len(firsts)
    live = range(max(count - slots, 0), count)
    for t, env in ((t, env) for t in live for env in range(2)):
        same = [u for u in live if episodes[u, env] == episodes[t, env]]
        assert EXTENT(index, Cursor(count % slots, len(live)), t % slots, env) == (t - same[0], same[-1] - t)
