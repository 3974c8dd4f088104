"""The model of a machine's log: an ensemble of small state-space models (Beintema et al., 2023, SUBNET).

Encoder     x = (o, 0) + e(the last K rows)
Dynamics    x′ = x + r · (A x + Σₖ Bₖ aₜ₋ₖ + f(x, a)), and the forecast is the first O entries of x

The networks e and f are pulled towards 0, so a member is linear wherever the log does not show otherwise.
Each learns from the errors of its own forecasts over many steps. In each column, the result is a blend of that
forecast, a linear autoregression's, and the last reading. `fit` sets those shares; until then the first has it all.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from environments.batch import select
from environments.task import Task
from worldmodel.config.options.models import StateSpaceOptions
from worldmodel.errors import InputError
from worldmodel.maths.pytrees import Hyper, Params, PyTree, along_time, by_time, indexed
from worldmodel.maths.scales import along, no_statistics
from worldmodel.models import autoregression
from worldmodel.models.contract import RecurrentModel, TimeStep, WindowLoss
from worldmodel.models.heads import ModelWithHeads, weighted_sum
from worldmodel.models.recent_rows import RecentRows, are_counters, bounds_from, measured_from, scale_of
from worldmodel.models.statistics import STATISTICS, with_rows
from worldmodel.networks.layers import MLP
from worldmodel.networks.observations import flatten
from worldmodel.networks.one_hot import Features, dense
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows, as_windows, episode_starts, in_first_episode

LAGS = 10  # L: the rows of the autoregression, and the longest delay that the dynamics read directly
OBSERVED_RATE = 1.5  # r of an observation, in its usual changes
HIDDEN_RATES = 0.5, 0.03  # the others' range, so that both quick and slow states are soon learned
FIRST_DECAY, FIRST_COUPLING, ENCODER_SCALE = 0.3, 0.2, 0.3
DELAY_PRIOR = 3.0  # how much harder the weights of earlier actions are pulled towards 0
FURTHEST_HIDDEN = 30.0
ECHO = 1e-5  # deviations: a reading as near to the forecast as this is that forecast, fed back


class Forecast(NamedTuple):
    """What one member needs to go on. All is standardised."""

    x: Array  # [B, O + hidden states]
    linear: Array  # [B, L, O]: the autoregression's own last rows
    actions: Array  # [B, L, A]: the last ones
    reading: Array  # [B, O], at which it began


class PlantState(NamedTuple):
    obs: Array  # [B, O], standardised
    window: Any = None  # [B, S]
    members: Any = None  # a `Forecast` [B, M, ...]
    is_imagined: Any = None  # [B]. If not, the members have yet to read the window.


class StateSpace(ModelWithHeads, RecurrentModel):
    """The members' parameters are stacked, [M, ...]. Its features are the standardised observation."""

    Options = StateSpaceOptions

    def __init__(self, options: StateSpaceOptions, task: Task) -> None:
        super().__init__(options, task)
        self.normalizes, self.num_members, self.context_rows = True, options.members, options.history
        self.action_size, self.lags = task.actions.low.size, min(LAGS, options.history)
        if max(options.ignored, default=0) >= self.action_size:
            raise InputError(f"agent.model.ignored: the actions and inputs are numbered 0 to {self.action_size - 1}")
        self.recent = RecentRows(options.history, self.obs_size, self.action_size)
        self.state_size = self.obs_size + options.hidden_states
        self.encoder = MLP(options.network.model_copy(update={"hidden_layers": 1}), self.state_size, output_scale=0.0)
        self.dynamics = MLP(options.network, self.state_size, output_scale=0.0)

    def init(self, key: Array) -> dict[str, Params]:
        (heads_key, members_key), size, count = jax.random.split(key), self.state_size, self.num_members

        def member(key: Array) -> Params:
            keys = jax.random.split(key, 4)
            coupling = FIRST_COUPLING / size**0.5 * jax.random.normal(keys[0], (size + self.action_size, size))
            return {
                "encoder": self.encoder.init(keys[1], jnp.zeros((1, self.recent.size))),
                "linear_encoder": jnp.zeros((self.recent.size, size)),
                "dynamics": self.dynamics.init(keys[2], jnp.zeros((1, size + self.action_size))),
                "linear_dynamics": coupling - FIRST_DECAY * jnp.eye(*coupling.shape),
                "delays": jnp.zeros((self.lags * self.action_size, size)),
            }

        linear = jnp.zeros((self.lags * (self.obs_size + self.action_size) + 1, self.obs_size))
        blend = {
            "shares": jnp.zeros((3, self.obs_size)).at[0].set(1),
            "linear": linear,  # of all rows
            "member_linear": jnp.stack([linear] * count),  # each without its member's fold
            "noise": jnp.zeros(self.obs_size),  # the deviation of a forecast's error, one step ahead
        }
        return {
            "members": jax.vmap(member)(jax.random.split(members_key, count)),
            **self.init_heads(heads_key, self.initial_carry(1)),
            STATISTICS: {"reward": no_statistics(1), "history": self.recent.init_scales(), "blend": blend},
        }

    def on_rows(self, params: Params, rows: Transition) -> Params:
        return params | {STATISTICS: with_rows(params[STATISTICS], rows)}

    def on_folds(self, params: Params, rows: Transition, left_out: np.ndarray, origin: Any) -> Params:
        with jax.default_matmul_precision("highest"):
            numbers = rows._replace(action=self.numbers(rows.action))
            params, _, _ = self.recent.fitted(params, numbers, origin, self.options.ignored)
        return self.on_rows(measured_from(params, -origin), rows)

    def measured_from(self, params: Params, origin: Any) -> Params:
        return measured_from(params, origin)

    def with_members(self, params: Params, others: Params, chosen: Array) -> Params:
        return params | {"members": select(chosen, params["members"], others["members"])}

    def window_loss(self, params: Params, state: PyTree, hyper: Hyper, windows: Transition, key: Array) -> WindowLoss:
        """Each member reads the first K rows of its own share of the windows, and forecasts the other T steps:

            Σ over members of ( obs_weight · Σ over entries of meanₜ Huber((ôₜ − oₜ) / uₜ) + prior_weight · ‖w‖² )

        uₜ is half of what t independent changes add up to, or at most half a deviation.
        """
        rows, scales = self.recent.rows, params[STATISTICS]["history"]
        numbered = windows._replace(action=self.numbers(windows.action), extras=None)
        past, ahead = (
            self.recent.in_last_episode(indexed(numbered, np.s_[:, :rows])),
            indexed(numbered, np.s_[:, rows - 1 :]),
        )
        real = scale_of(params, "obs").standardised(ahead.next_obs.reshape(*ahead.reward.shape, -1))

        def forecast(member: Params, recent: Array, actions: Array) -> Array:
            start = self._start(params, member, recent)
            return self._simulated(params, member, start, self._with_earlier(params, start, actions))[1]

        given = as_windows((self.recent.of(params, past.obs, past.action), ahead.action), self.num_members)
        guesses = jax.vmap(forecast)(params["members"], *given).reshape(real.shape)
        steps = np.arange(1, real.shape[1] + 1, dtype=np.float32)
        units = jnp.minimum(scales["change_unit"][None] * np.sqrt(steps)[:, None], 1) / 2
        errors, running = optax.huber_loss((guesses - real) / units[None]).sum(axis=-1), in_first_episode(ahead)

        members = params["members"]
        squares = partial(optax.tree.norm, squared=True)
        networks, delays = squares([members["encoder"], members["dynamics"]]), squares(members["delays"])
        terms = self.reading_losses(params, indexed(windows, np.s_[:, rows - 1]))
        terms["obs_loss"] = self.num_members * jnp.sum(errors * running) / running.sum()
        terms["prior_loss"] = networks + DELAY_PRIOR * delays
        terms = jax.tree.map(jnp.mean, terms)
        return WindowLoss(weighted_sum(hyper, terms), terms, windows)

    def with_linear_adapted(self, params: Params, windows: Transition, share: Array) -> Params:
        """Each linear model moves by that `share` towards least squares on real windows [B, T, ...]."""
        obs, next_obs = (scale_of(params, "obs").standardised(x) for x in (windows.obs, windows.next_obs))
        actions = scale_of(params, "action").standardised(self.numbers(windows.action))
        lagged = np.arange(obs.shape[1] - self.lags + 1)[:, None] + np.arange(self.lags)[None]
        rows, actions, changes = as_rows((obs[:, lagged], actions[:, lagged], (next_obs - obs)[:, self.lags - 1 :]))
        is_whole = ~episode_starts(windows)[:, lagged[:, 1:]].any(axis=2).ravel()
        is_counter = are_counters(params[STATISTICS]["history"])
        inputs = is_whole[:, None] * autoregression.regressors(rows, actions, is_counter)
        adapted = partial(autoregression.adapted, inputs=inputs, changes=changes, share=share)

        blend = params[STATISTICS]["blend"]
        members = jax.vmap(adapted)(blend["member_linear"])
        return with_blend(params, linear=adapted(blend["linear"]), member_linear=members)

    def reading_losses(self, params: Params, rows: Transition) -> dict[str, Array]:
        """The heads' losses on real rows [B, ...]."""
        before, after = (self.at_reading(params, flatten(x)) for x in (rows.obs, rows.next_obs))
        return self.head_losses(params, before, rows, after)

    def at_reading(self, params: Params, obs: Array) -> PlantState:
        """All that the heads need of a state."""
        return PlantState(scale_of(params, "obs").standardised(obs))

    def head_inputs(self, states: PlantState, actions: Array, next_states: PlantState) -> tuple[Features, ...]:
        numbers, space = self.numbers(actions), self.task.actions
        low, high = (along(numbers, np.asarray(x, np.float32)) for x in (space.low, space.high))
        return states.obs, jnp.clip(2 * (numbers - low) / jnp.maximum(high - low, 1e-30) - 1, -1, 1), next_states.obs

    def initial_carry(self, num_envs: int) -> PlantState:
        shapes = (self.state_size,), (self.lags, self.obs_size), (self.lags, self.action_size), (self.obs_size,)
        members = Forecast(*(jnp.zeros((num_envs, self.num_members, *shape)) for shape in shapes))
        return PlantState(members.reading[:, 0], self.recent.blank(num_envs), members, jnp.zeros(num_envs, bool))

    def observe(self, params: Params, carry: PlantState, timestep: TimeStep, key: Array) -> tuple[PlantState, Array]:
        """Fed its own forecast, it goes on with that."""
        read, expected = (
            self._read(params, carry, timestep),
            self.expected_step(params, carry, timestep.last_action, key),
        )
        rounding = 2e-7 * jnp.abs(flatten(timestep.obs)) / along(read.obs, scale_of(params, "obs").unit)
        is_echo = (jnp.abs(read.obs - expected.obs) - rounding).max(axis=1) < ECHO
        state = select(is_echo & ~timestep.first, expected, read)
        return state, state.obs

    def observe_windows(self, params: Params, windows: Transition, key: Array) -> Transition:
        def read(state: PlantState, timestep: TimeStep) -> tuple[PlantState, Array]:
            state = self._read(params, state, timestep)
            return state, state.window

        _, found = jax.lax.scan(read, self.initial_carry(len(windows.reward)), by_time(TimeStep.of(windows)))
        return windows._replace(extras=by_time(found))

    def starts(self, params: Params, rows: Transition, key: Array) -> PlantState:
        return self.initial_carry(len(rows.extras))._replace(obs=self.recent.newest(rows.extras), window=rows.extras)

    def features_after(self, params: Params, rows: Transition, key: Array) -> Array:
        return self.at_reading(params, flatten(rows.next_obs)).obs

    def features(self, state: PlantState) -> Array:
        return state.obs

    def decode(self, params: Params, features: Features) -> Array:
        return scale_of(params, "obs").in_own_units(dense(features))

    def expected_step(self, params: Params, state: PlantState, action: Array, key: Array) -> PlantState:
        """The members' mean, with the autoregression of all rows. The action may lie beyond the data's."""
        numbers = self.numbers(action)
        recent = self.recent.with_action(params, state.window, numbers)

        def step(member: Params, own: Forecast) -> tuple[Forecast, Array]:
            own = select(state.is_imagined, own, self._start(params, member, recent))
            return self._blended(params, member, params[STATISTICS]["blend"]["linear"], own, numbers[:, None])

        members, obs = jax.vmap(step, (0, 1), 1)(params["members"], state.members)
        obs = obs[:, :, 0].mean(axis=1)
        return PlantState(obs, self.recent.pushed(recent, obs), members, jnp.ones_like(state.is_imagined))

    def step(self, params: Params, state: PlantState, action: Array, key: Array) -> PlantState:
        """The expected step, as a noisy sensor would show it."""
        state = self.expected_step(params, state, action, key)
        noise = params[STATISTICS]["blend"]["noise"][None] * jax.random.normal(key, state.obs.shape)
        return state._replace(obs=jnp.clip(state.obs + noise, *bounds_from(params, state.obs)))

    def member_paths(self, params: Params, states: PlantState, actions: Array) -> PlantState:
        def path(member: Params, linear: Array, window: Array, numbers: Array) -> Array:
            start = self._start(params, member, self.recent.with_action(params, window, numbers[:, 0]))
            return self._blended(params, member, linear, start, numbers)[1]

        linear = params[STATISTICS]["blend"]["member_linear"]
        return PlantState(jax.vmap(path)(params["members"], linear, states.window, self.numbers(actions)))

    def begun(self, params: Params, obs: Array, actions: Array) -> Forecast:
        """Each member's [M, B, ...], from the last K readings [B, K, O] and the actions [B, K, A] that led to them."""
        recent = self.recent.of(params, obs, jnp.concatenate([actions[:, 1:], actions[:, -1:]], axis=1))
        return jax.vmap(lambda member: self._start(params, member, recent))(params["members"])

    def continued(self, params: Params, forecasts: Forecast, actions: Array) -> tuple[Forecast, Array]:
        """Under actions [B, T, A], the forecasts' ends, and the observations [M, B, T, O] in their own units."""
        path = jax.vmap(partial(self._blended, params, actions=actions))
        forecasts, obs = path(params["members"], params[STATISTICS]["blend"]["member_linear"], forecasts)
        return forecasts, self.decode(params, obs)

    def numbers(self, actions: Array) -> Array:
        """[..., A], in their own units, from the agent's actions or from such numbers."""
        space = self.task.actions
        if not jnp.issubdtype(actions.dtype, jnp.integer):
            return jax.lax.collapse(actions, -len(space.shape)) if space.shape[1:] else actions
        return jnp.asarray(space.numbers(actions), jnp.float32).reshape(*actions.shape, self.action_size)

    def _read(self, params: Params, state: PlantState, timestep: TimeStep) -> PlantState:
        window = self.recent.after(
            params, state.window, self.numbers(timestep.last_action), timestep.obs, timestep.first
        )
        return self.initial_carry(len(window))._replace(obs=self.recent.newest(window), window=window)

    def _start(self, params: Params, member: Params, recent: Array) -> Forecast:
        """The present action is hidden from it. Under feedback that would tell of the state, and seem to change it."""
        obs, actions = self.recent.split(recent)
        earlier = recent[:, : -self.action_size]
        white = self.recent.whitened(params, jnp.concatenate([earlier, actions[:, -2]], axis=1))
        found = ENCODER_SCALE * (white @ member["linear_encoder"] + self.encoder(member["encoder"], white))
        correction = params[STATISTICS]["history"]["change_unit"][None] * found[:, : self.obs_size]
        x = jnp.concatenate([obs[:, -1] + correction, found[:, self.obs_size :]], axis=1)
        earlier = jnp.concatenate([actions[:, :1], actions[:, :-1]], axis=1)
        return Forecast(x, obs[:, -self.lags :], earlier[:, -self.lags :], obs[:, -1])

    def _with_earlier(self, params: Params, start: Forecast, actions: Array) -> Array:
        """[B, T, L, A]: each of the actions [B, T, A], standardised, and after those that precede it."""
        steps = actions.shape[1]
        actions = jnp.concatenate([start.actions[:, 1:], scale_of(params, "action").standardised(actions)], axis=1)
        return jnp.stack([actions[:, first : first + steps] for first in range(self.lags)], axis=2)

    def _blended(
        self, params: Params, member: Params, linear: Array, start: Forecast, actions: Array
    ) -> tuple[Forecast, Array]:
        lagged = self._with_earlier(params, start, actions)
        x, simulated = self._simulated(params, member, start, lagged)
        last_rows, regressed = autoregression.forecast(linear, start.linear, lagged)
        shares = params[STATISTICS]["blend"]["shares"][:, None, None]
        obs = shares[0] * simulated + shares[1] * regressed + shares[2] * start.reading[:, None]
        floor, ceiling = bounds_from(params, start.reading)
        return Forecast(x, last_rows, lagged[:, -1], start.reading), jnp.clip(obs, floor[:, None], ceiling[:, None])

    def _simulated(self, params: Params, member: Params, start: Forecast, lagged: Array) -> tuple[Array, Array]:
        """The last x, and the observations [B, T, O]."""
        scales, hidden = params[STATISTICS]["history"], self.options.hidden_states
        rates = jnp.concatenate(
            [OBSERVED_RATE * scales["change_unit"], np.geomspace(*HIDDEN_RATES, hidden, dtype=np.float32)]
        )
        is_visible = jnp.concatenate([(scales["low"] < scales["high"]) & ~are_counters(scales), np.ones(hidden, bool)])
        furthest = jnp.full((len(start.x), hidden), FURTHEST_HIDDEN, jnp.float32)
        floor, ceiling = bounds_from(params, start.reading)
        floor, ceiling = jnp.concatenate([floor, -furthest], axis=1), jnp.concatenate([ceiling, furthest], axis=1)

        def advance(x: Array, given: tuple[Array, ...]) -> tuple[Array, Array]:
            action, delayed = given
            inputs = jnp.concatenate([x * is_visible[None], action], axis=1)
            change = inputs @ member["linear_dynamics"] + delayed + self.dynamics(member["dynamics"], inputs)
            x = jnp.clip(x + rates[None] * change, floor, ceiling)
            return x, x[:, : self.obs_size]

        return along_time(advance, start.x, (lagged[:, :, -1], jax.lax.collapse(lagged, 2) @ member["delays"]))


def with_blend(params: Params, **changed: Any) -> Params:
    return params | {STATISTICS: params[STATISTICS] | {"blend": params[STATISTICS]["blend"] | changed}}


def only_members(params: Params, chosen: Any) -> Params:
    """For `begun` and `continued`: the members that this indexes."""
    parts = params["members"], params[STATISTICS]["blend"]["member_linear"]
    members, linear = jax.tree.map(lambda x: jnp.asarray(x)[chosen], parts)
    return with_blend(params, member_linear=linear) | {"members": members}
