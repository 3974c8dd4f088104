"""The ensemble for datasets with hidden state, delays and noise.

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
from worldmodel.maths.distributions import gaussian_nll
from worldmodel.maths.pytrees import Hyper, Params, PyTree, by_time, indexed
from worldmodel.maths.scales import along, no_statistics
from worldmodel.models.contract import RecurrentModel, TimeStep, WindowLoss
from worldmodel.models.ensemble import SMALLEST_STD, STD_WEIGHT, Ensemble, MemberOutputs
from worldmodel.models.recent_rows import RecentRows, bounds_from, measured_from, scale_of
from worldmodel.models.statistics import STATISTICS, with_rows
from worldmodel.networks.actions import within_bounds
from worldmodel.networks.layers import MLP
from worldmodel.networks.observations import flatten
from worldmodel.networks.one_hot import Features, dense, width
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_windows, in_first_episode

RIDGE = 1e-5


class HistoryEnsemble(Ensemble, RecurrentModel):
    """Its state is a window of `RecentRows`. The members' parameters are stacked, [M, ...]."""

    def __init__(self, options: EnsembleOptions, task: Task) -> None:
        super().__init__(options, task)
        self.rows, self.action_size = options.history or 1, width(self._numbers(self.no_action()))
        self.num_members, self.context_rows = options.members, self.rows
        self.recent = RecentRows(self.rows, self.obs_size, self.action_size)
        self.member = MLP(options.network, 2 * self.obs_size, output_scale=0.0)

    def init(self, key: Array) -> dict[str, Params]:
        (heads_key, members_key), state, size = jax.random.split(key), self.initial_carry(1), self.obs_size

        def member(key: Array) -> Params:
            network = self.member.init(key, *(jnp.zeros((1, x)) for x in (self.recent.size, size, self.action_size)))
            return {"network": network, "linear": jnp.zeros((self.recent.size + 1, 2 * size))}

        return {
            "members": jax.vmap(member)(jax.random.split(members_key, self.options.members)),
            "usual_disagreement": {"log": jnp.zeros(())},
            **self.init_heads(heads_key, state),
            STATISTICS: {"reward": no_statistics(1), "history": self.recent.init_scales()},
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
        return measured_from(params, origin)

    def with_members(self, params: Params, others: Params, chosen: Array) -> Params:
        return params | {"members": select(chosen, params["members"], others["members"])}

    def with_given(self, params: Params, state: Array, given: Array) -> Array:
        obs = jnp.where(jnp.isnan(given), self.recent.newest(state), scale_of(params, "obs").standardised(given))
        return state.at[:, (self.rows - 1) * self.obs_size : self.rows * self.obs_size].set(obs)

    def initial_carry(self, num_envs: int) -> Array:
        return self.recent.blank(num_envs)

    def observe(self, params: Params, carry: Array, timestep: TimeStep, key: Array) -> tuple[Array, Array]:
        state = self.recent.after(params, carry, self._numbers(timestep.last_action), timestep.obs, timestep.first)
        return state, state

    def decode(self, params: Params, features: Features) -> Array:
        return scale_of(params, "obs").in_own_units(self.recent.newest(dense(features)))

    def head_inputs(self, states: Array, actions: Array, next_states: Array) -> tuple[Features, ...]:
        return self.recent.newest(states), self.action_input(actions), self.recent.newest(next_states)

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
        real = scale_of(params, "obs").standardised(own.next_obs.reshape(*own.reward.shape, -1))
        unit = jnp.minimum(scales["change_unit"] * math.sqrt(steps), 1) / 2
        errors = optax.huber_loss((self.recent.newest(states) - real) / along(real, unit)).sum(axis=-1)
        running = in_first_episode(ahead).reshape(errors.shape)
        forecast_loss = self.options.members * jnp.sum(errors * running) / running.sum()

        after, predictions = self.features_after(params, rows, key), self.predict(params, rows.extras, rows.action)
        change = (self.recent.newest(dense(after)) - self.recent.newest(rows.extras)) / scales["change_unit"][None]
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
        white, linear = self.recent.whitened(params, recent), member["linear"]
        present = self.recent.newest(self.recent.visible(params, recent)), recent[:, -self.action_size :]
        return white @ linear[:-1] + linear[-1:] + self.member(member["network"], white, *present)

    def _recent(self, params: Params, state: Array, action: Array) -> Array:
        return self.recent.with_action(params, state, self._numbers(action))

    def _changed(self, params: Params, recent: Array, change: Array) -> Array:
        newest = self.recent.newest(recent)
        obs = newest + params[STATISTICS]["history"]["change_unit"][None] * change
        return self.recent.pushed(recent, jnp.clip(obs, *bounds_from(params, newest)))

    def _numbers(self, action: Array) -> Array:
        return dense(self.action_input(action)) if isinstance(self.task.action_space, Discrete) else flatten(action)

    def _fitted(self, params: Params, rows: Transition, left_out: np.ndarray, origin: Any) -> Params:
        params, chosen, recent = self.recent.fitted(params, rows._replace(action=self._numbers(rows.action)), origin)
        inputs = jnp.concatenate([self.recent.whitened(params, recent), jnp.ones((len(recent), 1))], axis=1)
        next_obs = scale_of(params, "obs").standardised(flatten(rows.next_obs[chosen]))
        change = (next_obs - self.recent.newest(recent)) / params[STATISTICS]["history"]["change_unit"][None]

        def least_squares(weights: Array) -> Array:
            weighted = inputs.T * weights[None] / weights.sum()
            linear = jnp.linalg.solve(weighted @ inputs + RIDGE * jnp.eye(len(weighted)), weighted @ change)
            noise = jnp.sqrt(weights @ jnp.square(inputs @ linear - change) / weights.sum()) + 1e-3
            return jnp.concatenate([linear, jnp.zeros_like(linear).at[-1].set(jnp.log(jnp.expm1(noise)))], axis=1)

        linear = jax.lax.map(least_squares, jnp.asarray(~left_out[:, chosen], jnp.float32))
        return params | {"members": params["members"] | {"linear": linear + 0 * params["members"]["linear"]}}
