from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import agent_of, play, tiny

import worldmodel
from environments import Box, Step
from worldmodel import InputError
from worldmodel.config.options.models import MemoryOptions
from worldmodel.config.options.networks import NetworkOptions
from worldmodel.maths.distributions import quiet_key
from worldmodel.maths.pytrees import by_time, indexed
from worldmodel.models.contract import TimeStep
from worldmodel.models.statistics import STATISTICS
from worldmodel.networks.memory import FILTER_SCALE, Memory
from worldmodel.replay.replay import Stored
from worldmodel.replay.samplers import as_rows, as_windows, pieces

KEY = jax.random.key(0)
MEMORY = {"memory": {"units": 8, "latents": 4}}


class Cart:
    """It shows where it is, but not how fast it goes. The action changes its speed, which is the reward."""

    observation_space, action_space, time_limit = Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,)), 6

    def reset(self, key):
        position = 100 + 5 * jax.random.normal(key, (1,))
        return (position, jnp.zeros(1)), position

    def step(self, key, state, action):
        speed = state[1] + action
        return Step((state[0] + speed, speed), state[0] + speed, speed[0], False)


def config(model=MEMORY, **changes):
    learner = {"kind": "sac", "real_n_step": 1}
    return tiny(
        "ensemble", {"name": Cart}, agent__model=model, agent__learner=learner, agent__window_length=6, **changes
    )


@cache
def fresh(remembers=True):
    agent, state = agent_of(config(MEMORY if remembers else {}))
    rows = jax.tree.map(jnp.asarray, play(agent.task, 600))
    return agent.model, agent.model.on_rows(state.params["model"], rows), state.hyper["model"], rows


def test_a_window_is_observed_as_acting_would_and_forgets_at_an_episodes_start():
    model, params, _, rows = fresh()
    windows = as_windows(indexed(rows, np.s_[:18]), 2)
    observed, carry = model.observe_windows(params, windows, KEY), model.initial_carry(2)
    for time in range(9):
        carry, _ = model.observe(params, carry, indexed(by_time(TimeStep.of(windows)), time), KEY)
        np.testing.assert_allclose(carry, model.starts(params, indexed(observed, np.s_[:, time]), KEY), atol=1e-6)
    assert np.flatnonzero(~model.states_to_store(observed).any(axis=-1).ravel()).tolist() == [0, 6, 9, 12]
    assert observed.extras.after.all()  # an episode's last row keeps its own


def test_the_learner_sees_a_clock_that_restarts_with_each_episode():
    model, params, _, rows = fresh()
    observed = as_rows(model.observe_windows(params, indexed(rows, np.s_[None, :9]), KEY))
    clock = model.features(model.starts(params, observed, KEY))[:, -1]
    np.testing.assert_allclose(clock, 2 * (1 - 0.98 ** (np.arange(9) % 6)), atol=1e-6)


def test_without_the_gru_an_input_reaches_the_latents_for_exactly_the_recent_rows():
    memory = Memory(MemoryOptions(units=2, latents=1, recent_rows=3), NetworkOptions())
    params = jax.tree.map(jnp.zeros_like, memory.init(KEY, jnp.zeros((1, 1))))
    params["drive"]["linear"]["w"] = jnp.array([[0] * 6 + [0.1, 0.2, 0.3]]) / FILTER_SCALE
    state, found = jnp.zeros((1, memory.size)), []
    for value in (1.0, 0.0, 2.0, 0.0, 0.0, 0.0):
        state = memory.step(params, state, memory.drives(params, jnp.full((1, 1), value)))
        found.append(memory.latents(params, state)[0, 0])
    np.testing.assert_allclose(np.arctanh(found), [0.1, 0.2, 0.3 + 0.2, 0.4, 0.6, 0], atol=1e-6)


def test_a_forecast_of_two_steps_goes_on_from_its_own_first_unless_the_episode_ends():
    """Members whose weights are all 0 expect the mean change."""
    memory = MEMORY["memory"] | {"steps": 2, "stride": 6}
    agent, _ = agent_of(config({"memory": memory, "huber": 1e3}))
    one_step, _ = agent_of(config({"memory": memory | {"steps": 1}, "huber": 1e3}))
    _, params, hyper, rows = fresh()
    params = params | {"members": jax.tree.map(jnp.zeros_like, params["members"])}
    change = params[STATISTICS]["change"]

    def loss(model, last):
        return model.window_loss(params, None, hyper, indexed(rows, np.s_[None, last - 5 : last + 1]), KEY).metrics

    def error(first, last):
        missed = rows.next_obs[last, 0] - rows.obs[first, 0] - (last - first + 1) * change["mean"][0]
        return agent.model.options.members * missed**2 / change["variance"][0] / 2e3

    for first, last in ((10, 11), (12, 12)):
        second = 2 * loss(agent.model, last)["obs_loss"] - loss(one_step.model, last - 1)["obs_loss"]
        np.testing.assert_allclose(second, error(first, last), rtol=0.02, atol=1e-6)


def test_jitter_reaches_the_memory_in_training_but_never_the_observations():
    model = agent_of(config({"memory": MEMORY["memory"] | {"jitter": 0.5}}))[0].model
    _, params, hyper, rows = fresh()
    windows = as_windows(indexed(rows, np.s_[:18]), 3)
    exact = model.observe_windows(params, windows, KEY).extras.after
    trained = model.window_loss(params, None, hyper, windows, KEY).observed.extras.after
    np.testing.assert_array_equal(model.decode(params, trained), windows.next_obs)
    assert (np.abs(trained - exact).max(axis=(1, 2)) > 1e-4).tolist() == [False, True, True]


def test_a_window_goes_on_from_its_stored_state_unless_it_is_a_datasets():
    model, params, _, rows = fresh()
    whole = model.states_to_store(model.observe_windows(params, indexed(rows, np.s_[None, :6]), KEY))[0]
    tails = jax.tree.map(lambda x: jnp.stack([x[3:6]] * 2), rows)
    stored = Stored(jnp.stack([whole[3:]] * 2), jnp.array([True, False]))
    found = model.states_to_store(model.observe_windows(params, tails._replace(extras=stored), KEY))
    np.testing.assert_allclose(found[0], whole[3:], atol=1e-6)
    assert not found[1, 0].any()


def test_an_imagined_observation_is_remembered_as_a_real_one_would_be():
    model, params, _, rows = fresh()
    rows = as_rows(model.observe_windows(params, as_windows(indexed(rows, np.s_[:6]), 1), KEY))
    state = model.starts(params, rows, KEY)
    imagined = model.step(params, state, rows.action, KEY)
    shown = TimeStep(model.decode(params, imagined), rows.action, jnp.zeros(6, bool))
    np.testing.assert_allclose(imagined, model.observe(params, state, shown, KEY)[0], atol=1e-6)


@pytest.mark.parametrize(("remembers", "least", "most"), [(True, 0, 0.2), (False, 0.6, 1.5)])
def test_only_with_a_memory_it_predicts_what_a_hidden_speed_does(remembers, least, most):
    """Given only the action, the next position is unsure by the speed's deviation, of about 0.9."""
    model, params, hyper, rows = fresh(remembers)
    windows, adam = as_windows(rows, 100), optax.adam(optax.cosine_decay_schedule(0.03, 300))
    statistics, weights = {STATISTICS: params[STATISTICS]}, {k: x for k, x in params.items() if k != STATISTICS}

    def step(_, now):
        gradients = jax.grad(lambda x: model.window_loss(x | statistics, None, hyper, windows, KEY).loss)(now[0])
        change, state = adam.update(gradients, now[1])
        return optax.apply_updates(now[0], change), state

    params = jax.lax.fori_loop(0, 300, step, (weights, adam.init(weights)))[0] | statistics
    states = model.starts(params, as_rows(model.observe_windows(params, windows, KEY)), KEY)
    predicted = model.decode(params, model.expected_step(params, states, rows.action, quiet_key()))
    assert least < np.sqrt(np.mean(np.square(predicted - rows.next_obs))) < most


def test_pieces_are_consecutive_rows_from_anywhere_within_a_window():
    rows = indexed(fresh()[3], np.s_[:8])._replace(reward=jnp.arange(8))
    drawn = np.asarray(pieces(KEY, as_windows(rows, 2), 200, 3).reward)
    assert np.unique(drawn, axis=0).tolist() == [[0, 1, 2], [1, 2, 3], [4, 5, 6], [5, 6, 7]]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    sizes = {"agent__rollout_batch_size": 8, "agent__window_starts": 1, "agent__real_batch_size": 8}
    worldmodel.train(config(num_seeds=1, eval__model_errors=True, **sizes), folder, progress=False)
    return folder


def test_a_loaded_model_encodes_a_sequence_as_it_does_step_by_step(run):
    model, rows = worldmodel.load_model(run, env=Cart), by_time(as_windows(indexed(fresh()[3], np.s_[:12]), 2))
    obs, actions = np.asarray(rows.obs), np.asarray(rows.action[:-1])
    states = [model.encode(obs[0])]
    for action, following in zip(actions, obs[1:], strict=True):
        states.append(model.encode(following, states[-1], action))
    for found in (model.encode_sequence(obs, actions), model.encode_sequence(list(obs), actions.tolist())):
        np.testing.assert_allclose(found, states, atol=1e-5)
    np.testing.assert_allclose(model.encode_sequence(obs[:, 1], actions[:, 1, 0]), np.array(states)[:, 1], atol=1e-5)
    np.testing.assert_allclose(model.encode_sequence(obs[:1, 0], []), states[0][:1], atol=1e-5)
    with pytest.raises(InputError, match="give the 5 that lie between 6 observations"):
        model.encode_sequence(obs, rows.action)
    with pytest.raises(InputError, match="for a single one, call encode"):
        model.encode_sequence(obs[0, 0], [])


def test_a_planner_and_a_dream_start_from_the_memory(run):
    policy = worldmodel.load_policy(run, env=Cart, overrides={"agent.planner": {"kind": "mppi", "horizon": 2}})
    actions = []
    for before in (99.0, 101.0):
        policy.reset()
        actions.append([policy(np.array([position]), KEY)[0] for position in (before, 100.0)][1])
    assert actions[0] != actions[1]
    assert (
        worldmodel.dream_run(run, "dream", horizon=2, context=2, episodes=2, overrides={"env.name": Cart})["episodes"]
        == 2
    )


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["plain", "compiled"])
def test_a_loaded_models_gradient_is_its_slope(run, transform):
    model, obs = worldmodel.load_model(run, env=Cart), np.array([[100.0], [100.5], [100.2]])

    def outcome(actions):
        dream = model.imagine(model.encode_sequence(obs, actions[:2], key=KEY)[-1], actions[2:], key=KEY)
        return dream.rewards.sum() + model.decode(dream.states)[-1, 0] - 100

    actions, steps = np.array([0.5, -0.3, 0.1, 0.2, -0.4], np.float32), 0.02 * np.eye(5)
    slopes = [(outcome(actions + step) - outcome(actions - step)) / 0.04 for step in steps]
    assert np.abs(slopes).min() > 1e-3
    np.testing.assert_allclose(transform(jax.grad(outcome))(actions), slopes, atol=1e-3, rtol=0.02)
