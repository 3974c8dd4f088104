"""Open-loop prediction: a model watches the first rows of real windows, and is then given only their actions.

Windows are [B, C + H, ...], with C rows of context. S counts the samples of each, and M an ensemble's members.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from worldmodel.maths.distributions import quiet_key
from worldmodel.maths.pytrees import Metrics, Params, State, by_time, indexed
from worldmodel.models.contract import ImaginingModel, TimeStep, TrainedModel
from worldmodel.models.states import observed_state
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows, as_windows, in_first_episode

FORECAST_CONTEXT = 19  # so that 20 observations are seen


class Prediction(NamedTuple):
    """Entry t is what action t leads to. Observations are flat."""

    real: Transition  # [H, B, ...]
    running: Array  # [H, B]: false past the episode's end
    predictable: Array  # [H, B]: running, and not a terminal observation that this kind of model never learns
    features: Any  # [H, S, B, F]
    obs: Any  # [H, S, B, O]; None if the model has no decoder
    rewards: Any  # [H, S, B]
    continuations: Array
    disagreement: Any  # of an ensemble's members

    def errors(self) -> Metrics:
        """Each [H, B], and NaN where it does not count."""
        found = {
            "reward_error": jnp.abs(self.rewards - self.real.reward[:, None]).mean(axis=1),
            "continuation_error": jnp.square(self.continuations - ~self.real.terminated[:, None]).mean(axis=1),
        }
        found = {name: jnp.where(self.running, error, jnp.nan) for name, error in found.items()}
        if self.obs is None:
            return found
        return {"obs_error": self.obs_error(self.obs), "repeat_error": self.obs_error(self.real.obs[:1, None])} | found

    def obs_error(self, guesses: Array) -> Array:
        """Squared, and averaged over the samples and entries of `guesses` [H, S, B, O]."""
        error = jnp.square(guesses - self.real.next_obs[:, None]).mean(axis=(1, 3))
        return jnp.where(self.predictable, error, jnp.nan)


def predict(
    model: ImaginingModel, params: Params, windows: Transition, context: int, samples: int = 1, key: Array | None = None
) -> Prediction:
    """Without a `key`, it takes the expected step at each time, and draws nothing."""
    real, running = what_followed(windows, context)
    horizon, batch = running.shape
    start_key, steps_key = jax.random.split(quiet_key() if key is None else key)

    def advance(state: State, given: tuple[Array, Array]) -> tuple[State, Any]:
        action, step_key = given
        if key is None:
            next_state = model.expected_step(params, state, action, step_key)
        else:
            action = model.task.actions.switched(action)
            next_state = model.step(params, state, action, step_key)
        features = model.features(next_state)
        obs = model.decode(params, features) if model.has_decoder else None
        outcomes = model.outcomes(params, state, action, next_state)
        return next_state, (features, obs, *outcomes, model.member_disagreement(params, state, action))

    starts = _starts(model, params, windows, context, samples, start_key)
    actions = jnp.concatenate([real.action] * samples, axis=1)
    _, steps = jax.lax.scan(advance, starts, (actions, jax.random.split(steps_key, horizon)))
    steps = jax.tree.map(lambda x: x.reshape(horizon, samples, batch, *x.shape[2:]), steps)
    return Prediction(real, running, running & (~real.terminated | model.knows_terminal_obs), *steps)


def what_followed(windows: Transition, context: int) -> tuple[Transition, Array]:
    """The rows after the context [H, B, ...], with flat observations; and whether each is still of its episode."""
    ahead = jax.tree.map(lambda x: jnp.asarray(x[:, context:]), windows._replace(extras=None))
    obs, next_obs = (x.reshape(*ahead.reward.shape, -1).astype(jnp.float32) for x in (ahead.obs, ahead.next_obs))
    return by_time((ahead._replace(obs=obs, next_obs=next_obs), in_first_episode(ahead)))


def forecast_context(model: TrainedModel) -> int:
    return max(FORECAST_CONTEXT, model.context_rows - 1)


def predict_by_member(model: TrainedModel, params: Params, windows: Transition, context: int) -> Array:
    """The observations [M, B, H, O] that each member expects, on its own windows [M, B, C + H, ...]."""
    starts = as_windows(_starts(model, params, as_rows(windows), context, 1, quiet_key()), model.num_members)
    states = model.member_paths(params, starts, windows.action[:, :, context:])
    return model.decode(params, model.features(states))


def predict_one_step(model: ImaginingModel, params: Params, windows: Transition, context: int) -> Array:
    """[B, H, O]: each observation from the rows before it, in which it has filled in what `next_obs` leaves NaN."""
    key = quiet_key()
    observe = partial(observed_state, model, params, key=key)

    def advance(before: tuple[Any, State], row: tuple[Array, Array]) -> tuple[tuple[Any, State], Array]:
        (carry, state), (action, reading) = before, row
        expected = model.decode(params, model.features(model.expected_step(params, state, action, key)))
        obs = jnp.where(jnp.isnan(reading), expected, reading)
        return observe(carry, TimeStep(obs, action, jnp.zeros(len(obs), bool))), expected

    seen = by_time(indexed(TimeStep.of(windows), np.s_[:, : context + 1]))
    carry, states = jax.lax.scan(observe, model.initial_carry(len(windows.reward)), seen)
    steps = by_time((windows.action[:, context:], windows.next_obs[:, context:]))
    return by_time(jax.lax.scan(advance, (carry, indexed(states, -1)), steps)[1])


def _starts(
    model: ImaginingModel, params: Params, windows: Transition, context: int, samples: int, key: Array
) -> State:
    """[S × B, ...]."""
    observe_key, start_key = jax.random.split(key)
    observed = model.observe_windows(params, indexed(windows, np.s_[:, : context + 1]), observe_key)
    return model.starts(params, jax.tree.map(lambda x: jnp.concatenate([x[:, -1]] * samples), observed), start_key)
