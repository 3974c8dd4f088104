"""What a model expects under given actions, with no noise. Windows [B, C + T, ...] have C rows before the start."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from worldmodel.maths.medians import quiet_key
from worldmodel.maths.pytrees import Params, State, indexed
from worldmodel.models.contract import ImaginingModel, TimeStep
from worldmodel.models.history import HistoryEnsemble
from worldmodel.models.states import observed_state
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows, as_windows, episode_starts

CONTEXT = 19  # so that 20 observations are seen


def members_of(model: ImaginingModel) -> int:
    """Those that forecast, and are checked, each by itself."""
    return model.options.members if isinstance(model, HistoryEnsemble) else 1


def context_of(model: ImaginingModel) -> int:
    return max(CONTEXT, model.rows - 1) if isinstance(model, HistoryEnsemble) else CONTEXT


def forecast(model: ImaginingModel, params: Params, windows: Transition) -> Array:
    """[B, T, O]: the observation after each action."""

    def advance(state: State, action: Array) -> tuple[State, Array]:
        state = model.expected_step(params, state, action, quiet_key())
        return state, model.decode(params, model.features(state))

    actions = windows.action[:, context_of(model) :].swapaxes(0, 1)
    return jax.lax.scan(advance, _start(model, params, windows), actions)[1].swapaxes(0, 1)


def one_step_forecasts(model: ImaginingModel, params: Params, windows: Transition) -> Array:
    """[B, T, O]: each from the rows before it, in which it has filled in what `next_obs` leaves NaN."""
    context, key = context_of(model), quiet_key()
    rows = indexed(windows, np.s_[:, context:])

    observe = partial(observed_state, model, params, key=key)

    def advance(before: tuple[Any, State], row: tuple[Array, Array]) -> tuple[tuple[Any, State], Array]:
        action, reading = row
        expected = model.decode(params, model.features(model.expected_step(params, before[1], action, key)))
        obs = jnp.where(jnp.isnan(reading), expected, reading)
        return observe(before[0], TimeStep(obs, action, jnp.zeros(len(obs), bool))), expected

    seen = TimeStep(windows.obs, jnp.roll(windows.action, 1, axis=1), episode_starts(windows))
    carry = model.initial_carry(len(windows.reward))
    carry, states = jax.lax.scan(observe, carry, jax.tree.map(lambda x: x[:, : context + 1].swapaxes(0, 1), seen))
    steps = rows.action.swapaxes(0, 1), rows.next_obs.swapaxes(0, 1)
    return jax.lax.scan(advance, (carry, indexed(states, -1)), steps)[1].swapaxes(0, 1)


def member_forecasts(model: ImaginingModel, params: Params, windows: Transition) -> Array:
    """[M, B, T, O]: each member's own, on its own windows [M, B, C + T, ...]."""
    if not isinstance(model, HistoryEnsemble):
        return forecast(model, params, indexed(windows, 0))[None]
    starts = as_windows(_start(model, params, as_rows(windows)), members_of(model))
    return model.decode(params, model.member_paths(params, starts, windows.action[:, :, context_of(model) :]))  # type: ignore[arg-type]


def outcomes(model: ImaginingModel, windows: Transition) -> tuple[Array, Array]:
    """What really followed [B, T, O], and whether that was still the start's episode [B, T]."""
    ahead = jax.tree.map(jnp.asarray, indexed(windows, np.s_[:, context_of(model) :]))
    real = ahead.next_obs.reshape(*ahead.reward.shape, -1).astype(jnp.float32)
    return real, jnp.cumsum(episode_starts(ahead), axis=1) == 1


def _start(model: ImaginingModel, params: Params, windows: Transition) -> State:
    observed = model.observe_windows(params, indexed(windows, np.s_[:, : context_of(model) + 1]), quiet_key())
    return model.starts(params, indexed(observed, np.s_[:, -1]), quiet_key())
