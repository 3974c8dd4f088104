"""The ensemble for logs of real machines, which have hidden state, delays and noise.

Each member is a non-linear autoregression on the last rows: a linear model, first fitted by least squares, plus a
small network. It learns from the errors of its own forecasts over many steps (Forgione and Piga, 2021).
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.lax import stop_gradient

from environments import Discrete
from environments.batch import select
from environments.task import Task
from worldmodel.config.options.models import EnsembleOptions
from worldmodel.errors import InputError
from worldmodel.maths.distributions import gaussian_nll
from worldmodel.maths.pytrees import Hyper, Params, PyTree, by_time, indexed
from worldmodel.maths.scales import Scale, along, no_statistics
from worldmodel.models.contract import RecurrentModel, TimeStep, WindowLoss
from worldmodel.models.ensemble import SMALLEST_STD, STD_WEIGHT, Ensemble, MemberOutputs
from worldmodel.models.statistics import STATISTICS, with_rows
from worldmodel.networks.actions import within_bounds
from worldmodel.networks.layers import MLP
from worldmodel.networks.observations import flatten
from worldmodel.networks.one_hot import Features, dense, width
from worldmodel.replay.offline import windows_around
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_windows, in_first_episode

MOST_INPUTS, MOST_FITTED_ROWS = 2048, 20_000
FAINTEST = 1e-3  # a direction of the inputs with less variance than this is not magnified to 1
RIDGE = 1e-5
ROUNDING = 1e-3  # deviations
SATURATED_SHARE = 0.005  # of the rows: fewer at a column's extreme show no limit of the machine's
COUNTING_SHARE = 0.05  # of the steps: a column that rises in fewer is a set point, and no counter
UNBOUNDED, UNKNOWN_UNIT = 1e30, 1e12


class HistoryEnsemble(Ensemble, RecurrentModel):
    """Its state [B, S] holds the last K observations, the K − 1 actions between them, and whether any was taken.

    All are standardised, by scales that the dataset fixes. Before an episode's start, the machine is taken to have
    rested at its first observation and action. The members' parameters are stacked, [M, ...].

    A column that only ever rose is a counter: it has no bounds, and members see how it changes, but not its level.
    One that never changed has equal bounds: it stays as it is observed, and members do not see it.
    """

    def __init__(self, options: EnsembleOptions, task: Task) -> None:
        super().__init__(options, task)
        self.rows, self.action_size = options.history or 1, width(self._numbers(self.no_action()))
        self.num_members, self.context_rows = options.members, self.rows
        self.inputs = self.rows * (self.obs_size + self.action_size)
        if self.inputs > MOST_INPUTS:
            raise InputError(
                f"agent.model.history: its rows hold {self.inputs:,} numbers, and the limit is {MOST_INPUTS:,}"
            )
        self.member = MLP(options.network, 2 * self.obs_size, output_scale=0.0)

    def init(self, key: Array) -> dict[str, Params]:
        (heads_key, members_key), state, size = jax.random.split(key), self.initial_carry(1), self.obs_size

        def member(key: Array) -> Params:
            network = self.member.init(key, *(jnp.zeros((1, x)) for x in (self.inputs, size, self.action_size)))
            return {"network": network, "linear": jnp.zeros((self.inputs + 1, 2 * size))}

        scales = {name: jnp.ones(size) for name in ("obs_mean", "obs_unit", "change_unit", "low", "high")}
        scales |= {name: jnp.ones(self.action_size) for name in ("action_mean", "action_unit")}
        scales |= {"whitening": jnp.eye(self.inputs), "known": jnp.zeros(())}
        return {
            "members": jax.vmap(member)(jax.random.split(members_key, self.options.members)),
            "usual_disagreement": {"log": jnp.zeros(())},
            **self.init_heads(heads_key, state),
            STATISTICS: {"reward": no_statistics(1), "history": scales},
        }

    def on_rows(self, params: Params, rows: Transition) -> Params:
        return params | {STATISTICS: with_rows(params[STATISTICS], rows)}

    def on_dataset(self, params: Params, rows: Transition) -> Params:
        return self.on_folds(params, rows, np.zeros((1, len(rows.reward)), bool), 0.0)

    def on_folds(self, params: Params, rows: Transition, left_out: np.ndarray, origin: Any) -> Params:
        """Fix the scales, and fit each member's linear part on the rows [N, ...] that are not `left_out` [M, N].

        A model that has been loaded keeps its own. The rows' observations are measured from `origin` [O].
        """
        with jax.default_matmul_precision("highest"):
            fitted = self.measured_from(self._fitted(params, rows, left_out, origin), -origin)
        known = params[STATISTICS]["history"]["known"]
        return self.on_rows(select(known, params, fitted), rows)

    def measured_from(self, params: Params, origin: Any) -> Params:
        scales = params[STATISTICS]["history"]
        return with_scales(params, obs_mean=scales["obs_mean"] - origin)

    def with_members(self, params: Params, others: Params, chosen: Array) -> Params:
        return params | {"members": select(chosen, params["members"], others["members"])}

    def with_given(self, params: Params, state: Array, given: Array) -> Array:
        obs = jnp.where(jnp.isnan(given), self._newest(state), _scale(params, "obs").standardised(given))
        return state.at[:, (self.rows - 1) * self.obs_size : self.rows * self.obs_size].set(obs)

    def initial_carry(self, num_envs: int) -> Array:
        return jnp.zeros((num_envs, self.inputs - self.action_size + 1))

    def observe(self, params: Params, carry: Array, timestep: TimeStep, key: Array) -> tuple[Array, Array]:
        obs = _scale(params, "obs").standardised(flatten(timestep.obs))
        resting = jnp.concatenate([jnp.tile(obs, (1, self.rows)), carry[:, self.rows * self.obs_size :] * 0], axis=1)
        state = select(timestep.first, resting, self._pushed(self._recent(params, carry, timestep.last_action), obs))
        return state, state

    def decode(self, params: Params, features: Features) -> Array:
        return _scale(params, "obs").in_own_units(self._newest(dense(features)))

    def head_inputs(self, states: Array, actions: Array, next_states: Array) -> tuple[Features, ...]:
        return self._newest(states), self.action_input(actions), self._newest(next_states)

    def window_loss(self, params: Params, state: PyTree, hyper: Hyper, windows: Transition, key: Array) -> WindowLoss:
        """Each member reads the first K rows of its own share of the windows, and forecasts the other T steps:

            obs_weight · Σ over members and entries of ( mean over t of Huber((ôₜ − oₜ) / u) − 0.1 · log N(Δ; sg μ, σ) )

        u is half of what T independent changes add up to, or at most half a deviation. The second term is of the first
        step's change Δ, and only teaches the noise σ. The heads and the usual disagreement learn on that step too.
        """
        observed, scales = self.observe_windows(params, windows, key), params[STATISTICS]["history"]
        rows, ahead = indexed(observed, np.s_[:, self.rows - 1]), indexed(windows, np.s_[:, self.rows - 1 :])
        own, steps = as_windows(ahead, self.options.members), ahead.reward.shape[1]
        states = self.member_paths(params, as_windows(rows, self.options.members).extras, own.action)
        real = _scale(params, "obs").standardised(own.next_obs.reshape(*own.reward.shape, -1))
        unit = jnp.minimum(scales["change_unit"] * math.sqrt(steps), 1) / 2
        errors = optax.huber_loss((self._newest(states) - real) / along(real, unit)).sum(axis=-1)
        running = in_first_episode(ahead).reshape(errors.shape)
        forecast_loss = self.options.members * jnp.sum(errors * running) / running.sum()

        after, predictions = self.features_after(params, rows, key), self.predict(params, rows.extras, rows.action)
        change = (self._newest(dense(after)) - self._newest(rows.extras)) / scales["change_unit"][None]
        noise_loss = gaussian_nll(stop_gradient(predictions.mean), predictions.std, change[None]).sum(axis=(0, 2))
        terms = self.head_losses(params, rows.extras, rows, after)
        terms["obs_loss"] = forecast_loss + STD_WEIGHT * noise_loss
        return WindowLoss(*self._weighted(params, hyper, terms, predictions), observed)

    def predict(self, params: Params, obs: Array, action: Array) -> MemberOutputs:
        """Every member's, each [M, B, O], at states [B, S]."""
        return self._predictions(params, self._recent(params, obs, within_bounds(self.task.action_space, action)))

    def expected_step(self, params: Params, state: Array, action: Array, key: Array) -> Array:
        """The members' mean. The action may lie beyond the data's."""
        recent = self._recent(params, state, action)
        return self._changed(params, recent, self._predictions(params, recent).mean.mean(axis=0))

    def member_paths(self, params: Params, states: Array, actions: Array) -> Array:
        def path(member: Params, state: Array, actions: Array) -> Array:
            def advance(state: Array, action: Array) -> tuple[Array, Array]:
                recent = self._recent(params, state, action)
                state = self._changed(params, recent, self._outputs(params, member, recent)[:, : self.obs_size])
                return state, state

            return by_time(jax.lax.scan(advance, state, by_time(actions))[1])

        return jax.vmap(path)(params["members"], states, actions)

    def _sample(
        self, params: Params, state: Array, action: Array, predictions: MemberOutputs, noise: Array | float, key: Array
    ) -> Array:
        mean, std, _, uniform = self._for_each_row(predictions, key)
        change = mean + noise * std * jnp.sqrt(2) * jax.lax.erf_inv(2 * uniform - 1)
        return self._changed(params, self._recent(params, state, within_bounds(self.task.action_space, action)), change)

    def _spread(self, params: Params, predictions: MemberOutputs) -> Array:
        return jnp.sqrt(predictions.mean.var(axis=0).mean(axis=-1) + 1e-8)

    def _predictions(self, params: Params, recent: Array) -> MemberOutputs:
        outputs = jax.vmap(lambda member: self._outputs(params, member, recent))(params["members"])
        mean, spread = jnp.split(outputs, 2, axis=-1)
        return MemberOutputs(mean, SMALLEST_STD + jax.nn.softplus(spread), mean)

    def _outputs(self, params: Params, member: Params, recent: Array) -> Array:
        """Neighbouring rows are nearly equal, and what matters is their difference; so the inputs are whitened."""
        recent = self._visible(params[STATISTICS]["history"], recent)
        white, linear = recent @ params[STATISTICS]["history"]["whitening"], member["linear"]
        present = self._newest(recent), recent[:, -self.action_size :]
        return white @ linear[:-1] + linear[-1:] + self.member(member["network"], white, *present)

    def _visible(self, scales: Params, recent: Array) -> Array:
        """Without the counters' levels and the constants, of whose other values the data say nothing."""
        levels = jnp.where(are_counters(scales)[None], self._newest(recent), 0)
        varies, end = scales["low"] < scales["high"], self.rows * self.obs_size
        obs = (recent[:, :end] - jnp.tile(levels, (1, self.rows))) * jnp.tile(varies, self.rows)[None]
        return jnp.concatenate([obs, recent[:, end:]], axis=1)

    def _recent(self, params: Params, state: Array, action: Array) -> Array:
        """[B, inputs]: the state's K observations, and K actions with this one as the last."""
        action, end = _scale(params, "action").standardised(self._numbers(action)), self.rows * self.obs_size
        earlier = jnp.where(state[:, -1:] > 0, state[:, end:-1], jnp.tile(action, (1, self.rows - 1)))
        return jnp.concatenate([state[:, :end], earlier, action], axis=1)

    def _changed(self, params: Params, recent: Array, change: Array) -> Array:
        """A bound that a reading has passed was none."""
        scales, newest = params[STATISTICS]["history"], self._newest(recent)
        low, high = scales["low"][None], scales["high"][None]
        obs = newest + scales["change_unit"][None] * change
        floor = jnp.where(newest < low - ROUNDING, -UNBOUNDED, low)
        ceiling = jnp.where(newest > high + ROUNDING, UNBOUNDED, high)
        return self._pushed(recent, jnp.where(low < high, jnp.clip(obs, floor, ceiling), newest))

    def _pushed(self, recent: Array, obs: Array) -> Array:
        end = self.rows * self.obs_size
        parts = recent[:, self.obs_size : end], obs, recent[:, end + self.action_size :], jnp.ones((len(obs), 1))
        return jnp.concatenate(parts, axis=1)

    def _newest(self, state: Array) -> Array:
        return state[..., (self.rows - 1) * self.obs_size : self.rows * self.obs_size]

    def _numbers(self, action: Array) -> Array:
        return dense(self.action_input(action)) if isinstance(self.task.action_space, Discrete) else flatten(action)

    def _fitted(self, params: Params, rows: Transition, left_out: np.ndarray, origin: Any) -> Params:
        scales, obs, next_obs = dict(params[STATISTICS]["history"]), flatten(rows.obs), flatten(rows.next_obs)
        actions, mean = self._numbers(rows.action), jax.lax.optimization_barrier(obs.mean(axis=0) + origin)
        scales |= {"obs_mean": mean - origin, "obs_unit": Scale.fitted(obs).unit}  # a mean that float32 can store
        scales |= {"action_mean": actions.mean(axis=0), "action_unit": Scale.fitted(actions, UNKNOWN_UNIT).unit}
        params = params | {STATISTICS: params[STATISTICS] | {"history": scales}}
        obs, next_obs = (_scale(params, "obs").standardised(x) for x in (obs, next_obs))
        never_falls = (next_obs >= obs).all(axis=0) & (obs[1:] >= next_obs[:-1]).all(axis=0)
        counts = never_falls & ((next_obs > obs).mean(axis=0) > COUNTING_SHARE)
        scales["low"] = jnp.where(counts, -UNBOUNDED, -_ceilings(-obs, -next_obs))
        scales["high"] = jnp.where(counts, UNBOUNDED, _ceilings(obs, next_obs))
        scales |= {"change_unit": Scale.fitted(next_obs - obs).unit, "known": jnp.ones(())}

        chosen = np.unique(np.linspace(0, len(obs) - 1, MOST_FITTED_ROWS).astype(int))
        windows = self.observe_windows(params, windows_around(rows, chosen, self.rows - 1, 1), jax.random.key(0))
        recent = self._visible(scales, self._recent(params, windows.extras[:, -1], rows.action[chosen]))
        variances, directions = jnp.linalg.eigh(recent.T @ recent / len(recent))
        scales["whitening"] = directions / jnp.sqrt(jnp.maximum(variances, 0) + FAINTEST)[None]
        inputs = jnp.concatenate([recent @ scales["whitening"], jnp.ones((len(recent), 1))], axis=1)
        change = (next_obs - obs)[chosen] / scales["change_unit"][None]

        def least_squares(weights: Array) -> Array:
            weighted = inputs.T * weights[None] / weights.sum()
            linear = jnp.linalg.solve(weighted @ inputs + RIDGE * jnp.eye(len(weighted)), weighted @ change)
            noise = jnp.sqrt(weights @ jnp.square(inputs @ linear - change) / weights.sum()) + 1e-3
            return jnp.concatenate([linear, jnp.zeros_like(linear).at[-1].set(jnp.log(jnp.expm1(noise)))], axis=1)

        linear = jax.lax.map(least_squares, jnp.asarray(~left_out[:, chosen], jnp.float32))
        return params | {"members": params["members"] | {"linear": linear + 0 * params["members"]["linear"]}}


def history_scales(params: Params) -> Params | None:
    """The scales and bounds of a model's parameters, if they are those of an ensemble with a history."""
    return params.get(STATISTICS, {}).get("history") if "usual_disagreement" in params else None


def with_scales(params: Params, **changed: Any) -> Params:
    return params | {STATISTICS: params[STATISTICS] | {"history": params[STATISTICS]["history"] | changed}}


def are_counters(scales: Params) -> Array:
    return scales["high"] >= UNBOUNDED


def _ceilings(obs: Array, next_obs: Array) -> Array:
    """[O], of standardised rows [N, O]. Without a limit of the machine's, they only keep a forecast from exploding.

    A limit is a column's greatest value, if far more rows lie at it than just below it, and it is left again.
    """
    high = jnp.maximum(obs, next_obs).max(axis=0)
    width = high - jnp.minimum(obs, next_obs).min(axis=0)
    below = high[None] - obs
    is_at = below < 1e-5
    is_near = ~is_at & (below <= jnp.maximum(width / 100, jnp.where(is_at, jnp.inf, below).min(axis=0))[None])
    is_left = (is_at & (next_obs < obs - 1e-5)).any(axis=0)
    is_limit = (is_at.mean(axis=0) > max(SATURATED_SHARE, 10 / len(obs))) & (
        is_at.sum(axis=0) > 2 * is_near.sum(axis=0)
    )
    return high + 10 * width * ~(is_limit & is_left)


def _scale(params: Params, name: str) -> Scale:
    scales = params[STATISTICS]["history"]
    return Scale(scales[f"{name}_mean"], scales[f"{name}_unit"])
