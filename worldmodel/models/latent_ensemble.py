"""The ensemble with a memory, for observations that are not the whole state: hidden entries, noise and delays.

Memory    h′ = GRU(h, x), where x = (o, a, o′ − o), and h = 0 at an episode's start
Latents   z = tanh(W · h + Σₖ Wₖ · xₜ₋ₖ), over the last few steps
Members   o′ ~ p(o′ | o, z, a)

The memory reads an imagined observation just as it reads a real one, so it needs no model of its own.
The learner may be `shown` h too, as z need hold only what the very next step depends on.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.batch import select
from environments.task import Task
from worldmodel.config.options.models import EnsembleOptions
from worldmodel.maths.pytrees import Hyper, Metrics, Params, PyTree, by_time, indexed, without_last
from worldmodel.maths.scales import Scale, along, deviation
from worldmodel.models.contract import TimeStep, WindowLoss
from worldmodel.models.ensemble import Ensemble, MemberOutputs
from worldmodel.models.statistics import STATISTICS
from worldmodel.networks.memory import Memory
from worldmodel.networks.observations import flatten
from worldmodel.networks.one_hot import Features, dense
from worldmodel.replay.replay import Stored, without_history
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows, as_windows

SHOWN_NOISE = 0.3  # the learner sees the latents in a unit in which their noise is this


class RowStates(NamedTuple):
    """What observing a window adds to each of its rows, as `extras`: the states before its step, and after."""

    before: Array
    after: Array
    kept: Any = None  # whatever else replay is to keep of the row


class LatentEnsemble(Ensemble):
    """Its state and its carry are (o, z, memory), [B, O + Z + D], with o in its own units.

    Its features are (o, z), and then h if that is `shown`.
    """

    stores_states = shares_windows = features_begin_with_observations = True

    def __init__(self, options: EnsembleOptions, task: Task) -> None:
        super().__init__(options, task)
        assert options.memory
        self.memory = Memory(options.memory, options.network)
        self.input_size = self.entries.size + options.memory.latents
        self.feature_size = self.input_size + options.memory.units * options.memory.shown

    def init(self, key: Array) -> dict[str, Params]:
        memory_key, key = jax.random.split(key)
        params, seen = super().init(key), jnp.zeros((1, self.entries.size))
        return params | self.memory.init(memory_key, *self._memory_inputs(params, seen, self.no_action(), seen))

    def initial_carry(self, num_envs: int) -> Array:
        return jnp.zeros((num_envs, self.input_size + self.memory.size))

    def observe(self, params: Params, carry: Array, timestep: TimeStep, key: Array) -> tuple[Array, Array]:
        seen = self._seen(params, timestep.obs)
        memory = self._remembered(params, carry, timestep.last_action, seen)
        state = self._state(params, seen, select(timestep.first, jnp.zeros_like(memory), memory))
        return state, self.features(state)

    def observe_windows(self, params: Params, windows: Transition, key: Array) -> Transition:
        return self._observed(params, windows, jitter=0.0)

    def _observed(self, params: Params, windows: Transition, jitter: Array | float) -> Transition:
        """The memory reads each change with the error `jitter` [B, L, O]."""
        seen, next_seen, kept = self._seen_in(params, windows)
        stored, empty = windows.extras, jnp.zeros((len(windows.reward), self.memory.size))
        start = stored.states[:, 0, : self.memory.size] if isinstance(stored, Stored) else empty
        inputs = self._memory_inputs(params, *by_time((seen, windows.action, next_seen + jitter)))
        drives = self.memory.drives(params, *inputs)

        def read(memory: Array, row: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            before = select(row[0], jnp.zeros_like(memory), memory)
            after = self.memory.step(params, before, row[1])
            return after, (before, after)

        before, after = by_time(jax.lax.scan(read, start, (without_history(windows).T, drives))[1])
        states = RowStates(self._state(params, seen, before), self._state(params, next_seen, after), kept)
        return windows._replace(extras=states)

    def _seen_in(self, params: Params, windows: Transition) -> tuple[Array, Array, Any]:
        """What is `_seen` [B, L, O] of each row's observation and of its next one, and what replay is to keep."""
        obs, next_obs = (self._seen(params, x) for x in as_rows((windows.obs, windows.next_obs)))
        seen, next_seen = as_windows((obs, next_obs), len(windows.reward))
        return seen, next_seen, None

    def _jitter(self, params: Params, windows: Transition, key: Array) -> Array | float:
        """Errors of another size in each window (Sanchez-Gonzalez et al., 2020).

        Without them the memory learns to magnify exact older rows, and fails once those are imagined too.
        """
        if not (largest := self.memory.options.jitter):
            return 0.0
        count, length = windows.reward.shape
        sizes = np.linspace(0, largest, count, dtype=np.float32)[:, None, None]
        draws = jax.random.normal(jax.random.fold_in(key, 2), (count, length, self.entries.size))
        return draws * sizes * along(draws, deviation(params[STATISTICS]["change"]))

    def window_loss(self, params: Params, state: PyTree, hyper: Hyper, windows: Transition, key: Array) -> WindowLoss:
        """The ensemble's loss, on a forecast from every `stride`-th row. Its gradient passes back through the memory.

        Members and heads see z + σε, and the loss adds kl_weight · KL(N(z, σ²) ‖ N(0, σ²)) (Alemi et al., 2017).
        That keeps the latents from telling rows apart, by which the members would learn each row's noise by heart.
        """
        observed, options = self._observed(params, windows, self._jitter(params, windows, key)), self.memory.options
        length = windows.reward.shape[1]
        firsts = np.arange((length - options.steps) % options.stride, length - options.steps + 1, options.stride)
        steps = by_time(as_rows(indexed(observed, np.s_[:, firsts[:, None] + np.arange(options.steps)[None]])))
        rows = indexed(steps, 0)

        latents = rows.extras.before[:, self.entries.size : self.input_size]
        noise = options.noise * jax.random.normal(key, latents.shape)
        inputs = jnp.concatenate([self._seen_of(rows.extras.before), latents + noise], axis=1)
        predictions = self.predict(params, inputs, rows.action)

        terms = self.head_losses(params, inputs, rows, rows.extras.after) | self._encoder_losses(params, windows, key)
        terms["obs_loss"] = self._forecast_loss(params, predictions, steps, key)
        terms["kl_loss"] = options.kl_weight * jnp.square(latents / options.noise).sum(axis=1) / 2
        return WindowLoss(*self._weighted(params, hyper, terms, predictions), observed)

    def _forecast_loss(self, params: Params, first: MemberOutputs, steps: Transition, key: Array) -> Array:
        """[B]: the mean over consecutive rows [T, B, ...]. Only the `first` predictions teach the noise."""
        before, after, _ = steps.extras
        loss = self._prediction_loss(params, first, self._seen_of(before[0]), self._seen_of(after[0]))
        if len(before) == 1:
            return loss

        def advance(carry: tuple[Array, MemberOutputs], pair: tuple[Transition, Transition]) -> tuple[PyTree, Array]:
            (state, predictions), (last, rows) = carry, pair
            imagined = self._sample(params, state, last.action, predictions, 0.0, key)
            state = select(last.terminated | last.truncated, rows.extras.before, imagined)
            predictions = self.predict(params, state, rows.action)
            seen, target = self._seen_of(state), self._seen_of(rows.extras.after)
            return (state, predictions), self._prediction_loss(params, predictions, seen, target, std_weight=0)

        _, later = jax.lax.scan(advance, (before[0], first), (without_last(steps), indexed(steps, np.s_[1:])))
        return (loss + later.sum(axis=0)) / len(before)

    def _encoder_losses(self, params: Params, windows: Transition, key: Array) -> Metrics:
        return {}

    def head_inputs(self, states: Array, actions: Array, next_states: Array) -> tuple[Features, ...]:
        """Not the next latents. The memory could work the reward out there, where it is too late to act on."""
        return states, self.action_input(actions), self._seen_of(next_states)

    def _scaled_inputs(self, params: Params, states: Array, actions: Array, next_states: Array) -> tuple[Features, ...]:
        return self.head_inputs(self.scaled_obs(params, states), actions, self.scaled_obs(params, next_states))

    def starts(self, params: Params, rows: Transition, key: Array) -> Array:
        return rows.extras.before

    def features_after(self, params: Params, rows: Transition, key: Array) -> Array:
        return self.features(rows.extras.after)

    def features(self, state: Array) -> Array:
        """Latents grow only as large as their noise makes them, and a learner is slow to use small ones."""
        gains = np.ones(self.feature_size, np.float32)
        gains[self.entries.size : self.input_size] = SHOWN_NOISE / self.memory.options.noise
        return state[..., : self.feature_size] * along(state, gains)

    def present_state(self, carry: Array, features: Features, timestep: TimeStep) -> Array:
        return carry

    def decode(self, params: Params, features: Features) -> Array:
        return self._seen_of(dense(features))

    def rows_to_scale_by(self, rows: Transition) -> Transition:
        """The other features are bounded, and as constants they are left unscaled."""
        padding = [(0, 0), (0, self.feature_size - self.entries.size)]
        obs, next_obs = (jnp.pad(flatten(x), padding) for x in (rows.obs, rows.next_obs))
        return rows._replace(obs=obs, next_obs=next_obs)

    def state_to_store(self, carry: Array) -> Array:
        return self._memory_of(carry)

    def states_to_store(self, observed: Transition) -> Array:
        return self._memory_of(observed.extras.before)

    def scaled_obs(self, params: Params, obs: Array) -> Array:
        """(o, z) as members and heads take them, from states, or from (o, z)."""
        seen, latents = jnp.split(obs[..., : self.input_size], [self.entries.size], axis=-1)
        return jnp.concatenate([super().scaled_obs(params, seen), latents], axis=-1)

    def _seen(self, params: Params, obs: Array) -> Array:
        """[B, O]: what members predict of observations [B, ...]."""
        return flatten(obs)

    def _seen_of(self, state: Array) -> Array:
        return state[..., : self.entries.size]

    def _memory_of(self, state: Array) -> Array:
        return state[..., self.input_size :]

    def _sample(
        self, params: Params, state: Array, action: Array, predictions: MemberOutputs, noise: Array | float, key: Array
    ) -> Array:
        seen = super()._sample(params, self._seen_of(state), action, predictions, noise, key)
        return self._state(params, seen, self._remembered(params, state, action, seen))

    def _state(self, params: Params, seen: Array, memory: Array) -> Array:
        return jnp.concatenate([seen, self.memory.latents(params, memory), memory], axis=-1)

    def _remembered(self, params: Params, state: Array, action: Array, next_seen: Array) -> Array:
        inputs = self._memory_inputs(params, self._seen_of(state), action, next_seen)
        return self.memory.step(params, self._memory_of(state), self.memory.drives(params, *inputs))

    def _memory_inputs(self, params: Params, seen: Array, action: Array, next_seen: Array) -> tuple[Features, ...]:
        """The change has a scale of its own: beside the observation's, it would often be too small to learn from."""
        change = params[STATISTICS]["change"]
        changed = Scale(change["mean"], deviation(change)).squashed(next_seen - seen)
        return super().scaled_obs(params, seen), self.action_input(action), changed
