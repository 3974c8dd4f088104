"""The ensemble with a memory, for observations that are not the whole state: hidden entries, noise and delays.

Memory    h′ = GRU(h, o, a, o′ − o), and h = 0 at an episode's start
Latents   z = tanh(W · h)
Members   o′ ~ p(o′ | o, z, a)

The memory reads an imagined observation just as it reads a real one, so it needs no model of its own.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.batch import select
from environments.task import Task
from worldmodel.config.options.models import EnsembleOptions
from worldmodel.maths.pytrees import Hyper, Params, PyTree, by_time, indexed
from worldmodel.maths.scales import Scale, deviation
from worldmodel.models.contract import TimeStep, WindowLoss
from worldmodel.models.ensemble import Ensemble, MemberOutputs
from worldmodel.models.statistics import STATISTICS
from worldmodel.networks.layers import MLP, Network
from worldmodel.networks.observations import flatten
from worldmodel.networks.one_hot import Features, dense
from worldmodel.replay.replay import Stored
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows, episode_starts

LONGEST_RETENTION = 50  # steps, of the slowest unit before training


class Memories(NamedTuple):
    """What observing a window adds to each of its rows, as `extras`: h [..., D] before its step, and after."""

    before: Array
    after: Array


class LatentEnsemble(Ensemble):
    """Its state and its carry are (o, z, h), [B, O + Z + D], with o in its own units. Its features are (o, z)."""

    stores_states = shares_windows = features_begin_with_observations = True

    def __init__(self, options: EnsembleOptions, task: Task) -> None:
        super().__init__(options, task)
        assert options.memory
        self.memory = options.memory
        self.feature_size = self.obs_size + self.memory.latents
        self.core = Network(partial(_gru, self.memory.units))
        self.readout = MLP(options.network.model_copy(update={"hidden_layers": 0}), self.memory.latents)

    def init(self, key: Array) -> dict[str, Params]:
        core_key, readout_key, key = jax.random.split(key, 3)
        params, obs, h = super().init(key), jnp.zeros((1, self.obs_size)), jnp.zeros((1, self.memory.units))
        inputs = self._memory_inputs(params, obs, self.no_action(), obs)
        return params | {"core": self.core.init(core_key, h, inputs), "readout": self.readout.init(readout_key, h)}

    def initial_carry(self, num_envs: int) -> Array:
        return jnp.zeros((num_envs, self.feature_size + self.memory.units))

    def observe(self, params: Params, carry: Array, timestep: TimeStep, key: Array) -> tuple[Array, Array]:
        obs = flatten(timestep.obs)
        h = self._remembered(params, carry, timestep.last_action, obs)
        state = self._state(params, obs, select(timestep.first, jnp.zeros_like(h), h))
        return state, self.features(state)

    def observe_windows(self, params: Params, windows: Transition, key: Array) -> Transition:
        start, firsts = jnp.zeros((len(windows.reward), self.memory.units)), episode_starts(windows)
        if isinstance(stored := windows.extras, Stored):
            start, firsts = stored.state, firsts.at[:, 0].set(~stored.known)
        obs, next_obs = (x.reshape(*firsts.shape, -1).astype(jnp.float32) for x in (windows.obs, windows.next_obs))
        inputs = self._memory_inputs(params, obs, windows.action, next_obs)

        def read(h: Array, row: tuple[Array, Array]) -> tuple[Array, Memories]:
            before = select(row[0], jnp.zeros_like(h), h)
            after = self.core(params["core"], before, row[1])
            return after, Memories(before, after)

        _, memories = jax.lax.scan(read, start, by_time((firsts, inputs)))
        return windows._replace(extras=by_time(memories))

    def window_loss(self, params: Params, state: PyTree, hyper: Hyper, windows: Transition, key: Array) -> WindowLoss:
        """The ensemble's loss on every `stride`-th row, whose gradient passes back through the window's memories."""
        observed = self.observe_windows(params, windows, key)
        rows = as_rows(indexed(observed, np.s_[:, :: -self.memory.stride]))
        return WindowLoss(*self.loss(params, hyper, rows, key), observed)

    def starts(self, params: Params, rows: Transition, key: Array) -> Array:
        return self._state(params, flatten(rows.obs), rows.extras.before)

    def features_after(self, params: Params, rows: Transition, key: Array) -> Array:
        return self.features(self._state(params, flatten(rows.next_obs), rows.extras.after))

    def features(self, state: Array) -> Array:
        return state[..., : self.feature_size]

    def present_state(self, carry: Array, features: Features, timestep: TimeStep) -> Array:
        return carry

    def decode(self, params: Params, features: Features) -> Array:
        return dense(features)[..., : self.obs_size]

    def rows_to_scale_by(self, rows: Transition) -> Transition:
        """The latents are bounded, and as constants they are left unscaled."""
        obs, next_obs = (jnp.pad(flatten(x), [(0, 0), (0, self.memory.latents)]) for x in (rows.obs, rows.next_obs))
        return rows._replace(obs=obs, next_obs=next_obs)

    def state_to_store(self, carry: Array) -> Array:
        return carry[:, self.feature_size :]

    def states_to_store(self, observed: Transition) -> Array:
        return observed.extras.before

    def scaled_obs(self, params: Params, obs: Array) -> Array:
        """Of states, or of features."""
        seen, latents = jnp.split(self.features(obs), [self.obs_size], axis=-1)
        return jnp.concatenate([super().scaled_obs(params, seen), latents], axis=-1)

    def _sample(
        self, params: Params, state: Array, action: Array, predictions: MemberOutputs, noise: Array | float, key: Array
    ) -> Array:
        obs = super()._sample(params, self.decode(params, state), action, predictions, noise, key)
        return self._state(params, obs, self._remembered(params, state, action, obs))

    def _state(self, params: Params, obs: Array, h: Array) -> Array:
        return jnp.concatenate([obs, jnp.tanh(self.readout(params["readout"], h)), h], axis=-1)

    def _remembered(self, params: Params, state: Array, action: Array, next_obs: Array) -> Array:
        inputs = self._memory_inputs(params, self.decode(params, state), action, next_obs)
        return self.core(params["core"], self.state_to_store(state), inputs)

    def _memory_inputs(self, params: Params, obs: Array, action: Array, next_obs: Array) -> Array:
        """The change has a scale of its own: beside the observation's, it would often be too small to learn from."""
        change = params[STATISTICS]["change"]
        changed = Scale(change["mean"], deviation(change)).squashed(next_obs - obs)
        return jnp.concatenate([super().scaled_obs(params, obs), dense(self.action_input(action)), changed], axis=-1)


def _gru(units: int, h: Array, inputs: Array) -> Array:
    """Its units begin with memories of all lengths (Tallec and Ollivier, 2018)."""

    def biases(shape: Sequence[int], dtype: Any) -> Array:
        return jnp.zeros(shape, dtype).at[:units].set(jnp.linspace(3, -math.log(LONGEST_RETENTION), units))

    return hk.GRU(units, b_init=biases)(inputs, h)[0]
