"""What training logs of a learned model: its open-loop errors on fresh play."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from worldmodel.agents.contract import Agent, AgentState
from worldmodel.loop.acting import copies_for, record_windows
from worldmodel.loop.build import Setup
from worldmodel.maths.pytrees import Metrics, indexed
from worldmodel.maths.returns import survival_weights
from worldmodel.models.open_loop import Prediction, predict
from worldmodel.replay.ring import Transition

CONTEXT, HORIZON = 5, 15


def model_errors(setup: Setup, state: AgentState, key: Array) -> Metrics:
    play_key, key = jax.random.split(key)
    envs = setup.eval_task.batch(copies_for(setup.eval_task, setup.config.eval.episodes))
    windows = record_windows(setup.agent, state, envs, play_key, CONTEXT + HORIZON, explore=True)
    return envs.compiled(_mean_errors, setup.agent)(state, windows, key)


def _mean_errors(agent: Agent, state: AgentState, windows: Transition, key: Array) -> Metrics:
    prediction_key, policy_key = jax.random.split(key)
    prediction = predict(agent.model, state.params["model"], windows, CONTEXT, key=prediction_key)
    errors = prediction.errors()
    means = {f"open_loop_{name}": jnp.nanmean(error) for name, error in errors.items()}
    if agent.model.has_decoder:
        means |= {f"one_step_{name}": jnp.nanmean(errors[name][0]) for name in ("obs_error", "repeat_error")}
    return means | _policy_rewards(agent, state, windows, prediction, policy_key)


def _policy_rewards(agent: Agent, state: AgentState, windows: Transition, seen: Prediction, key: Array) -> Metrics:
    """What the policy earns from the same starts, in imagination and in reality, each for every real step."""
    if (world := agent.imagination(state)) is None:
        return {}
    params, (observe_key, start_key, rollout_key) = state.params["model"], jax.random.split(key, 3)
    observed = agent.model.observe_windows(params, indexed(windows, np.s_[:, : CONTEXT + 1]), observe_key)
    starts = agent.model.starts(params, indexed(observed, np.s_[:, -1]), start_key)
    rollout = agent.model.rollout(params, starts, world.policy, HORIZON, rollout_key)  # without any bonus
    weights = survival_weights(rollout.continuations * ~seen.real.truncated)  # no model knows the time limit
    totals = {"imagined": weights * rollout.rewards, "real": jnp.where(seen.running, seen.real.reward, 0)}
    return {f"policy_reward_{name}": rewards.sum() / seen.running.sum() for name, rewards in totals.items()}
