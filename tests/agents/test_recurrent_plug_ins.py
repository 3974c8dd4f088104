"""A model with a memory, as a plug-in, and the mistakes that are easily made in one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NETWORK, agent_of
from probes import Line

from worldmodel import InputError, extend
from worldmodel.models.heads import weighted_sum
from worldmodel.replay.ring import blank_rows

KEY = jax.random.key(0)


class Summing(extend.RecurrentModel):
    """Its state is the sum of the episode's first entries so far."""

    has_decoder = False

    def init(self, key):
        return {"scale": jnp.ones(())}

    def initial_carry(self, num_envs):
        return jnp.zeros((num_envs, 1))

    def observe(self, params, carry, timestep, key):
        carry = jnp.where(timestep.first[:, None], 0, carry) + timestep.obs[:, :1]
        return carry, carry

    def step(self, params, state, action, key):
        return params["scale"] * state

    def outcomes(self, params, states, actions, next_states):
        return states[..., 0], jnp.ones(states.shape[:-1])

    def loss(self, params, hyper, rows, key):
        return jnp.square(params["scale"] * rows.extras).mean(), {}


class Unobserved(Summing):
    def window_loss(self, params, state, hyper, windows, key):
        return extend.WindowLoss(params["scale"], {}, windows)


class Forgetful(Summing):
    features_after = extend.TrainedModel.features_after


def built(model):
    agent = {"kind": "model_based", "model": {"kind": model}, "learner": {"kind": "sac", "network": NETWORK}}
    return agent_of({"env": {"name": Line}, "agent": agent})


def test_its_states_along_a_window_follow_from_observe_alone():
    agent, state = built(Summing)
    obs = jnp.arange(1.0, 5)[None, :, None] * jnp.ones((1, 1, 2))
    windows = blank_rows(agent.task, 1, 4)._replace(obs=obs, next_obs=obs + 1, truncated=jnp.arange(4)[None] == 1)
    params = state.params["model"]
    rows = extend.as_rows(agent.model.observe_windows(params, windows, KEY))
    np.testing.assert_array_equal(agent.model.starts(params, rows, KEY)[:, 0], [1, 3, 3, 7])
    np.testing.assert_array_equal(agent.model.features_after(params, rows, KEY)[:, 0], [3, 6, 7, 12])


@pytest.mark.parametrize(("model", "method"), [(Unobserved, "window_loss"), (Forgetful, "features_after")])
def test_a_mistake_is_blamed_on_the_models_own_method(model, method):
    with pytest.raises(InputError, match=rf"^agent\.model \(.*{model.__name__}\): {method}\("):
        built(model)


def test_every_loss_counts_in_the_sum_and_other_metrics_do_not():
    terms = {"obs_loss": 1.0, "event_loss": 2.0, "consistency_loss": 5.0, "kl_loss": 7.0, "kl": 100.0}
    assert weighted_sum({"obs_weight": 10.0, "kl_weight": 0.0}, terms) == 10 + 20 + 5 + 7
