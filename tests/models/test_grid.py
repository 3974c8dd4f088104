from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import GRID_MODEL, agent_of, changed, play, tiny
from probes import Rain

import worldmodel
from worldmodel.config.loading.plan import make_plan
from worldmodel.loop.build import build
from worldmodel.loop.evaluation import evaluate
from worldmodel.maths.kernels import neighbourhoods, shifted_groups
from worldmodel.models.contract import TimeStep
from worldmodel.models.grid import drawn_event, observed_event
from worldmodel.models.rollouts import TRUSTED
from worldmodel.models.statistics import STATISTICS
from worldmodel.replay.replay import Batches

KEY = jax.random.key(0)
HISTORY = GRID_MODEL["history"]
WIDER = {"cell_units": 16, "summary_units": 16}


@cache
def fresh():
    agent, state = agent_of(tiny("grid", {"name": Rain}, agent__model=WIDER))
    rows = play(agent.task, 3000)
    ends = np.arange(HISTORY - 1, 3000)[:, None] + np.arange(1 - HISTORY, 1)[None]
    return agent.model, state.params["model"], state.hyper["model"], jax.tree.map(lambda x: jnp.asarray(x[ends]), rows)


@cache
def fitted():
    (model, params, hyper, windows), adam = fresh(), optax.adam(optax.cosine_decay_schedule(0.01, 700))
    params = model.on_rows(params, jax.tree.map(lambda x: x[:, -1], windows))
    statistics = {STATISTICS: params.pop(STATISTICS)}

    def step(number, now):
        drawn = jax.random.randint(jax.random.fold_in(KEY, number), (32,), 0, len(windows.reward))
        batch = jax.tree.map(lambda x: x[drawn], windows)
        gradients = jax.grad(
            lambda trained: model.window_loss(trained | statistics, None, hyper, batch, KEY).loss.mean()
        )(now[0])
        change, state = adam.update(gradients, now[1])
        return optax.apply_updates(now[0], change), state

    params = jax.lax.fori_loop(0, 700, step, (params, adam.init(params)))[0] | statistics
    return model, params, hyper, jax.tree.map(lambda x: x[:, -1], model.observe_windows(params, windows, KEY))


def test_it_learns_moves_timers_and_rewards_and_a_random_drop_appears_once_and_whole():
    model, params, hyper, rows = fitted()
    step = jax.jit(model.imagine_step)(params, hyper, rows.extras, rows.action, KEY)
    imagined, real = np.asarray(model.features(step.state)).reshape(rows.obs.shape) > 0, np.asarray(rows.next_obs)
    spawns = real[:, 0, :, 1].any(axis=1)
    assert 0.1 < spawns.mean() < 0.3
    assert (imagined == real)[~spawns].all(axis=(1, 2, 3)).mean() > 0.98
    drops, shines = imagined[spawns, 0, :, 1], imagined[spawns, 0, :, 2]
    assert ((drops.sum(axis=1) == 1) & (drops == shines).all(axis=1)).mean() > 0.93
    np.testing.assert_allclose(drops.mean(axis=0), 1 / 3, atol=0.15)
    assert np.abs(step.reward - rows.reward).mean() < 0.1 * rows.reward.mean() and step.continuation.min() > 0.95


@pytest.mark.thorough
def test_a_search_of_the_learned_rules_catches_the_drops_that_an_untrained_learner_misses():
    def score(**planner):
        config = tiny("grid", {"name": Rain}, agent__model=WIDER, eval__max_steps=30, eval__episodes=8, **planner)
        _, state = agent_of(config)
        state = state._replace(params=state.params | {"model": fitted()[1]})
        return jax.jit(partial(evaluate, build(make_plan(config).points[0].config)))(state, KEY)["score"]

    # An episode has seven drops, each worth 10.
    assert score() < 35 and score(agent__planner={"kind": "mcts", "simulations": 32}) > 50


def test_outcomes_of_a_sampled_step_are_those_that_it_was_sampled_with():
    model, params, hyper, rows = fitted()
    step = jax.jit(model.imagine_step)(params, hyper, rows.extras, rows.action, KEY)
    rewards, _ = jax.jit(model.outcomes)(params, rows.extras[None], rows.action[None], step.state[None])
    assert step.reward.max() > 9 and np.abs(rewards[0] - step.reward).mean() < 0.01


def test_the_state_holds_the_episodes_last_frames_and_actions_whether_it_is_played_or_replayed():
    model, params, _, windows = fresh()
    window = jax.tree.map(lambda x: x[:1], windows)
    window = window._replace(
        obs=jnp.zeros_like(window.obs).at[0, :, 0, 0, 0].set(jnp.array([1, 1, 0, 1, 1], bool)),
        action=jnp.array([[0, 2, 2, 1, 0]]),
        truncated=jnp.array([[True, False, False, False, False]]),
    )
    replayed, carry = model.observe_windows(params, window, KEY).extras[0], model.initial_carry(1)
    assert replayed[:, 0].tolist() == [0b1, 0b1, 0b10, 0b101, 0b1011]
    assert replayed[-1, model.obs_size :].tolist() == [0b111, 0, 0b1, 0b110, 0]
    for t in range(HISTORY):
        timestep = TimeStep(window.obs[:, t], window.action[:, t - 1], jnp.array([t < 2]))
        carry, features = model.observe(params, carry, timestep, KEY)
        np.testing.assert_array_equal(carry[0], replayed[t])
        np.testing.assert_array_equal(features[0], window.obs[0, t].ravel())
    for _ in range(2):
        carry, _ = model.observe(params, carry, timestep, KEY)
    assert carry[0, 0] == 0b01111  # the oldest bit has dropped out


def test_the_event_is_the_entry_that_was_missed_most_and_is_drawn_by_its_logits():
    logits = jnp.array([[-9.0, -9, 3], [-1, -9, -9], [9, 9, 1]])
    event = observed_event(logits, jnp.array([[1.0, 0, 0], [1, 0, 0], [1, 1, 1]]))
    assert event.happens.tolist() == [True, False, True]
    assert (event.entry[::2].tolist(), event.flips[::2].tolist()) == ([0, 0], [True, False])

    odds = jnp.full((134, 20_000), 1e-20).at[3].set(1).at[67 + 60].set(2)
    event = drawn_event(jnp.log(odds), 0.02, KEY)
    shares = [(event.happens & (event.entry == i) & (event.flips == x)).mean() for i, x in ((3, False), (60, True))]
    np.testing.assert_allclose([*shares, event.happens.mean()], [0.25, 0.5, 0.75], atol=0.015)
    assert not drawn_event(jnp.log(odds / 200), 0.02, KEY).happens.any()


def test_rare_entries_earn_a_fading_bonus_and_a_doubtful_frame_ends_the_trust():
    model, params, hyper, rows = fitted()
    params = params | {STATISTICS: params[STATISTICS] | {"times_set": jnp.full(model.obs_size, 9.0)}}
    state, imagine = rows.extras[:2].at[:, -1].set(jnp.array([2.9, 3.1])), jax.jit(model.imagine_step)
    shaped = hyper | {"bonus": 3.0, "bonus_steps": 2 * params[STATISTICS]["reward"]["count"]}
    plain, step = (imagine(params, x, state, rows.action[:2], KEY) for x in (hyper, shaped))
    novelty = model.features(step.state).sum(axis=1) / 10
    np.testing.assert_allclose(step.reward - plain.reward, 3 * 0.5 * novelty * 10, rtol=1e-4)
    assert step.extras[TRUSTED].tolist() == [1, 0] and step.state[:, -1].max() < 3


def test_weights_weigh_the_loss_but_not_the_priorities():
    agent, state = agent_of(tiny("grid", {"name": Rain}, agent__model=WIDER))
    windows, weights = jax.tree.map(lambda x: x[:5], fresh()[3]), jnp.array([2.0, 0, 0, 0, 3])
    losses = jax.jit(agent.model.window_loss)(state.params["model"], None, state.hyper["model"], windows, KEY).loss
    _, metrics, feedback = jax.jit(agent.update)(state, Batches(windows, windows, weights=weights), 0, KEY)
    assert metrics["model_loss"] == pytest.approx(float((weights * losses).mean()), 1e-5)
    np.testing.assert_allclose(feedback.losses, losses, 1e-5)


def test_the_kernels_shift_cells_and_send_gradients_back():
    x = jax.random.normal(KEY, (8, 3, 4, 2))
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    patch = np.stack([padded[:, i : i + 3, j : j + 4] for i in range(3) for j in range(3)])
    np.testing.assert_array_equal(np.sort(neighbourhoods(x).reshape(patch.shape), axis=0), np.sort(patch, axis=0))
    np.testing.assert_array_equal(shifted_groups(x), patch[[8, 7, 6, 5, 3, 2, 1, 0], range(8)])
    y = jax.random.normal(jax.random.key(1), x.shape)
    gradient = jax.grad(lambda x: (shifted_groups(x) * y).sum())(x)
    np.testing.assert_allclose((gradient * x).sum(), (shifted_groups(x) * y).sum(), 1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": {"name": "gymnax/CartPole-v1"}}, r"grid needs observations \[rows, columns\].*these are \[4\]"),
        ({"agent__window_length": 2}, r"window_length: must be at least agent.model.history \(5\)"),
    ],
)
def test_what_cannot_work_is_refused(changes, message):
    with pytest.raises(worldmodel.InputError, match=message):
        agent_of(changed(tiny("grid") | {"env": {"name": Rain}}, changes))


@pytest.mark.thorough
def test_a_stored_model_dreams_and_goes_on_from_a_state(tmp_path):
    config = tiny("grid", {"name": "ProcMaze", "grid_size": 3}, agent__learner__anchors=2)
    worldmodel.train(config | {"num_seeds": 1}, tmp_path)
    assert not worldmodel.load_policy(tmp_path).recurrent
    model, obs = worldmodel.load_model(tmp_path), np.arange(36) % 5 == 0
    state = model.encode(~obs, model.encode(obs), 3)
    np.testing.assert_array_equal(state[:36], 2 * obs + ~obs)
    np.testing.assert_array_equal(model.decode(state), ~obs)
    assert model.decode(model.imagine(state, [1, 2]).states).shape == (2, 36)
    table = worldmodel.dream_run(tmp_path, episodes=4, horizon=3)["open_loop"]
    assert table["reconstruction_error"][0] == 0 and table["exact_frames"][0] == table["exact_dreams"][0]


@pytest.mark.thorough
def test_it_learns_a_rule_from_a_dataset_alone():
    config = tiny("grid", {"name": "probes:Rain"}, agent__model=WIDER | {"lr": 0.01}, num_seeds=1, eval__max_steps=30)
    worldmodel.collect(config, 900, "data.npz", random=True)
    worldmodel.train(config | {"dataset": {"path": "data.npz"}, "offline_updates": 400, "steps": 0}, "run")
    model = worldmodel.load_model("run", trust_code=True)
    starts = np.repeat(model.encode(Rain().reset(KEY)[1])[None], 64, axis=0)
    frames = model.decode(model.imagine(starts, [0, 0, 2, 2]).states)
    buckets = np.median(np.reshape(frames, (4, 64, 3, 3, 3))[:, :, 2, :, 0], axis=1)  # about one dream in ten slips
    np.testing.assert_array_equal(buckets, np.eye(3)[[0, 0, 1, 2]])
