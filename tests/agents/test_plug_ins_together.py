"""Each kind of plug-in beside each learner, and models whose state is more than their features."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import plugged
import pytest
from helpers import tiny, untrained
from probes import Rain

import worldmodel
from worldmodel import InputError, extend
from worldmodel.config.loading.plan import make_plan
from worldmodel.experiment.experiment import loop_for
from worldmodel.loop.build import build
from worldmodel.trained.dream.model import WorldModel
from worldmodel.trained.exporting.onnx_files import converted
from worldmodel.trained.exporting.steps import model_step

KEY = jax.random.key(0)
LEARNERS = {"dqn": extend.DQN, "sac": extend.SAC, "actor_critic": extend.ActorCritic}


def mine(base):
    return type("Mine", (base,), {})


class Tokens(extend.TrainedModel):
    """Its state is the last four observations [B, 4, O], and its features are their mean. Each step adds 1."""

    def init(self, key):
        return {"unused": jnp.zeros(1)}

    def initial_carry(self, num_envs):
        return jnp.zeros((num_envs, 4, self.obs_size))

    def observe(self, params, carry, timestep, key):
        obs = self.encode(params, timestep.obs, key)[:, None]
        carry = jnp.where(timestep.first[:, None, None], obs, jnp.concatenate([carry[:, 1:], obs], axis=1))
        return carry, self.features(carry)

    def starts(self, params, rows, key):
        return jnp.repeat(self.encode(params, rows.obs, key)[:, None], 4, axis=1)

    def features(self, state):
        return state.mean(axis=-2)

    def step(self, params, state, action, key):
        return jnp.concatenate([state[:, 1:], state[:, -1:] + 1], axis=1)

    def outcomes(self, params, states, actions, next_states):
        return next_states[..., -1, 0], jnp.ones(states.shape[:-2])

    def loss(self, params, hyper, rows, key):
        return params["unused"].sum(), {}


class Presenting(Tokens):
    """Its state is a dict, and so not its carry."""

    def present_state(self, carry, features, timestep):
        return {"tokens": carry, "age": jnp.zeros(len(carry), jnp.int32)}

    def starts(self, params, rows, key):
        return self.present_state(super().starts(params, rows, key), None, None)

    def features(self, state):
        return super().features(state["tokens"] if isinstance(state, dict) else state)

    def step(self, params, state, action, key):
        return {"tokens": super().step(params, state["tokens"], action, key), "age": state["age"] + 1}

    def outcomes(self, params, states, actions, next_states):
        return super().outcomes(params, states["tokens"], actions, next_states["tokens"])


class Forgetting(Tokens):
    """It has no carry, so only `starts` makes its state."""

    initial_carry, observe = extend.TrainedModel.initial_carry, extend.TrainedModel.observe


class Greedy(extend.Planner):
    def act(self, world, hyper, state, memory, key, explore):
        rollout = world.play(state, 2, key)
        return world.returns(rollout), rollout.actions[0]

    def initial_memory(self, num_envs):
        return jnp.zeros(num_envs)


PLUG_INS = {
    "a model of its own": ("ensemble", {"agent__model": {"kind": Tokens}}),
    "an ensemble": ("ensemble", {"agent__model__kind": mine(extend.Ensemble)}),
    "an rssm": ("rssm", {"agent__model__kind": mine(extend.RSSM)}),
    "a learner": ("observation", {}),
    "a learner's network": ("categorical", {"agent__learner__network__kind": plugged.Gated}),
    "a model's network": ("ensemble", {"agent__model__network__kind": plugged.Gated}),
    "an extra loss": ("observation", {"agent__model__extra_losses": {"same": {"kind": plugged.Consistency}}}),
    "a planner": ("ensemble", {"agent__planner__kind": Greedy}),
    "beside the grid model": ("grid", {"agent__learner__network__kind": plugged.Gated}),
    "beside a history": ("ensemble", {"agent__learner__network__kind": plugged.Gated, "agent__model__history": 2}),
}


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("kind", PLUG_INS)
def test_each_kind_of_plug_in_passes_its_checks_and_updates_beside_each_learner(kind, learner):
    model, changes = PLUG_INS[kind]
    env = {"name": Rain, "continuous": learner == "sac"}
    config = tiny(
        model, env, agent__learner__kind=mine(LEARNERS[learner]) if kind == "a learner" else learner, **changes
    )
    if kind == "a model of its own":
        config["agent"]["model"] = {"kind": Tokens}
    if kind == "beside a history":
        np.savez("data.npz", **worldmodel.collect({"env": env}, 20, random=True))
        config["dataset"] = {"path": "data.npz"}
    loop = loop_for(build(make_plan(config).points[0].config))
    assert {"q_loss", "critic_loss"} & set(loop.metric_names), "an update was traced"


def test_a_subclass_of_the_ensemble_cannot_ignore_its_history():
    np.savez("data.npz", **worldmodel.collect(tiny(), 20, random=True))
    config = tiny("ensemble", agent__model={"kind": mine(extend.Ensemble), "history": 2}, dataset={"path": "data.npz"})
    with pytest.raises(InputError, match="history: has no effect"):
        worldmodel.train(config)


def with_model(kind):
    config = tiny(env={"name": "probes:Drift"})
    return untrained(config | {"agent": config["agent"] | {"model": {"kind": kind}}})


@pytest.mark.parametrize(
    ("kind", "tokens"), [(Tokens, [1, 1, 1, 5]), (Presenting, [1, 1, 1, 5]), (Forgetting, [5] * 4)]
)
def test_a_stored_model_keeps_all_of_its_state(kind, tokens):
    policy = with_model(kind)
    model = WorldModel(policy)
    state = model.encode([5.0], model.encode([1.0]), 0)
    dream = model.imagine(state, [0, 0])
    means = [np.mean([*tokens[1:], 6]), np.mean([*tokens[2:], 6, 7])]
    assert (dream.rewards.tolist(), model.decode(dream.states)[:, 0].tolist()) == ([6, 7], means)

    session = onnxruntime.InferenceSession(converted(model_step(policy, KEY))[0].SerializeToString())
    given = {x.name: np.zeros((1, *x.shape[1:]), "f" if "float" in x.type else "i") for x in session.get_inputs()}
    for obs in (1.0, 5.0):
        found = session.run(None, given | {"observation": [[obs]]})
        given |= {"memory": found[-1]} if "memory" in given else {}
    assert found[0].item() == means[0]


def test_an_imagined_state_lacks_a_memory_that_is_not_the_state():
    model = WorldModel(with_model(Presenting))
    with pytest.raises(InputError, match="must come from encode"):
        model.encode([1.0], model.imagine(model.encode([1.0]), [0]).states[0], 0)
