import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse.csgraph import shortest_path

import worldmodel
from environments.paper.button_grid import ButtonGrid, Layout
from environments.paper.mazes import OpenGrid, ProcMaze
from environments.paper.pan_flute import PanFlute
from environments.registry import BUILT_IN, make

DRAWS = 20_000
KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, DRAWS)
MOVES = np.array([[0, 0], [-1, 0], [0, -1], [1, 0], [0, 1]])


def assert_matches(samples, expected, error):
    """Within four standard errors of the difference."""
    assert abs(np.mean(samples) - expected) < 4 * np.hypot(error, np.std(samples) / np.sqrt(len(samples)))


def optimised(function):
    """Unlike the other tests' programs, these run for longer than they compile."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 2})


def returns(env, policy, steps=100, draws=DRAWS):
    """Of the first episode, where `policy(key, state, time)` acts."""

    def episode(key):
        def step(carry, inputs):
            (state, alive), (keys, time) = carry, inputs
            result = env.step(keys[0], state, policy(keys[1], state, time))
            return (result.state, alive & ~result.terminated), result.reward * alive

        reset_key, key = jax.random.split(key)
        inputs = jax.random.split(key, (steps, 2)), jnp.arange(steps)
        return jax.lax.scan(step, (env.reset(reset_key)[0], True), inputs)[1].sum()

    return np.asarray(optimised(jax.vmap(episode))(KEYS[:draws]))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("env", "expected", "error"),
    [
        (ProcMaze(3), -20.35, 0.17),
        (ProcMaze(4), -35.52, 0.24),
        (ProcMaze(5), -50.91, 0.27),
        (ProcMaze(7), -69.13, 0.27),
        (OpenGrid(10), -58.74, 0.26),
        (PanFlute(5), 0.0396, 0.0001),
        (PanFlute(7), 0.0200, 0.0001),
        (PanFlute(9), 0.0121, 0.0001),
        (ButtonGrid(5, 3), 0.0063, 0.00005),
        (ButtonGrid(5, 4), 0.0051, 0.00005),
    ],
)
def test_the_random_policys_score(env, expected, error):
    scores = returns(env, lambda key, *_: jax.random.randint(key, (), 0, env.action_space.n))
    assert_matches(scores / (100 if getattr(env, "continuing", False) else 1), expected, error)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("size", "cells", "cells_error", "distance", "distance_error", "best_return"),
    [
        (3, 6.681, 0.005, 2.07, 0.01, -3.04),
        (4, 11.442, 0.006, 3.46, 0.02, -4.39),
        (5, 17.151, 0.007, 4.96, 0.02, -5.87),
        (7, 32.323, 0.009, 8.60, 0.04, -9.44),
    ],
)
def test_maze_statistics(size, cells, cells_error, distance, distance_error, best_return):
    env = ProcMaze(size)
    mazes = jax.device_get(optimised(jax.vmap(env.reset))(KEYS)[0])
    assert_matches(mazes.is_open.sum(1), cells, cells_error)
    place = np.stack(np.divmod(np.arange(size**2), size), 1)
    adjacent = np.abs(place[:, None] - place[None]).sum(-1) == 1
    distances = []
    for player, goal, is_open in zip(*(x[:4000] for x in mazes), strict=True):
        edges = adjacent & is_open[:, None] & is_open[None]
        assert edges.sum() == 2 * (is_open.sum() - 1), "a maze is a tree"
        distances.append(shortest_path(edges, indices=player, unweighted=True)[goal])
    assert_matches(distances, distance, distance_error)
    # Each step towards the goal may be cut short by luck, and the step from the goal pays too.
    assert_matches(-1 - (1 - (1 - env.luck) ** np.array(distances)) / env.luck, best_return, distance_error)


def test_playing_the_pipes_in_order_earns_the_best_rate():
    rates = returns(PanFlute(5), lambda key, state, time: 4 - time % 5, steps=5000, draws=200) / 5000
    assert rates.mean() == pytest.approx(1 / 5 + 4 / 125, abs=0.001)


def test_pan_flute_step_by_step():
    env = PanFlute(3, spontaneous_reward=False)
    state, seen = env.reset(KEY)[0], []
    for action in (2, 1, 0, 0):
        state, obs, reward, *_ = env.step(KEY, state, action)
        seen.append(("".join(str(int(cell)) for cell in obs), float(reward)))
    assert seen == [("000100", 0), ("010010", 0), ("101001", 0), ("100000", 1)]


def test_a_button_toggles_only_when_really_moved_onto():
    env = ButtonGrid(2, 2, spontaneous_reset=False)
    state, seen = Layout(jnp.int32(0), jnp.array([0, 1]), jnp.zeros(2, bool)), []
    for action in (0, 1, 4, 4, 3, 1, 3, 1, 2, 0):
        state, obs, reward, *_ = env.step(KEY, state, action)
        seen.append((*state.on.astype(int).tolist(), float(reward)))
        assert obs.reshape(4, 3).sum(0).tolist() == [1, state.on.sum(), 2 - state.on.sum()]
    assert seen == [(0, 0, 0)] * 2 + [(0, 1, 0)] * 3 + [(0, 0, 0)] * 2 + [(0, 1, 0), (1, 1, 0), (0, 0, 1)]


@pytest.mark.parametrize("activate", [True, False])
def test_button_grids_spontaneous_event(activate):
    start = Layout(jnp.int32(0), jnp.array([1, 2]), jnp.array([True, False]))
    result = jax.vmap(lambda key: ButtonGrid(2, 2, activate_on_reset=activate).step(key, start, 0))(KEYS)
    assert_matches(result.state.on.sum(1) == (2 if activate else 0), 1 / 40, 0)
    assert (result.state.buttons[:, 0] != result.state.buttons[:, 1]).all()


@pytest.mark.parametrize("teleport", [True, False])
def test_open_grids_spontaneous_event(teleport):
    result = jax.vmap(lambda key: OpenGrid(4, teleport_on_termination=teleport).step(key, jnp.int32(0), 0))(KEYS)
    happens, never = (result.state == 15, result.terminated)[:: 1 if teleport else -1]
    assert_matches(happens, 0.1 / 4, 0)
    assert not never.any()


def test_every_collected_row_obeys_the_mazes_rules():
    config = {
        "env": {"name": "ProcMaze", "grid_size": 4, "spontaneous_termination": False},
        "agent": {"kind": "model_based"},
    }
    data = worldmodel.collect(config, 3000, random=True)
    assert data["terminals"].sum() > 10
    pairs = zip(data["observations"].reshape(-1, 4, 4, 4), data["next_observations"].reshape(-1, 4, 4, 4), strict=True)
    for (before, after), action, terminal in zip(pairs, data["actions"], data["terminals"], strict=True):
        (player,), (goal,) = np.argwhere(before[..., 0]), np.argwhere(before[..., 1])
        target = np.clip(player + MOVES[action], 0, 3)
        assert np.argwhere(after[..., 0]).tolist() == [list(player if before[(*target, 2)] else target)]
        assert (after[..., 1:] == before[..., 1:]).all()
        assert (before[..., 2] != before[..., 3]).all()
        assert terminal == (player == goal).all()
    continues = (data["next_observations"][:-1] == data["observations"][1:]).all(1)
    assert (continues == ~data["terminals"][:-1]).all()
    assert (data["rewards"] == -1).all()


@pytest.mark.parametrize("name", [name for name, home in BUILT_IN.items() if ".paper." in home])
def test_states_and_decoded_observations_are_drawn_alike(name):
    env = make(name)
    state, obs = env.reset(KEY)
    state, obs, *_ = env.step(KEY, state, 1)
    picture = env.render(state)
    assert (picture.dtype, picture.shape[2]) == (np.uint8, 3)
    np.testing.assert_array_equal(picture, env.render_observation(np.asarray(obs, float)))
    assert (picture != env.render_observation(0.5 * obs)).any()
