"""The `sac` learner's gradient through a model, on a linear-quadratic problem whose answers are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import agent_of, thorough_but, tiny
from jax.interpreters.partial_eval import dce_jaxpr
from probes import Line
from scipy.linalg import solve_discrete_are

from environments import Box, Step
from worldmodel import InputError, extend
from worldmodel.experiment.experiment import Experiment
from worldmodel.replay.replay import Batches
from worldmodel.replay.ring import blank_rows

KEY = jax.random.key(0)
A, B, COST, GAMMA, BOUND, HORIZON = 0.9, 0.5, 0.3, 0.95, 20.0, 4  # x′ = Ax + Bu, which pays −x² − COST·u²
STARTS = jnp.tile(jnp.array([[1.0], [-2.0]]), (2000, 1))  # many, so that the policy's least noise cancels
SQUARES = 2.5  # the mean of their squares


class Plant:
    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Box(-BOUND, BOUND, (1,))

    def reset(self, key):
        return (), jnp.ones(1)

    def step(self, key, state, action):
        return Step((), jnp.ones(1), 0.0, False)


class Linear(extend.ImaginingModel):
    class Options(extend.Options):
        trust: float = 1.0
        continuation: float = 1.0

    def step(self, params, state, action, key):
        return A * state + B * action

    def outcomes(self, params, states, actions, next_states):
        rewards = -(states**2 + COST * actions**2)[..., 0]
        return rewards, jnp.full_like(rewards, self.options.continuation)

    def imagine_step(self, params, hyper, state, action, key):
        step = super().imagine_step(params, hyper, state, action, key)
        return step._replace(extras={"trusted": jnp.full_like(step.reward, self.options.trust)})


def cost_to_go(gain, gamma=GAMMA):
    """P, for which the policy u = gain · x has the value −Px²."""
    return (1 + COST * gain**2) / (1 - gamma * (A + B * gain) ** 2)


def imagined(gain, critic, rollout_lambda=1.0, **model):
    """The slope of the actor's objective in its gain, and the critics' rows."""
    learner = {"kind": "sac", "through_model": True, "gamma": GAMMA, "rollout_lambda": rollout_lambda}
    learner |= {"normalize_data": False, "network": {"hidden_layers": 0}}
    config = tiny(env={"name": Plant}, agent__horizon=HORIZON)
    agent, state = agent_of(
        config | {"agent": config["agent"] | {"model": {"kind": Linear, **model}, "learner": learner}}
    )
    agent.learner.critics = lambda _, x, u: critic(x[:, 0], BOUND * u[:, 0])[None]

    def objective(gain):
        actor = {"linear": {"w": jnp.array([[gain / BOUND, 0]]), "b": jnp.array([0.0, -30])}}
        params = {"actor": actor, "critic": {}}

        def imagine(policy, key):
            return agent.imagination(state).rollout(STARTS, HORIZON, policy, key)

        loss, (_, rows) = agent.learner.imagined_loss(params, {}, state.hyper["learner"], imagine, KEY)
        return -loss, rows

    return jax.jit(jax.grad(objective, has_aux=True))(gain)


def true_critic(gain, gamma=GAMMA):
    return lambda x, u: -(x**2 + COST * u**2) - gamma * cost_to_go(gain, gamma) * (A * x + B * u) ** 2


def test_with_critics_that_know_nothing_the_gradient_is_that_of_the_imagined_rewards():
    def rewards(gain):
        return -SQUARES * (1 + COST * gain**2) * sum((GAMMA * (A + B * gain) ** 2) ** t for t in range(HORIZON))

    slope, _ = imagined(-0.3, lambda x, u: 0 * x)
    assert slope == pytest.approx((rewards(-0.2999) - rewards(-0.3001)) / 0.0002, rel=0.005)


@pytest.mark.parametrize(
    ("rollout_lambda", "trust", "continuation"), [(1, 1, 1), (0.5, 1, 1), (0.8, 0.5, 1), (1, 0, 1), (1, 1, 0.7)]
)
def test_with_true_critics_it_is_the_policy_gradient_of_the_steps_that_are_trusted(rollout_lambda, trust, continuation):
    gain, gamma = -0.3, GAMMA * continuation
    closed_loop, cost = A + B * gain, cost_to_go(gain, gamma)
    of_one_step = -2 * SQUARES * (COST * gain + gamma * cost * B * closed_loop)
    visits = sum((rollout_lambda * trust * gamma * closed_loop**2) ** t for t in range(HORIZON + 1))
    slope, rows = imagined(gain, true_critic(gain, gamma), rollout_lambda, trust=trust, continuation=continuation)
    assert slope == pytest.approx(of_one_step * visits, rel=0.005)
    assert rows.targets.mean() == pytest.approx(-cost * SQUARES, rel=0.005)
    np.testing.assert_array_equal(rows.inputs, STARTS)
    np.testing.assert_allclose(rows.weights, trust)


def test_it_vanishes_at_riccatis_gain():
    cost = solve_discrete_are(GAMMA**0.5 * A, GAMMA**0.5 * B, 1, COST).item()
    best = -GAMMA * A * B * cost / (COST + GAMMA * B**2 * cost)
    below, at, above = (imagined(gain, true_critic(gain))[0] for gain in (best - 0.1, best, best + 0.1))
    assert below > 0.2 and above < -0.2 and abs(at) < 0.02


def through(model, **changes):
    learner = {"kind": "sac", "through_model": True, "real_n_step": 1}
    return tiny(model, {"name": Line}, agent__learner=learner, num_seeds=1, **changes)


def updated(config):
    agent, state = agent_of(config)
    windows = blank_rows(agent.task, 8, agent.options.window_length)
    windows = windows._replace(obs=jax.random.normal(KEY, windows.obs.shape), next_obs=windows.next_obs + 1)
    state = agent.on_rows(state, extend.as_rows(windows))
    return jax.jit(agent.update).trace(state, Batches(windows), 0, KEY), (state, Batches(windows), 0, KEY)


@pytest.mark.parametrize(
    "model", thorough_but(["ensemble", "observation", "gaussian", "categorical", "rssm"], "ensemble")
)
def test_each_of_our_models_passes_a_gradient(model):
    def actor_after(rollout_lambda):
        traced, given = updated(through(model, agent__horizon=2, agent__learner__rollout_lambda=rollout_lambda))
        optimiser = traced.lower().compile()(*given).state.training["learner"].optimisers["actor"]
        return jax.flatten_util.ravel_pytree(optimiser.mu)[0]

    by_critics, by_model = actor_after(0), actor_after(1)
    assert np.isfinite(by_model).all() and not np.allclose(by_critics, by_model, rtol=0.01, atol=0)


def test_one_rollout_serves_the_actor_and_the_critics():
    program = updated(through("ensemble", agent__horizon=7))[0].jaxpr.jaxpr
    needed, _ = dce_jaxpr(program, [True] * len(program.outvars))
    loops = [str(step) for step in needed.eqns if step.primitive.name == "scan" and step.params["length"] == 7]
    assert sum("random_bits" in loop for loop in loops) == 1


def test_with_no_model_it_is_plain_sac():
    def after(switch):
        traced, given = updated(through("replay", agent__learner__through_model=switch))
        return traced.lower().compile()(*given).state.params

    np.testing.assert_equal(*jax.device_get([after(True), after(False)]))


class Opaque(Linear):
    def step(self, params, state, action, key):
        return jax.pure_callback(np.add, state, state, action, vmap_method="sequential")


def test_a_model_that_has_no_gradient_is_refused_with_the_remedy():
    config = through("perfect")
    with pytest.raises(InputError, match=r"agent.model \(.*Opaque\).*set agent.learner.through_model to false"):
        Experiment(config | {"agent": config["agent"] | {"model": {"kind": Opaque}}})
