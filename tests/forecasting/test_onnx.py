"""Exported policies and models, in ONNX Runtime, against our own."""

import zipfile
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from helpers import assert_same_trees, tiny, tiny_soft, untrained

import worldmodel
from environments import Box, Discrete, MultiDiscrete, Step
from worldmodel import InputError
from worldmodel.trained.dream.model import WorldModel
from worldmodel.trained.exporting import onnx_files
from worldmodel.trained.exporting.onnx_files import converted
from worldmodel.trained.exporting.steps import Exportable, model_step, policy_step

pytestmark = pytest.mark.threefry
KEY, PENDULUM = jax.random.key(3), {"name": "gymnax/Pendulum-v1"}


class Shop:
    observation_space = {"stock": Box(0, 900, (2,)), "day": Discrete(3, start=1)}  # noqa: RUF012
    action_space = MultiDiscrete([3, 2])

    def reset(self, key):
        return 0, {"stock": jnp.ones(2), "day": 1}

    def step(self, key, state, action):
        return Step(*self.reset(key), 0.0, False)

    def action_masks(self, state):
        return jnp.ones(5, bool)


IMAGE = {"encoder": "image", "image": {"depth": 1, "patch": 4}}
REMEMBERING = {"agent__model__memory": {"units": 4, "latents": 2}, "agent__window_length": 4}
FAMILIES = {
    "dqn, with spaces and masks": tiny(
        "ensemble", {"name": Shop, "frame_stack": 2}, agent__learner__normalize_data=True
    ),
    "dqn on a grid": tiny("grid", agent__learner__anchors=2, agent__window_length=6),
    "dqn on latents": tiny("categorical"),
    "dreamer, from pixels": tiny(
        "rssm", PENDULUM | {"pixels": 32}, agent__learner__kind="actor_critic", agent__model=IMAGE
    ),
    "sac as a learner": tiny("ensemble", PENDULUM, agent__learner={"kind": "sac", "scale_rows": 100}),
    "with a memory": tiny("ensemble", PENDULUM, agent__learner__kind="sac", **REMEMBERING),
    "the ensemble, from pixels": tiny(
        "ensemble", PENDULUM | {"pixels": 32}, agent__learner__kind="sac", agent__model=IMAGE, **REMEMBERING
    ),
    "sac": tiny_soft("sac"),
    "crl": tiny_soft("crl"),
    "td3": tiny_soft("td3", agent__normalize_states=True),
}


def in_onnx(step):
    graph, noise = converted(step)
    session = onnxruntime.InferenceSession(graph.SerializeToString())

    def run(given):
        found = session.run(None, given | ({"noise": np.stack([noise] * 3)} if noise.size else {}))
        return {output.name: x for output, x in zip(session.get_outputs(), found, strict=True)}

    zeros = {name: np.zeros((3, *x.shape), x.dtype) for name, x in step.examples.items()}
    return run, zeros, [x.name for x in session.get_inputs()]


def observations(given, random):
    """Random ones for the file, and the first of them as the environment would show it."""
    if "observation" in given:
        x = given["observation"]
        found = (
            random.normal(size=x.shape)
            if x.dtype == np.float32
            else random.integers(0, 2 if x.dtype == bool else 256, x.shape)
        )
        return {"observation": found.astype(x.dtype)}, found.astype(x.dtype)[0]
    found = {"stock": random.uniform(0, 9, (3, 2)).astype(np.float32), "day": random.integers(1, 4, 3, np.int32)}
    return {f"observation.{name}": x for name, x in found.items()}, {name: x[0] for name, x in found.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_policy_acts_as_ours_does(family):
    policy, random = untrained(FAMILIES[family]), np.random.default_rng(1)
    run, given, inputs_of_file = in_onnx(policy_step(policy, KEY))
    for step in range(6):
        inputs, own = observations(given, random)
        mask = (
            {"action_mask": np.stack([np.roll([True, False, False], step).tolist() + [True] * 2] * 3)}
            if "action_mask" in given
            else {}
        )
        found = run(given | inputs | mask)
        np.testing.assert_allclose(
            found["action"][0], policy(own, KEY, **{k: x[0] for k, x in mask.items()}), atol=1e-4
        )
        given |= {"memory": found["next_memory"]} if "memory" in given else {}
    assert ("memory" in given) == policy.recurrent
    assert ("noise" in inputs_of_file) == (family in ("dqn on latents", "dreamer, from pixels"))


@pytest.mark.parametrize(
    "config",
    [
        tiny("rssm", PENDULUM, agent__learner__kind="actor_critic"),
        tiny("ensemble", {"name": Shop}),
        FAMILIES["with a memory"],
    ],
)
def test_a_model_imagines_as_ours_does(config):
    policy, quiet = untrained(config), worldmodel.quiet_key()
    model, (run, given, _) = WorldModel(policy), in_onnx(model_step(policy, quiet))
    inputs, own = observations(given, np.random.default_rng(1))
    given["action"] += 1
    steps = 3 if "memory" in given else 1
    ours = model.imagine(model.encode(own, key=quiet), [given["action"][0]] * steps, key=quiet)
    for state, reward in zip(ours.states, ours.rewards, strict=True):
        found = run(given | inputs)
        seen = found.get("next_observation", found.get("next_observation.stock"))[0]
        np.testing.assert_allclose(
            [*seen, found["reward"][0]], [*model.decode(state)[: len(seen)], reward], rtol=1e-4, atol=1e-4
        )
        given |= {"memory": found["next_memory"]} if "memory" in given else {}
        inputs = inputs if "observed" in given else {"observation": found.get("next_observation")}


@pytest.mark.parametrize("family", ["dqn, with spaces and masks", "recurrent", "td3"])
def test_at_a_bad_reading_a_policy_keeps_its_memory_and_its_last_action(family):
    config = FAMILIES.get(family) or tiny("rssm", PENDULUM, agent__learner__kind="actor_critic")
    (run, given, _), random = in_onnx(policy_step(untrained(config), KEY)), np.random.default_rng(1)
    inputs = observations(given, random)[0]
    first, name = run(given | inputs), next(iter(inputs))
    bad = inputs | {name: inputs[name].copy()}
    bad[name][:, 0] = np.nan, np.inf, 9.9e37
    at_start = run(given | bad)
    assert not any(x.any() for x in at_start.values()), "the resting action, and an episode that has not begun"
    if "memory" in given:
        assert first["action"].any()
        assert_same_trees(run(given | bad | {"memory": first["next_memory"]}), first)
        assert_same_trees(run(given | inputs | {"memory": first["next_memory"] * np.nan}), first)


def test_at_a_bad_reading_a_model_keeps_its_memory_and_forecasts_nan():
    config = tiny("rssm", PENDULUM | {"frame_stack": 2}, agent__learner__kind="actor_critic")
    run, given, _ = in_onnx(model_step(untrained(config), worldmodel.quiet_key()))
    given["memory"] = run(given)["next_memory"]
    right = run(given)
    given["observation"][[0, 2], 0], given["action"][1], given["observed"][:2] = np.nan, np.nan, True
    found = run(given)
    np.testing.assert_array_equal(found["next_memory"], [*given["memory"][:2], right["next_memory"][2]])
    np.testing.assert_array_equal(found["reward"], [np.nan, np.nan, right["reward"][2]])


class Switches(gymnasium.Env):
    action_space = gymnasium.spaces.MultiBinary(3)
    observation_space = gymnasium.spaces.Box(0, 2**40, (1,), np.int64)

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.int64), {"action_mask": np.full(3, 2, np.int8)}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, self.reset()[1]


def test_the_file_takes_the_environments_own_mask_and_large_whole_numbers():
    policy = untrained(tiny(env={"name": Switches}))
    run, obs = in_onnx(policy_step(policy, KEY))[0], np.array([[0], [2**32], [2**40]])
    for mask in ([2, 2, 2], [0, 1, 2], [1, 0, 0]):
        masks = np.array([mask] * 3, np.int8)
        actions = run({"observation": obs, "action_mask": masks})["action"]
        np.testing.assert_array_equal(actions, policy(obs, action_mask=masks))
        np.testing.assert_array_equal(actions[masks < 2], masks[masks < 2])


def test_every_noise_from_0_to_1_gives_a_finite_draw():
    step = Exportable(
        lambda given: {"action": given["mean"] + jax.random.normal(KEY, (1,))}, {"mean": np.zeros(1, "f")}
    )
    noise = np.array([[0], [0.5], [0.9], [1 - 2**-24], [1]], np.float32)
    session = onnxruntime.InferenceSession(converted(step)[0].SerializeToString())
    found = session.run(None, {"mean": 0 * noise, "noise": noise})[0]
    np.testing.assert_allclose(found[:, 0], [-5.42, 0, 1.28, 5.25, 5.25], atol=0.05)


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: x[[0] * len(x)],  # every row gets the first's answer
        lambda x: x + np.float32([0, 0.01]),  # a small entry is wrong, beside a large one
        lambda x: x * np.float32([1.0001, 1]),  # a large one has lost digits
    ],
)
def test_a_file_that_differs_is_refused(monkeypatch, damage):
    step = Exportable(lambda given: {"action": given["x"] + np.float32([1e6, 0])}, {"x": np.zeros(2, "f")})
    converted(step)
    sound = onnx_files._in_onnx_runtime
    monkeypatch.setattr(onnx_files, "_in_onnx_runtime", lambda *given: map(damage, sound(*given)))
    with pytest.raises(InputError, match="action differs"):
        converted(step)


def test_a_planner_is_refused():
    with zipfile.ZipFile(Path(__file__).parents[1] / "stored" / "perfect-mcts.zip") as files:
        files.extractall()
    with pytest.raises(InputError, match="planner"):
        worldmodel.export("whole", "policy.onnx")
    with pytest.raises(InputError, match="no learned model"):
        worldmodel.export("whole", "model.onnx", part="model")
