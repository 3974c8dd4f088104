import json
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import tiny
from PIL import Image
from probes import Corridor, Counter

import worldmodel
from environments import Box, Discrete
from environments.spaces.actions import Actions
from worldmodel import InputError
from worldmodel.replay.ring import Transition
from worldmodel.runtime.files import write_text
from worldmodel.trained.dream.calibration import calibration_of, latent_usage, returns_of_terminated_episodes
from worldmodel.trained.dream.comparison import _set_cells, _worth_drawing
from worldmodel.trained.inputs import checked_actions, read_actions
from worldmodel.trained.video import draw_observations

KEY = jax.random.key(0)


def trained(tmp_path_factory, config):
    folder = tmp_path_factory.mktemp("run")
    worldmodel.train(config | {"num_seeds": 1, "checkpoint": {"keep": 0}}, folder, progress=False)
    return folder


@pytest.fixture(scope="module")
def perfect(tmp_path_factory):
    return trained(tmp_path_factory, tiny("perfect", {"name": "probes:Counter", "length": 9}))


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    model = {"latent": "gaussian", "core": "gru", "reward_head": {"loss": "mse"}}
    config = tiny("rssm", {"name": "PanFlute", "num_pipes": 3}, agent__model=model)
    del config["agent"]["model"]["num_classes"]
    return trained(tmp_path_factory, config)


@pytest.fixture(scope="module")
def corridor(tmp_path_factory):
    config = tiny(
        "categorical",
        {"name": Corridor, "rooms": 4},
        agent__model={"lr": 0.01, "obs_weight": 5, "terminal_mask": "kl"},  # or the last room is never decoded
        agent__learner__temperature=9,
    )
    return trained(tmp_path_factory, config | {"steps": 1000, "eval": {"every": 1000}})


def test_the_true_simulator_dreams_without_error_under_a_users_actions(perfect, cli):
    status, out, _ = cli("dream", perfect, "-o", "out", "--actions", "2, 0", "--horizon", 6, "--greedy", "--trust-code")
    report = json.loads(Path("out/dream.json").read_text())
    table = report["open_loop"]
    assert (status, report["actions"]) == (0, [2, 0, 2, 0, 2, 0])
    assert (table["horizon"], table["count"]) == ([1, 2, 3, 4], [128] * 4)  # the episode ends at step 9
    for name in ("obs_error", "ensemble_error", "reconstruction_error", "reward_error", "continuation_error"):
        assert table[name] == [0] * 4
    # The count is off by the horizon, and the action by its difference from the policy's last one.
    from_action = 2 * np.array(table["repeat_error"]) - np.arange(1, 5) ** 2
    assert from_action.tolist() in ([4, 0, 4, 0], [1, 1, 1, 1], [0, 4, 0, 4])
    assert report["calibration"]["continuation"] == {
        "continued": {"count": 16 * 9, "predicted": 1, "real": 1},
        "terminated": {"count": 16, "predicted": 0, "real": 0},
    }
    assert list(report["calibration"]["reward"]) == ["positive"]
    assert {path.name for path in Path("out").glob("[!.]*")} == {
        *("dream.json", "dream.gif", "strip.png", "curves.png", "errors.png", "calibration.png")
    }
    with Image.open("out/dream.gif") as gif:
        assert gif.n_frames == 9
    assert len(out.splitlines()) == 3 + 4 + 1


@pytest.mark.thorough
def test_a_recurrent_model_dreams_and_leaves_no_picture_of_an_earlier_dream(recurrent):
    write_text(Path("curves.png"), "of an earlier dream", "dream")
    report = worldmodel.dream_run(recurrent, ".", episodes=3, horizon=4, context=2)
    assert report == json.loads(Path("dream.json").read_text())
    assert {"decoder_loss", "precision", "recall"} < set(report["open_loop"])
    assert (report["open_loop"]["count"], len(report["latents"]["kl_per_variable"])) == ([3] * 4, 3)
    assert "value" not in report["calibration"]  # no episode terminates
    assert (Path("curves.png").exists(), Path("latents.png").exists()) == (False, True)


@pytest.mark.thorough
def test_an_ensembles_dream_shows_its_spread(tmp_path_factory):
    folder = trained(tmp_path_factory, tiny("ensemble", {"name": "gymnax/CartPole-v1"}, agent__horizon=2))
    table = worldmodel.dream_run(folder, ".", episodes=4, horizon=3, context=1)["open_loop"]
    assert 0 < table["spread"][0] < table["spread"][2] and min(table["disagreement"]) > 0
    # A sample's error is that of the samples' mean, and their variance around it.
    np.testing.assert_allclose(
        np.subtract(table["obs_error"], table["ensemble_error"]) * 8 / 7, table["spread"], rtol=1e-3
    )
    assert Path("curves.png").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--actions", "0,3"], "whole numbers from 0 to 2, not 3"),
        (["--actions", "0.5"], "whole numbers"),
        (["--actions", "left"], "write numbers as"),
        (["--actions", "[[0,1]]"], "each of which is one number"),
        (["--actions", "0,1,2", "--horizon", 2], "more than the horizon"),
        (["--horizon", 0], "--horizon must be between"),
        (["--episodes", 1e5, "--horizon", 1000], "lower --episodes"),
        (["--run", 1], "numbered 0 to 0"),
        (["--set", "agent.model.kind=replay"], "no model that imagines"),
    ],
)
def test_bad_flags_write_nothing(perfect, cli, flags, message):
    status, _, error = cli("dream", perfect, "-o", "out", "--trust-code", *flags)
    assert (status, message in error, Path("out").exists()) == (2, True, False)


@pytest.mark.parametrize("text", ["0,1,2", " 0, 1 ,2, ", "0 1\n2\n", "[0, 1, 2]", "0.0,1e0,2"])
def test_actions_as_people_type_them(text):
    assert checked_actions(read_actions(text), Actions(Discrete(3)), "").tolist() == [0, 1, 2]
    assert checked_actions(read_actions(text), Actions(Box(-2, 2, (1,))), "").tolist() == [[0], [1], [2]]


@pytest.mark.parametrize("text", ["[[0,3]]", "[[0,NaN]]", "0,1", "[[0,1],[0]]", "[]", '[["a",1]]', "[[0,1e999]]"])
def test_bad_continuous_actions(text):
    with pytest.raises(InputError, match="--actions"):
        checked_actions(read_actions(text), Actions(Box(-2, 2, (2,))), "--actions")


def test_training_logs_errors_that_fall_below_the_baseline(corridor):
    metrics = {name: values[:, 0] for name, values in worldmodel.load(corridor)["metrics"].items()}
    assert metrics["open_loop_repeat_error"] == pytest.approx([2 / 5] * 2)
    for name in ("one_step_obs_error", "open_loop_obs_error", "open_loop_continuation_error"):
        assert metrics[name][1] < 0.05 < metrics[name][0]


def test_a_loaded_model_encodes_imagines_and_decodes(corridor):
    model = worldmodel.load_model(corridor, env=Corridor)
    state = model.encode(np.eye(5)[2])
    assert state.shape == (model.state_size,) == (12,)
    np.testing.assert_allclose(model.decode(state), np.eye(5)[2], atol=0.1)
    assert model.imagine(state, [0, 1]).states.shape == (2, 12)
    dream = model.imagine(model.encode([np.eye(5)[2]] * 100), [[0] * 100, [0, 1] * 50])
    np.testing.assert_allclose(model.decode(dream.states)[0].mean(0), np.eye(5)[3], atol=0.1)
    np.testing.assert_allclose(dream.rewards.reshape(2, 50, 2).mean(1), [[0, 0], [0, 1]], atol=0.15)
    np.testing.assert_allclose(dream.continuations.mean(1), [1, 0], atol=0.1)
    for call in (lambda: model.encode([1, 0]), lambda: model.decode([1]), lambda: model.imagine(state, [2])):
        with pytest.raises(InputError):
            call()


def test_only_a_learned_model_can_be_loaded(perfect):
    with pytest.raises(InputError, match="no learned model"):
        worldmodel.load_model(perfect, env=Counter)


def test_a_loaded_recurrent_model_and_policy_remember(recurrent):
    model, policy, obs = worldmodel.load_model(recurrent), worldmodel.load_policy(recurrent), np.eye(6, dtype=bool)
    first = model.encode(obs, key=KEY)
    assert not np.allclose(*(model.encode(obs, first, [action] * 6, key=KEY) for action in (0, 1)))

    memory, action = policy.step(None, obs, KEY)
    later, second = policy.step(memory, obs[::-1], KEY, first=np.arange(6) < 2)
    afresh = policy.step(None, obs[::-1], KEY)[0]
    assert np.isclose(later[0], afresh[0], atol=1e-6).all(axis=1).tolist() == [True] * 2 + [False] * 4
    assert (policy(obs, KEY).tolist(), policy(obs[::-1], KEY, first=np.arange(6) < 2).tolist()) == (
        action.tolist(),
        second.tolist(),
    )
    with pytest.raises(InputError, match="remembers 6 episodes"):
        policy(obs[0])
    policy.reset()
    with pytest.raises(InputError, match=r"policy\.step"):
        jax.jit(policy)(obs[0], KEY)


def test_calibration_by_hand():
    terminated, truncated = (np.arange(6)[None] == row for row in (3, 1))
    real = Transition(None, None, np.array([[0.0, -1, 2, 4, 0, 0]]), None, terminated, truncated)
    returns = returns_of_terminated_episodes(real, 0.5)
    np.testing.assert_array_equal(returns, [[np.nan, np.nan, 4, 4, np.nan, np.nan]])
    rows = {"reward": [0, -2, 1, 3, 0.3, 0], "continuation": [1, 1, 0.25, 0.25, 1, 0.95], "value": [9, 9, 2, 3, 9, 9]}
    found = calibration_of(real, {name: np.array([row]) for name, row in rows.items()}, returns)
    assert found["reward"]["zero"] == pytest.approx({"count": 3, "predicted": 0.1, "real": 0})
    assert found["reward"]["positive"] == {"count": 2, "predicted": 2, "real": 3}
    assert found["continuation_bins"]["0.2-0.3"] == {"count": 2, "predicted": 0.25, "real": 0.5}
    assert list(found["continuation_bins"]) == ["0.2-0.3", "0.9-1.0"]
    assert found["value"] == {"terminated episodes": {"count": 2, "predicted": 2.5, "real": 4}}


def test_latent_usage_by_hand():
    kl, probabilities = np.array([[[2, 0.001], [0.5, 0.003]]]), np.array([[[[1, 0], [1, 0]], [[0, 1], [1, 0]]]])
    usage = latent_usage(
        {"kl": kl, "prior_entropy": kl, "posterior_entropy": 0 * kl, "probabilities": probabilities}, 1
    )
    assert (usage["active_share"], usage["share_under_free_nats"], usage["count"]) == (0.5, 0.5, 2)
    np.testing.assert_allclose([usage["kl_per_variable"], usage["perplexity"]], [[1.25, 0.002], [2, 1]])


def test_set_cells_count_only_running_episodes_and_an_empty_frame_has_no_precision():
    imagined = np.array([[[[1, 1, 1, 0], [1, 1, 1, 1]]], [[[0, 0, 0, 0], [1, 1, 1, 1]]]], bool)
    found = _set_cells(
        imagined, np.broadcast_to([True, False, False, True], (2, 1, 2, 4)), np.array([[True, False]] * 2)
    )
    assert found == {"precision": [1 / 3, None], "recall": [0.5, 0]}


def test_the_episode_drawn_is_the_liveliest_of_the_longest():
    episodes = np.array([[0, 9, 0, 9], [5, 4, 4, 99], [1, 3, 1, 1], [2, 2, 2, 2]], np.uint8)
    running = np.arange(4)[:, None] < np.array([[2, 3, 3, 3]])
    assert _worth_drawing(episodes.T[..., None], running) == 2


def test_a_task_that_indexes_with_its_observation_is_given_the_nearest_one():
    class Lamp:
        def render_observation(self, obs):
            return np.array([[[0, 0, 0], [9, 9, 9]]])[:, obs]

    (picture,) = draw_observations(SimpleNamespace(env=Lamp()), np.array([[0.2, 0.8]]), np.ones((1, 2), bool))
    assert picture.tolist() == [[[9, 9, 9]]]
