import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import play, trivial
from probes import Line

import worldmodel
from environments import EnvError, Goal, Step
from environments.drawing import GOAL
from environments.goals import tabletop
from environments.goals.maze import LAYOUTS, Maze, PointMaze
from environments.task import Task
from worldmodel import InputError

KEY = jax.random.key(0)


def test_success_is_strictly_within_the_threshold_after_the_action():
    goal = Goal(3, (2, 0), 0.5, easy_threshold=2, hard_threshold=0.1)
    metrics = goal.metrics(jnp.array([[0, 9, 0, 0, 0.5], [1, 9, 2, 2, 1.25]]))
    expected = {"distance": [0.5, 0.25], "success": [0, 1], "success_easy": [1, 1], "success_hard": [0, 0]}
    assert {name: values.tolist() for name, values in metrics.items()} == expected
    for options, reward, ends in [
        ({}, 1, False),
        ({"dense_reward": True}, -0.25, False),
        ({"terminate_on_success": True}, 1, True),
    ]:
        step = Line(**options).step(KEY, (jnp.zeros(1), jnp.array([1.25])), jnp.array([7.0]))
        assert (step.obs.tolist(), step.reward, step.terminated) == ([1, 1.25], reward, ends)


@pytest.mark.parametrize(
    ("goal", "message"), [(Goal(1, (1,), 1), "0 to 0"), (Goal(2, (0, 1), 1), "2 entries of state")]
)
def test_a_goal_that_does_not_fit_the_observation_is_refused(goal, message):
    env = Line()
    env.goal = goal
    with pytest.raises(InputError, match=message):
        worldmodel.check_env(env)


def test_a_reward_that_hindsight_would_not_reproduce_is_warned():
    class Costly(Line):
        def step(self, key, state, action):
            return super().step(key, state, action)._replace(reward=-1.0)

    assert not worldmodel.check_env(Line).warnings
    assert "hindsight" in worldmodel.check_env(Costly).warnings[0]


def test_an_evaluation_reports_success_time_near_goal_and_final_distance():
    class Passing(Line):
        """It drifts by 0.3 a step, past a goal at 1 or short of one at 10, and fails at 1.7."""

        def start(self, key):
            return jnp.zeros(1), jnp.where(jax.random.bernoulli(key, 0.25, (1,)), 1.0, 10)

        def move(self, body, action):
            return body + 0.3

        def has_failed(self, body):
            return body[0] > 1.7

    results = worldmodel.train(trivial({"name": Passing}, steps=11, num_seeds=1, eval__episodes=400))
    found = {name: values[0, 0] for name, values in results["metrics"].items()}
    rate = found["score"]
    assert rate == pytest.approx(0.25, abs=0.07)
    expected = {"time_near_goal": 3 * rate, "time_near_goal_max": 3, "return_min": 0, "episode_length": 6}
    expected |= {
        "return_std": 3 * (rate * (1 - rate)) ** 0.5,
        "final_distance_min": 0.8,
        "final_distance": 8.2 - 7.4 * rate,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("layout", ["S.#\n#.G", "\ufeff s.#\r\n #.g \r\n\r\n", ["S.#", "#.G"]])
def test_a_layout_as_people_type_it(layout):
    maze = Maze(layout, 2)
    start, goal = jax.vmap(maze.draw_start_and_goal)(jax.random.split(KEY, 50))
    assert np.abs(np.array([start, goal]) - [[[-2, 1]], [[2, -1]]]).max() <= 0.5
    assert maze.is_wall(jnp.array([[2.0, 1], [0, 1], [-2, -1], [0, 2.1], [-3.1, 1]])).tolist() == [1, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("huge", "one of open, u, u_corner, big"),
        ([[1, 0]], "rows of text"),
        (["S..", ".G"], "row 2 has 2 cells"),
        (["S x"], "row 1 has ' '"),
        (["S#G"], "row 1, column 3 cannot be reached"),
        (["##"], "no free cell"),
        ([], "1 to 256"),
        (["." * 257], "1 to 256"),
    ],
)
def test_bad_layouts(layout, message):
    with pytest.raises(EnvError, match=message):
        PointMaze(layout)


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_boxes_tile_the_walls_and_the_ball_never_enters_one(name):
    env = PointMaze(name)
    assert sum(4 * half_size.prod() for _, half_size in env.maze.boxes()) == 4 * env.maze.walls.sum()
    assert env.maze.is_wall(jnp.array([centre for centre, _ in env.maze.boxes()])).all()
    actions = np.repeat(np.random.default_rng(0).choice([-1.0, 1], (100, 2)), 8, axis=0)
    positions = play(Task(env, 10_000), 800, actions).next_obs[:, :2]
    assert (env.maze.is_wall(positions).any(), np.ptp(positions, axis=0).min() > 3) == (False, True)


def test_the_arm_gains_the_energy_that_its_torques_supply():
    def energy(angles, rates):
        velocities = jax.jvp(
            lambda q: jnp.cumsum(tabletop.on_circle(jnp.cumsum(q), tabletop.LINK), axis=1), (angles,), (rates,)
        )[1]
        return (jnp.square(velocities).sum() + tabletop.ROTOR_INERTIA * jnp.square(rates).sum()) / 2

    angles, rates, torques = jnp.array([[0.3, 1.1], [2, -3], [0.5, 0.25]])
    power = jax.jvp(energy, (angles, rates), (rates, tabletop._accelerations(angles[1], rates, torques)))[1]
    assert power == pytest.approx(float(torques @ rates), abs=1e-4)


def test_the_puck_moves_only_when_pushed_and_stays_on_the_table():
    env, body = tabletop.Pusher(), jnp.array([-0.35, 0, 0, 0])
    np.testing.assert_allclose(env.move(body, jnp.array([-1.0, 0])), [-0.45, 0, 0, 0], atol=1e-6)
    np.testing.assert_allclose(env.move(body, jnp.array([1.0, 0])), [-0.25, 0, 0.05, 0], atol=1e-6)
    np.testing.assert_allclose(env.move(jnp.array([0.7, 0, 1, 0]), jnp.array([1.0, 0])), [0.7, 0, 1, 0], atol=1e-6)
    dense = Step(*tabletop.Pusher(dense_reward=True).step(KEY, (body, jnp.array([0, 0.4])), jnp.array([-1.0, 0])))
    assert dense.reward == pytest.approx(-0.4 - 0.5 * 0.15)


def test_a_goal_passed_during_a_repeated_action_is_a_success():
    task = Task(Line(), action_repeat=3)
    state = task.reset(KEY)[0]._replace(simulator=(jnp.zeros(1), jnp.ones(1)))
    outcome = task.step(KEY, state, jnp.ones(1))
    assert (outcome.reward, outcome.metrics["success"], outcome.metrics["distance"]) == (1, 1, 2)


def test_with_no_start_cell_an_episode_does_not_start_on_its_goal():
    start, goal = jax.vmap(Maze([".G"], 2).draw_start_and_goal)(jax.random.split(KEY, 30))
    assert start[:, 0].max() < 0 < goal[:, 0].min()


@pytest.mark.parametrize(
    ("env", "half_width"), [(PointMaze(), 5), (tabletop.Reacher(), 1.25), (tabletop.Pusher(), 1.2)]
)
def test_the_goal_is_drawn_where_it_is(env, half_width):
    obs = np.zeros(env.observation_space.shape)
    obs[-2:] = 0.4 * half_width, 0.3 * half_width
    rows, columns = np.nonzero((env.render_observation(obs) == GOAL).all(axis=-1))
    assert (rows.mean(), columns.mean()) == pytest.approx((128 * 0.7, 128 * 1.4), abs=1.5)
