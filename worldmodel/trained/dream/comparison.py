"""The open loop, step by step: its errors by horizon, and one episode to draw."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from worldmodel.agents.contract import AgentState
from worldmodel.datasets.recording import steps_into_episode
from worldmodel.loop.acting import Script, record_windows
from worldmodel.loop.build import Setup
from worldmodel.loop.tasks import is_binary
from worldmodel.maths.pytrees import Params
from worldmodel.models.open_loop import predict
from worldmodel.replay.offline import windows_around
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows
from worldmodel.runtime.signals import guarded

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


def real_windows(
    setup: Setup,
    agent: AgentState,
    key: Array,
    count: int,
    context: int,
    steps: int,
    rows: Transition | None,
    explore: bool = False,
    script: Script | None = None,
) -> Transition:
    """[count, context + steps, ...]: played, or drawn from a file's `rows` with their context within one episode."""
    if rows is None:
        with guarded(setup.eval_task):
            envs = setup.eval_task.batch(count)
            return record_windows(setup.agent, agent, envs, key, context + steps, explore, script)
    ages = steps_into_episode(np.asarray(rows.terminated | rows.truncated))
    starts = jax.random.choice(key, np.flatnonzero(ages >= min(context, ages.max() // 2)), (count,))
    return windows_around(jax.tree.map(jnp.asarray, rows), starts, context, steps)


def compare(
    setup: Setup, params: Params, windows: Transition, context: int, key: Array
) -> tuple[dict[str, list], Episode]:
    """A list over the horizons for each measure, as far as any episode lasted; and the longest episode."""
    model, (episodes, length) = setup.agent.model, windows.reward.shape

    def run(params: Params, windows: Transition, key: Array) -> Any:
        observe_key, imagine_key, after_key = jax.random.split(key, 3)
        seen = predict(model, params, windows, context, SAMPLES, imagine_key)
        rows = as_rows(model.observe_windows(params, windows, observe_key))
        reconstructed = model.decode(params, model.features_after(params, rows, after_key))
        reconstructed = reconstructed.reshape(episodes, length, -1)
        errors = seen.errors() | {
            "ensemble_error": seen.obs_error(seen.obs.mean(axis=1, keepdims=True)),
            "reconstruction_error": seen.obs_error(reconstructed[:, context:].swapaxes(0, 1)[:, None]),
        }
        if model.has_latents:
            truth = seen.real.next_obs
            target = model.prepared_obs(params, jax.lax.collapse(truth, 0, 2)).reshape(truth.shape)[:, None]
            loss = model.decoder.loss(params["decoder"], seen.features, target).mean(axis=1)
            errors["decoder_loss"] = jnp.where(seen.predictable, loss, jnp.nan)
        if seen.disagreement is not None:
            errors["spread"] = jnp.where(seen.predictable, seen.obs.var(axis=1, ddof=1).mean(axis=-1), jnp.nan)
            errors["disagreement"] = jnp.where(seen.running, seen.disagreement.mean(axis=1), jnp.nan)
        return windows._replace(extras=None), reconstructed, seen._replace(features=None), errors

    windows, reconstructed, seen, errors = jax.device_get(jax.jit(run)(params, windows, key))
    reached = int(seen.running.any(axis=1).sum())
    running, predictable = seen.running[:reached], seen.predictable[:reached]
    table = {"horizon": list(range(1, reached + 1)), "count": running.sum(axis=1).tolist()}
    table["obs_count"] = predictable.sum(axis=1).tolist()
    table |= {name: np.ma.masked_invalid(error[:reached]).mean(axis=1).tolist() for name, error in errors.items()}
    if is_binary(windows.next_obs):
        imagined, real = seen.obs[:reached] > 0.5, seen.real.next_obs[:reached, None] > 0.5
        table |= _set_cells(imagined, real, predictable) | _exact_frames(imagined, real, predictable)

    chosen, end = _worth_drawing(seen.real.next_obs[:reached], running), context + reached
    earlier_ends = np.flatnonzero((windows.terminated | windows.truncated)[chosen, :context])
    start = int(earlier_ends.max(initial=-1)) + 1
    observed = np.repeat(reconstructed[None, chosen, start:context], SAMPLES, axis=0)
    imagined = np.concatenate([observed, seen.obs[:reached, :, chosen].swapaxes(0, 1)], axis=1)
    newest = setup.task.frames.newest if setup.task.frames else np.asarray
    return table, Episode(
        observed=context - start,
        actions=setup.task.actions.numbers(windows.action[chosen, start:end]),
        real=newest(windows.next_obs[chosen, start:end]),
        imagined=newest(imagined.reshape(SAMPLES, end - start, *setup.task.obs_spec.shape)),
        rewards=windows.reward[chosen, start:end],
        imagined_rewards=seen.rewards[:reached, :, chosen].T,
        disagreement=None if seen.disagreement is None else seen.disagreement[:reached, :, chosen].T,
    )


def _worth_drawing(real: np.ndarray, running: np.ndarray) -> int:
    """Of the longest episodes, the one that changes most, however well it was imagined. [H, E, O] and [H, E]."""
    change = np.abs(np.diff(real.astype(np.float32), axis=0)).sum(axis=2).sum(axis=0, where=running[1:])
    return int(np.lexsort((-change, -running.sum(axis=0)))[0])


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
