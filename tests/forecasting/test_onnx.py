"""Exported policies and models, in ONNX Runtime, against our own."""

import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from helpers import tiny, tiny_soft

import worldmodel
from environments import Box, Discrete, MultiDiscrete, Step
from worldmodel import InputError
from worldmodel.agents.building import hyper_of
from worldmodel.config.loading.plan import make_plan
from worldmodel.dream.model import WorldModel
from worldmodel.exporting.onnx_files import converted
from worldmodel.exporting.steps import model_step, policy_step
from worldmodel.loop.build import build
from worldmodel.trained.policy import Actor, Policy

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
FAMILIES = {
    "dqn, with spaces and masks": tiny(
        "ensemble", {"name": Shop, "frame_stack": 2}, agent__learner__normalize_data=True
    ),
    "dqn on a grid": tiny("grid", agent__learner__anchors=2, agent__window_length=6),
    "dqn on latents": tiny("categorical"),
    "dreamer, from pixels": tiny(
        "rssm", PENDULUM | {"pixels": 32}, agent__learner__kind="actor_critic", agent__model=IMAGE
    ),
    "sac as a learner": tiny("ensemble", PENDULUM, agent__learner={"kind": "sac"}),
    "sac": tiny_soft("sac"),
    "crl": tiny_soft("crl"),
    "td3": tiny_soft("td3", agent__normalize_states=True),
}


def untrained(config):
    """With weights that are all in play."""
    setup, random = build(make_plan(config).points[0].config), np.random.default_rng(0)
    state = jax.eval_shape(setup.agent.init, KEY, hyper_of(setup.config))._replace(
        hyper=hyper_of(setup.config), training=None
    )

    def drawn(path, x):
        values = random.normal(0, 0.3, x.shape)
        return (1 + np.abs(values) if "statistics" in str(path) else values).astype(x.dtype)

    return Policy(Actor(setup), {0: state._replace(params=jax.tree.map_with_path(drawn, state.params))})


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
    "config", [tiny("rssm", PENDULUM, agent__learner__kind="actor_critic"), tiny("ensemble", {"name": Shop})]
)
def test_a_model_imagines_as_ours_does(config):
    policy, quiet = untrained(config), worldmodel.quiet_key()
    model, (run, given, _) = WorldModel(policy), in_onnx(model_step(policy, quiet))
    inputs, own = observations(given, np.random.default_rng(1))
    given["action"] += 1
    steps = 3 if "observed" in given else 1
    ours = model.imagine(model.encode(own, key=quiet), [given["action"][0]] * steps, key=quiet)
    for state, reward in zip(ours.states, ours.rewards, strict=True):
        found = run(given | inputs)
        seen = found.get("next_observation", found.get("next_observation.stock"))[0]
        np.testing.assert_allclose(
            [*seen, found["reward"][0]], [*model.decode(state)[: len(seen)], reward], rtol=1e-4, atol=1e-4
        )
        given |= {"memory": found["next_memory"]} if "memory" in given else {}


def test_a_planner_is_refused():
    with zipfile.ZipFile(Path(__file__).parents[1] / "stored" / "perfect-mcts.zip") as files:
        files.extractall()
    with pytest.raises(InputError, match="planner"):
        worldmodel.export("whole", "policy.onnx")
    with pytest.raises(InputError, match="no learned model"):
        worldmodel.export("whole", "model.onnx", part="model")
