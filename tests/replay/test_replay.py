"""`Replay` as a whole. Row t of environment e holds the number 10t + e, in its observation and its reward."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import tiny
from probes import Counter

from environments.task import Task
from worldmodel.config.loading.plan import make_plan
from worldmodel.replay.offline import Offline
from worldmodel.replay.replay import HIGHEST_PRIORITY, BatchSizes, Feedback, Replay, newest_part
from worldmodel.replay.ring import Cursor, blank_rows
from worldmodel.replay.samplers import UniformWindows

KEY, TASK = jax.random.key(0), Task(Counter())
SLOTS, ENVS, LENGTH = 4, 2, 2


def rows_of(numbers):
    return blank_rows(TASK, *numbers.shape)._replace(obs=jnp.stack([numbers] * 2, axis=-1), reward=numbers)


class Filled:
    """A replay after `steps` writes. With `states`, a row's stored state is its number."""

    def __init__(self, sizes, steps, states=False, offline=None):
        changes = {"dataset": {"path": "unread.npz", "mixing_ratio": 0.75}} if offline else {}
        config = make_plan(tiny(agent__window_length=LENGTH, **changes)).points[0].config
        self.replay = Replay(config, TASK, SLOTS, UniformWindows(sizes.uniform if sizes else 50, LENGTH), sizes)
        self.offline, self.stores_states = offline, states
        self.state = self.replay.init(blank_rows(TASK, ENVS), jnp.zeros((ENVS, 1)) if states else None, offline)
        self.cursor = Cursor(0, 0)
        for step in range(steps):
            self.write(step)

    def write(self, step):
        numbers = 10.0 * step + jnp.arange(ENVS)
        given = rows_of(numbers), jnp.zeros(ENVS, bool), numbers[:, None] if self.stores_states else None
        self.state, self.cursor = self.replay.write(self.state, self.cursor, *given)

    def sample(self, online=True):
        return jax.jit(self.replay.sample)(self.state, self.cursor, self.offline, online, {}, KEY)

    def feedback(self, places, **found):
        annotations = self.replay.feedback(self.state.annotations, places, Feedback(**found))
        self.state = self.state._replace(annotations=annotations)


def test_without_sizes_a_sample_is_the_samplers_windows_of_the_newest_rows():
    windows, _ = Filled(None, 6).sample()
    assert set(windows.reward[:, 0].tolist()) == {20, 21, 30, 31, 40, 41}
    assert (np.diff(windows.reward) == 10).all()


def test_named_batches_are_separate_draws_of_the_sizes_asked_for():
    batch, _ = Filled(BatchSizes(model=10, starts=15, real=25), 6).sample()
    assert ([len(part.reward) for part in batch[:3]], batch.weights) == ([10, 15, 25], None)
    whole, _ = Filled(None, 6).sample()
    np.testing.assert_array_equal(np.concatenate([part.reward for part in batch[:3]]), whole.reward)
    assert Filled(BatchSizes(model=10), 6).sample()[0][1:] == (None, None, None)


def test_a_loss_becomes_the_priority_until_the_row_is_written_anew():
    filled = Filled(BatchSizes(model=200, starts=200, priority_share=0.5), SLOTS)
    batch, places = filled.sample()
    np.testing.assert_allclose(batch.weights, 1, rtol=1e-6)
    filled.feedback(places, losses=batch.model.reward[:, -1] - 20)
    # No window ends at the oldest rows.
    assert filled.state.annotations.priorities.tolist() == [
        HIGHEST_PRIORITY,
        HIGHEST_PRIORITY,
        0,
        0,
        0,
        1,
        HIGHEST_PRIORITY,
        HIGHEST_PRIORITY,
    ]

    batch, _ = filled.sample()
    newest = [(part.reward[:, -1] >= 30).mean() for part in (batch.model, batch.starts)]
    np.testing.assert_allclose(newest, [(1 / 3 + 10 / 11) / 2, 1 / 3], atol=0.1)
    filled.write(4)
    filled.write(5)
    assert filled.state.annotations.priorities.tolist() == [
        *[HIGHEST_PRIORITY] * 4,
        0,
        1,
        HIGHEST_PRIORITY,
        HIGHEST_PRIORITY,
    ]


def test_a_window_brings_its_rows_states_and_feedback_renews_those_of_the_models_windows():
    filled = Filled(BatchSizes(model=1, real=50), 6, states=True)
    batch, places = filled.sample()
    for part in (batch.model, batch.real):
        assert part.extras.known.all() and part.extras.states[..., 0].tolist() == part.reward.tolist()

    filled.feedback(places, states=-batch.model.reward[..., None])
    numbers = filled.state.ring.reward.ravel()
    expected = np.where(np.isin(numbers, batch.model.reward), -numbers, numbers)
    np.testing.assert_array_equal(filled.state.annotations.states[1:, 0], expected)


def test_a_datasets_windows_have_their_share_and_no_state_and_change_none():
    offline = Offline(rows_of(jnp.full((5, 1), -1.0)), None)
    filled = Filled(BatchSizes(model=20), 6, states=True, offline=offline)
    batch, _ = filled.sample()
    assert (batch.model.extras.known.sum(), (batch.model.reward[:, 0] > 0).sum()) == (15, 15)
    np.testing.assert_array_equal(batch.model.extras.known, batch.model.reward[:, 0] > 0)

    batch, places = filled.sample(online=False)
    assert (batch.model.reward == -1).all()
    filled.feedback(places, states=jnp.full((20, LENGTH, 1), 99.0))
    np.testing.assert_array_equal(filled.state.annotations.states[1:, 0], filled.state.ring.reward.ravel())


def test_cutting_off_truncates_the_newest_row_of_each_unfinished_episode():
    filled = Filled(None, SLOTS)
    ring = filled.replay.cut_off(filled.state, filled.cursor, jnp.array([False, True])).ring
    assert ring.reward[ring.truncated].tolist() == [31]


def test_favouring_recent_rows_makes_a_rows_chance_fall_evenly_with_its_age():
    config = make_plan(tiny(loop__favour_recent=True)).points[0].config
    replay, slots = Replay(config, TASK, 100, UniformWindows(20), None), jnp.arange(100.0)
    ring = rows_of(((29 - slots) % 100)[:, None])  # it has wrapped, and each row holds its age
    state = replay.init(blank_rows(TASK, 1), None, None)._replace(ring=ring)
    draw = jax.vmap(lambda key: replay.sample(state, Cursor(30, 100), None, True, {}, key)[0].reward)
    ages = np.ravel(jax.jit(draw)(jax.random.split(KEY, 4000)))
    np.testing.assert_allclose(np.histogram(ages, 4, (0, 100))[0] / len(ages), np.array([7, 5, 3, 1]) / 16, atol=0.02)


def test_the_newest_part_always_holds_a_window():
    filled = jax.vmap(lambda key: newest_part(key, Cursor(3, 4), 3).filled)(jax.random.split(KEY, 100))
    assert set(filled.tolist()) == {3, 4}
