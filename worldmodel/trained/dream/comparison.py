"""The open loop, step by step: its errors by horizon, and one episode to draw."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from worldmodel.agents.contract import AgentState
from worldmodel.loop.build import Setup
from worldmodel.loop.grids import is_binary
from worldmodel.loop.open_loop import OpenLoop, draw_windows, open_loop, record_windows
from worldmodel.loop.playback import Script
from worldmodel.maths.pytrees import Params, indexed
from worldmodel.models.ensemble import Ensemble
from worldmodel.models.latent_variables import LatentVariableModel
from worldmodel.networks.one_hot import dense
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows

SAMPLES = 8


class Episode(NamedTuple):
    """T steps, of which the model saw the first `observed`. Entry t is what action t led to.

    Actions are in the environment's units, and of a stack of frames it has the newest.
    """

    observed: int
    actions: np.ndarray  # [T, ...]
    real: np.ndarray  # [T, *obs_shape]
    imagined: np.ndarray  # [S, T, *obs_shape]; reconstructions while it observes
    rewards: np.ndarray  # [T]
    imagined_rewards: np.ndarray  # [S, T − observed]
    disagreement: np.ndarray | None = None  # [S, T − observed], of an ensemble's members


def compare(
    setup: Setup,
    agent: AgentState,
    key: Array,
    episodes: int,
    context: int,
    horizon: int,
    explore: bool,
    script: Script | None,
    rows: Transition | None = None,
) -> tuple[dict[str, list], Episode]:
    """A list over the horizons for each measure, as far as any episode lasted; and the longest episode.

    The real steps are played, or drawn from a file's `rows`.
    """
    model = setup.agent.model

    def run(agent: AgentState, key: Array) -> Any:
        params = agent.params["model"]
        play_key, observe_key, imagine_key, after_key = jax.random.split(key, 4)
        if rows is None:
            windows = record_windows(setup, agent, play_key, episodes, context + horizon, explore, script)
        else:
            windows = draw_windows(rows, play_key, episodes, context, context + horizon)
        windows = model.observe_windows(params, windows, observe_key)
        seen = open_loop(model, params, windows, context, SAMPLES, imagine_key)
        reconstructed = model.decode(params, model.features_after(params, as_rows(windows), after_key))
        reconstructed = reconstructed.reshape(episodes, context + horizon, -1)
        truth = seen.real.next_obs
        errors = seen.errors() | {
            "ensemble_error": seen.obs_error(seen.decoded.mean(axis=1, keepdims=True)),
            "reconstruction_error": seen.obs_error(reconstructed[:, context:].swapaxes(0, 1)[:, None]),
        }
        if isinstance(model, LatentVariableModel):
            target = model.prepared_obs(params, truth.reshape(horizon * episodes, -1)).reshape(truth.shape)[:, None]
            loss = model.decoder.loss(params["decoder"], seen.imagined.features, target).mean(axis=1)
            errors["decoder_loss"] = jnp.where(seen.predictable, loss, jnp.nan)
        disagreement = (
            _disagreement(model, params, indexed(windows, np.s_[:, context]), seen)
            if isinstance(model, Ensemble)
            else None
        )
        if disagreement is not None:
            errors["spread"] = jnp.where(seen.predictable, seen.decoded.var(axis=1, ddof=1).mean(axis=-1), jnp.nan)
            errors["disagreement"] = jnp.where(seen.running, disagreement.mean(axis=1), jnp.nan)
        return windows._replace(extras=None), reconstructed, seen, errors, disagreement

    windows, reconstructed, seen, errors, disagreement = jax.device_get(jax.jit(run)(agent, key))
    reached = int(seen.running.any(axis=1).sum())
    running, predictable = seen.running[:reached], seen.predictable[:reached]
    table = {"horizon": list(range(1, reached + 1)), "count": running.sum(axis=1).tolist()}
    table["obs_count"] = predictable.sum(axis=1).tolist()
    table |= {name: np.ma.masked_invalid(error[:reached]).mean(axis=1).tolist() for name, error in errors.items()}
    if is_binary(windows.next_obs):
        imagined, real = seen.decoded[:reached] > 0.5, seen.real.next_obs[:reached, None] > 0.5
        table |= _set_cells(imagined, real, predictable) | _exact_frames(imagined, real, predictable)

    chosen, end = _worth_drawing(seen.real.next_obs[:reached], running), context + reached
    earlier_ends = np.flatnonzero((windows.terminated | windows.truncated)[chosen, :context])
    start = int(earlier_ends.max(initial=-1)) + 1
    observed = np.broadcast_to(
        reconstructed[chosen, start:context], (SAMPLES, context - start, reconstructed.shape[-1])
    )
    imagined = np.concatenate([observed, seen.decoded[:reached, :, chosen].swapaxes(0, 1)], axis=1)
    newest = setup.task.frames.newest if setup.task.frames else np.asarray
    return table, Episode(
        observed=context - start,
        actions=setup.task.actions.numbers(windows.action[chosen, start:end]),
        real=newest(windows.next_obs[chosen, start:end]),
        imagined=newest(imagined.reshape(SAMPLES, end - start, *setup.task.obs_spec.shape)),
        rewards=windows.reward[chosen, start:end],
        imagined_rewards=seen.imagined.rewards[:reached, :, chosen].T,
        disagreement=None if disagreement is None else disagreement[:reached, :, chosen].T,
    )


def _worth_drawing(real: np.ndarray, running: np.ndarray) -> int:
    """Of the longest episodes, the one that changes most, however well it was imagined. [H, E, O] and [H, E]."""
    change = np.abs(np.diff(real.astype(np.float32), axis=0)).sum(axis=2).sum(axis=0, where=running[1:])
    return int(np.lexsort((-change, -running.sum(axis=0)))[0])


def _disagreement(model: Ensemble, params: Params, starts: Transition, seen: OpenLoop) -> Array:
    """[H, S, E], about each imagined step."""
    states = dense(seen.imagined.features)
    first = jnp.broadcast_to(dense(model.starts(params, starts, jax.random.key(0))), states.shape[1:])
    before = jnp.concatenate([first[None], states[:-1]])
    obs, actions = (jax.lax.collapse(x, 0, 3) for x in (before, seen.imagined.actions))
    return model.disagreement(params, obs, actions).reshape(before.shape[:3])


def _set_cells(imagined: np.ndarray, real: np.ndarray, running: np.ndarray) -> dict[str, list]:
    """An empty frame is mostly right, so count the set cells alone. [H, S, E, O], [H, 1, E, O] and [H, E]."""

    def total(cells: np.ndarray) -> np.ndarray:
        return (np.broadcast_to(cells, imagined.shape) & running[:, None, :, None]).sum(axis=(1, 2, 3))

    hits = total(imagined & real)
    return {
        name: [hit / count if count else None for hit, count in zip(hits.tolist(), total(cells).tolist(), strict=True)]
        for name, cells in (("precision", imagined), ("recall", real))
    }


def _exact_frames(imagined: np.ndarray, real: np.ndarray, running: np.ndarray) -> dict[str, list]:
    """The shares of frames that are right in every entry, and of dreams whose every frame so far was."""
    right, counted = (imagined == real).all(axis=-1), running[:, None]
    so_far = np.logical_and.accumulate(right | ~counted)
    return {
        name: np.ma.masked_array(share.mean(axis=1), ~running).mean(axis=1).tolist()
        for name, share in (("exact_frames", right), ("exact_dreams", so_far))
    }
