"""Imagining what really happened next: a model watches a few steps, then is given only the actions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from worldmodel.agents.contract import Agent, AgentState
from worldmodel.datasets.recording import steps_into_episode
from worldmodel.learners.contract import legal_actions
from worldmodel.loop.acting import begin_episodes, copies_for
from worldmodel.loop.build import Setup
from worldmodel.loop.playback import Script, play
from worldmodel.maths.pytrees import Metrics, Params, indexed, without_first
from worldmodel.maths.returns import survival_weights
from worldmodel.models.contract import ImaginingModel, Rollout
from worldmodel.networks.one_hot import Features
from worldmodel.replay.folds import windows_around
from worldmodel.replay.ring import Transition

CONTEXT, HORIZON = 5, 15


class OpenLoop(NamedTuple):
    """H steps of E episodes, each imagined S times. Observations are flat."""

    real: Transition  # [H, E, ...]
    running: Array  # [H, E]: false past the episode's end
    predictable: Array  # [H, E]: running, and not a terminal observation that this kind of model never learns
    imagined: Rollout  # [H, S, E, ...]; its features are those after each step
    decoded: Array  # [H, S, E, O]

    def errors(self) -> Metrics:
        """Each [H, E], and NaN where it does not count."""
        real, imagined = self.real, self.imagined
        outcomes = {
            "reward_error": jnp.abs(imagined.rewards - real.reward[:, None]).mean(axis=1),
            "continuation_error": jnp.square(imagined.continuations - ~real.terminated[:, None]).mean(axis=1),
        }
        observations = {"obs_error": self.obs_error(self.decoded), "repeat_error": self.obs_error(real.obs[:1, None])}
        return observations | {name: jnp.where(self.running, error, jnp.nan) for name, error in outcomes.items()}

    def obs_error(self, guesses: Array) -> Array:
        """Squared, and averaged over the samples and entries of `guesses` [H, S, E, O]."""
        error = jnp.square(guesses - self.real.next_obs[:, None]).mean(axis=(1, 3))
        return jnp.where(self.predictable, error, jnp.nan)


def record_windows(
    setup: Setup, agent: AgentState, key: Array, count: int, steps: int, explore: bool, script: Script | None = None
) -> Transition:
    """Windows [count, steps, ...] of play in fresh environments, which restart when they end."""
    envs, (reset_key, play_key) = setup.eval_task.batch(count), jax.random.split(key)
    episodes = begin_episodes(setup.agent, envs, reset_key)
    episodes, (rows, _, _) = play(setup.agent, agent, envs, episodes, play_key, steps, explore, script)
    envs.release(episodes.simulator)
    return jax.tree.map(lambda x: x.swapaxes(0, 1), rows)


def draw_windows(rows: Transition, key: Array, count: int, context: int, steps: int) -> Transition:
    """As `record_windows`, from a dataset's rows [N, ...]. Where it can, each has its context within its episode."""
    ages = steps_into_episode(np.asarray(rows.terminated | rows.truncated))
    starts = jax.random.choice(key, np.flatnonzero(ages >= min(context, ages.max() // 2)), (count,))
    return windows_around(jax.tree.map(jnp.asarray, rows), starts, context, steps - context)


def open_loop(
    model: ImaginingModel, params: Params, observed: Transition, context: int, samples: int, key: Array
) -> OpenLoop:
    """Imagine the last H steps of observed windows [E, context + H, ...], given only their actions."""
    real = jax.tree.map(lambda x: x[:, context:].swapaxes(0, 1), observed)
    horizon, episodes = real.reward.shape
    start_key, imagine_key = jax.random.split(key)
    start_rows = jax.tree.map(lambda x: jnp.concatenate([x[0]] * samples), real)
    actions = jnp.concatenate([real.action] * samples, axis=1)
    imagined = model.imagine(params, model.starts(params, start_rows, start_key), actions, imagine_key)
    imagined = imagined._replace(features=without_first(imagined.features))
    imagined = jax.tree.map(lambda x: x.reshape(horizon, samples, episodes, *x.shape[2:]), imagined)

    obs, next_obs = (x.reshape(horizon, episodes, -1).astype(jnp.float32) for x in (real.obs, real.next_obs))
    running = survival_weights(1.0 - (real.terminated | real.truncated)) > 0
    predictable = running & (~real.terminated | model.knows_terminal_obs)
    return OpenLoop(
        real._replace(obs=obs, next_obs=next_obs),
        running,
        predictable,
        imagined,
        model.decode(params, imagined.features),
    )


def model_errors(setup: Setup, model: ImaginingModel, agent: AgentState, key: Array) -> Metrics:
    """What training logs: the open loop's errors, averaged over its steps."""
    play_key, observe_key, imagine_key = jax.random.split(key, 3)
    params = agent.params["model"]
    count = copies_for(setup.eval_task, setup.config.eval.episodes)
    windows = record_windows(setup, agent, play_key, count, CONTEXT + HORIZON, explore=True)
    observed = model.observe_windows(params, windows, observe_key)
    seen = open_loop(model, params, observed, CONTEXT, 1, imagine_key)
    errors = seen.errors()
    means = {f"open_loop_{name}": jnp.nanmean(error) for name, error in errors.items()}
    means |= {f"one_step_{name}": jnp.nanmean(errors[name][0]) for name in ("obs_error", "repeat_error")}
    if hasattr(setup.agent.learner, "act"):
        means |= _policy_rewards(setup.agent, model, agent, observed, seen, jax.random.fold_in(key, 3))
    return means


def _policy_rewards(
    owner: Agent, model: ImaginingModel, agent: AgentState, observed: Transition, seen: OpenLoop, key: Array
) -> Metrics:
    """What the policy earns from the same starts, in imagination and in reality, each for every real step."""
    (params, hyper, _), (start_key, rollout_key) = agent, jax.random.split(key)

    def policy(key: Array, features: Features) -> Array:
        mask = owner.legality(params, features) if owner.legality else None
        return legal_actions(owner.learner, params["learner"], hyper.get("learner", {}), features, key, True, mask)

    starts = model.starts(params["model"], indexed(observed, np.s_[:, CONTEXT]), start_key)
    rollout = model.rollout(params["model"], starts, policy, HORIZON, rollout_key)
    weights = survival_weights(rollout.continuations * ~seen.real.truncated)  # no model knows the time limit
    totals = {"imagined": weights * rollout.rewards, "real": jnp.where(seen.running, seen.real.reward, 0)}
    return {f"policy_reward_{name}": rewards.sum() / seen.running.sum() for name, rewards in totals.items()}
