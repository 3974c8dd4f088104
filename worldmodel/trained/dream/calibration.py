"""Whether predicted rewards, endings and values come true, and how much of its latent a model uses."""

from typing import Any

import jax
import numpy as np
from jax import Array

from worldmodel.agents.contract import AgentState
from worldmodel.loop.build import Setup
from worldmodel.maths.pytrees import indexed
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows
from worldmodel.trained.dream.comparison import real_windows

ENVIRONMENTS, MAX_STEPS = 16, 1000
ACTIVE_NATS = 0.01


def calibrate(setup: Setup, state: AgentState, key: Array, rows: Transition | None = None) -> dict[str, Any]:
    """Compare one imagined step with each row of play, or of a file. A posterior would have seen the outcome."""
    agent = setup.agent
    model, steps = agent.model, min(setup.eval_steps if rows is None else len(rows.reward), MAX_STEPS)
    has_values = hasattr(agent.learner, "value") and "gamma" in state.hyper.get("learner", {})

    def predict(state: AgentState, window: Transition, key: Array) -> dict[str, Array]:
        params = state.params["model"]
        observe_key, start_key, imagine_key, belief_key = jax.random.split(key, 4)
        rows = as_rows(model.observe_windows(params, indexed(window, None), observe_key))
        starts = model.starts(params, rows, start_key)
        imagined = model.imagine(params, starts, rows.action[None], imagine_key)
        value = jax.numpy.zeros_like(rows.reward)
        if has_values:
            value = agent.learner.value(state.params["learner"], model.features(starts), rows.action_mask)
        found = {"reward": imagined.rewards[0], "continuation": imagined.continuations[0], "value": value}
        return found | (model.latent_statistics(params, rows, belief_key) if model.has_latents else {})

    play_key, key = jax.random.split(key)
    real = real_windows(setup, state, play_key, ENVIRONMENTS, 0, steps, rows)
    predict_each = jax.jit(lambda state, *given: jax.lax.map(lambda x: predict(state, *x), given))
    real, predicted = jax.device_get((real, predict_each(state, real, jax.random.split(key, ENVIRONMENTS))))
    returns = np.full(real.reward.shape, np.nan)
    if has_values:
        returns = returns_of_terminated_episodes(real, float(state.hyper["learner"]["gamma"]))
    report = {"calibration": calibration_of(real, predicted, returns)}
    if "kl" in predicted:
        report["latents"] = latent_usage(predicted, state.hyper.get("model", {}).get("free_nats"))
    return report


def calibration_of(real: Transition, predicted: dict[str, Any], returns: np.ndarray) -> dict[str, Any]:
    """All arrays are [E, T]."""
    chance, continued, known = predicted["continuation"], ~real.terminated, np.isfinite(returns)
    signs = {"negative": real.reward < 0, "zero": real.reward == 0, "positive": real.reward > 0}
    tenths = np.minimum((chance * 10).astype(int), 9)
    edges: Any = np.unique(np.percentile(predicted["value"][known], range(10, 100, 10))) if known.any() else []
    deciles = np.where(known, np.digitize(predicted["value"], edges), -1)
    groups = {
        "reward": _means(predicted["reward"], real.reward, signs),
        "continuation": _means(chance, continued, {"continued": continued, "terminated": ~continued}),
        "continuation_bins": _means(chance, continued, {f"{i / 10}-{(i + 1) / 10}": tenths == i for i in range(10)}),
        "value": _means(predicted["value"], returns, {"terminated episodes": known}),
        "value_bins": _means(predicted["value"], returns, {f"decile {i + 1}": deciles == i for i in range(10)}),
    }
    return {name: group for name, group in groups.items() if group}


def returns_of_terminated_episodes(rows: Transition, gamma: float) -> np.ndarray:
    """Discounted, [E, T]; NaN where an episode was cut off, as its return is then unknown."""
    returns, following = np.zeros(rows.reward.shape), np.full(len(rows.reward), np.nan)
    for t in reversed(range(rows.reward.shape[1])):
        following = np.where(rows.terminated[:, t], 0, np.where(rows.truncated[:, t], np.nan, following))
        returns[:, t] = following = rows.reward[:, t] + gamma * following
    return returns


def latent_usage(predicted: dict[str, Any], free_nats: Any) -> dict[str, Any]:
    """Summarise each state's KLs and entropies [E, T, N], and its probabilities [E, T, N, C] if it has classes."""
    per_variable, per_state = predicted["kl"].mean(axis=(0, 1)), predicted["kl"].sum(axis=-1)
    usage = {
        "count": per_state.size,
        "kl": float(per_state.mean()),
        "kl_per_variable": per_variable.tolist(),
        "active_share": float((per_variable > ACTIVE_NATS).mean()),
        **{name: float(predicted[name].sum(axis=-1).mean()) for name in ("prior_entropy", "posterior_entropy")},
    }
    if free_nats is not None:
        usage["share_under_free_nats"] = float((per_state < free_nats).mean())
    if "probabilities" in predicted:
        mean = predicted["probabilities"].mean(axis=(0, 1))
        usage["perplexity"] = np.exp(-(mean * np.log(np.maximum(mean, 1e-30))).sum(axis=-1)).tolist()
    return usage


def _means(predicted: np.ndarray, real: Any, groups: dict[str, Any]) -> dict[str, dict[str, float]]:
    return {
        name: {
            "count": int(where.sum()),
            "predicted": float(predicted[where].mean()),
            "real": float(real[where].mean()),
        }
        for name, where in groups.items()
        if where.any()
    }
