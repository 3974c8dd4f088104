"""Rollouts with entries that are given from outside, and with a user's reward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import agent_of, line_data, tiny

from worldmodel import InputError, extend
from worldmodel.replay.samplers import as_windows

KEY = jax.random.key(0)
ACTIONS = jnp.array([0.5, -0.25, 1]).reshape(3, 1, 1)
GIVEN = jnp.array([[jnp.nan, 0.5], [jnp.nan, jnp.nan], [jnp.nan, -0.5]])[:, None]
MODELS = {
    "observation": tiny("observation"),
    "ensemble": tiny("ensemble"),
    "history": tiny("ensemble", agent__model__history=2, dataset={"path": "data.npz"}),
}


def imagining(config):
    """The model, and a function from a scenario to a rollout from one real row, with its observations."""
    np.savez("data.npz", **(data := line_data()))
    config["agent"]["learner"]["kind"] = "sac"
    agent, state = agent_of(config | {"env": {"name": "probes:Line"}})
    names = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    model, rows = agent.model, extend.Transition(*(jnp.asarray(data[name]) for name in names))
    params = jax.jit(model.on_dataset)(state.params["model"], rows)
    params["reward"] = jax.tree.map(lambda x: x + jnp.sin(jnp.arange(x.size)).reshape(x.shape) / 4, params["reward"])

    def imagine(scenario):
        observed = model.observe_windows(params, as_windows(rows, 8), KEY)
        starts = model.starts(params, jax.tree.map(lambda x: x[:1, 2], observed), KEY)
        rollout = model.imagine(params, starts, ACTIONS, KEY, state.hyper["model"], scenario)
        learned = model.outcomes(params, rollout.features[:-1], ACTIONS, rollout.features[1:])
        return rollout, model.decode(params, rollout.features)[:, 0], learned

    return lambda scenario=None: jax.jit(lambda: imagine(scenario))()


@pytest.mark.filterwarnings("ignore:.*data.npz")
@pytest.mark.parametrize("kind", MODELS)
def test_given_entries_replace_the_predicted_ones_and_a_users_reward_the_learned_one(kind):
    imagine = imagining(MODELS[kind])
    _, free, _ = imagine()
    rollout, obs, learned = imagine(extend.Scenario(GIVEN))
    np.testing.assert_allclose(obs[[1, 3], 1], [0.5, -0.5], atol=1e-5)
    np.testing.assert_allclose(obs[:2, 0], free[:2, 0], atol=1e-6)
    assert abs(obs[2, 1] - free[2, 1]) > 1e-3, "the next step goes on from what was given"
    np.testing.assert_allclose((rollout.rewards, rollout.continuations), learned, rtol=1e-4, atol=1e-5)

    def reward(obs, action, next_obs):
        return obs[..., 0] + 10 * action[..., 0] + 100 * next_obs[..., 1]

    rollout, *_ = imagine(extend.Scenario(GIVEN, reward))
    np.testing.assert_allclose(rollout.rewards[:, 0], reward(obs[:-1], ACTIONS[:, 0], obs[1:]), atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*data.npz")
def test_a_model_whose_state_is_not_the_observation_cannot_be_given_entries():
    with pytest.raises(InputError, match="LatentModel needs a method with_given"):
        imagining(tiny("gaussian"))(extend.Scenario(GIVEN))
