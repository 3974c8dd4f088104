"""Dreamer's recurrent state-space model: core h′ = f(h, z, a), prior p(z|h), posterior q(z|h, o)."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from environments.task import Task, select
from worldmodel.config.options.models import RSSMOptions
from worldmodel.models.contract import Metrics, Percept
from worldmodel.models.decoder import Decoder
from worldmodel.models.latents import balanced_kl, make_latents
from worldmodel.models.learned import LatentVariableModel, weighted_sum
from worldmodel.networks.conv import convolve
from worldmodel.networks.cores import block_core, gru_core
from worldmodel.networks.layers import Network, Params, hidden_layers
from worldmodel.networks.mlp import MLP
from worldmodel.networks.one_hot import Features, dense
from worldmodel.networks.optimiser import Hyper
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows, episode_starts


class Belief(NamedTuple):
    state: Array  # [..., D + Z]
    posterior: Any  # from which its z was drawn


class RowStates(NamedTuple):
    """What following a window adds to each of its rows, as the row's `extras`."""

    first: Array  # whether the row has no history: it begins the window, or an episode
    before: Belief  # s, in which the action was taken
    after: Belief  # s′, which has seen the next observation, even a terminal one


class RSSM(LatentVariableModel):
    """Its state, and the learner's features, are concat(h, z): [B, D + Z]."""

    Options = RSSMOptions

    def __init__(self, options: RSSMOptions, task: Task) -> None:
        super().__init__(options, task)
        network = options.network
        outer = network.model_copy(update={"hidden_layers": options.encoder_layers})
        prior_layers = network.hidden_layers if options.prior_layers is None else options.prior_layers
        self.units = options.recurrent_units
        self.latents = make_latents(options)
        self.decoder = Decoder(options, outer, task, "symlog")
        grid = self.decoder.grid
        self.encoder = Network(partial(convolve, outer, grid) if grid else lambda o: dense(hidden_layers(outer, o)[0]))
        is_gru = options.core == "gru"
        self.core = Network(partial(gru_core, network) if is_gru else partial(block_core, network, options.blocks))
        self.prior = MLP(network.model_copy(update={"hidden_layers": prior_layers}), self.latents.outputs)
        self.posterior = MLP(network, self.latents.outputs)

    def init(self, key: Array) -> dict[str, Params]:
        keys = iter(jax.random.split(key, 6))
        state, obs = self.initial_carry(1), jnp.zeros((1, self.obs_size))
        h, z = self._split(state)
        encoder = self.encoder.init(next(keys), obs)
        return {
            "encoder": encoder,
            "core": self.core.init(next(keys), h, z, self.action_input(self.no_action())),
            "prior": self.prior.init(next(keys), h),
            "posterior": self.posterior.init(next(keys), h, self.encoder(encoder, obs)),
            "decoder": self.decoder.init(next(keys), state),
            **self.init_heads(next(keys), state),
        }

    def initial_carry(self, num_envs: int) -> Array:
        return jnp.zeros((num_envs, self.units + self.latents.size))

    def observe(self, params: Params, carry: Array, percept: Percept, key: Array) -> tuple[Array, Array]:
        history = carry, dense(self.action_input(percept.last_action))
        state, action = select(percept.first, jax.tree.map(jnp.zeros_like, history), history)
        state = self._correct(params, self._advance(params, state, action), self._embed(params, percept.obs), key).state
        return state, state

    def step(self, params: Params, state: Array, action: Array, key: Array) -> Array:
        h = self._advance(params, state, self.action_input(action))
        return jnp.concatenate([h, dense(self.latents.sample(key, self._prior(params, h)))], axis=-1)

    def head_inputs(self, states: Array, actions: Array, next_states: Array) -> tuple[Features, ...]:
        if self.options.head_input == "arrival":
            return (next_states,)
        return self._split(next_states)[0], self._split(states)[1]

    def follow(self, params: Params, windows: Transition, key: Array) -> Transition:
        batch, length = windows.reward.shape
        fresh_key, scan_key = jax.random.split(key)
        by_time = jax.tree.map(lambda x: x.swapaxes(0, 1), windows._replace(extras=episode_starts(windows)))
        rows, actions = as_rows(by_time), dense(self.action_input(by_time.action))

        # A state with no history needs no scan, so every row gets one, in case it is a first.
        h = self._advance(params, self.initial_carry(1), jnp.zeros_like(actions[0, :1]))
        fresh = self._correct(params, jnp.repeat(h, batch * length, 0), self._embed(params, rows.obs), fresh_key)
        fresh, embedded = jax.tree.map(
            lambda x: x.reshape(length, batch, *x.shape[1:]), (fresh, self._embed(params, rows.next_obs))
        )

        def read_row(previous: Belief, row: tuple[Array, Belief, Array, Array, Array]) -> tuple[Belief, RowStates]:
            first, fresh, action, embedded, key = row
            before = select(first, fresh, previous)
            after = self._correct(params, self._advance(params, before.state, action), embedded, key)
            return after, RowStates(first, before, after)

        inputs = by_time.extras, fresh, actions, embedded, jax.random.split(scan_key, length)
        _, states = jax.lax.scan(read_row, jax.tree.map(lambda x: jnp.zeros_like(x[0]), fresh), inputs)
        return windows._replace(extras=jax.tree.map(lambda x: x.swapaxes(0, 1), states))

    def loss(self, params: Params, hyper: Hyper, rows: Transition, key: Array) -> tuple[Array, Metrics]:
        """Every observation counts once: as a row's next one, or as the first one of its episode or window."""
        first, before, after = rows.extras
        arrival = self._state_losses(params, hyper, after, rows.next_obs)
        fresh = self._state_losses(params, hyper, before, rows.obs)
        terms = {name: arrival[name] + jnp.where(first, fresh[name], 0) for name in arrival}
        terms = jax.tree.map(jnp.mean, terms | self.head_losses(params, before.state, rows, after.state))
        return weighted_sum(terms, hyper), terms | {"kl": arrival["kl"].mean()}

    def starts(self, params: Params, rows: Transition, key: Array) -> Array:
        return rows.extras.before.state

    def arrivals(self, params: Params, rows: Transition, key: Array) -> Array:
        return rows.extras.after.state

    def differentiable_states(self, params: Params, rows: Transition, key: Array) -> tuple[Array, Array, Array]:
        before, after = rows.extras.before.state, rows.extras.after.state
        h = self._split(after)[0]
        guess = self.latents.differentiable_sample(jax.random.fold_in(key, 2), self._prior(params, h))
        return before, after, jnp.concatenate([h, guess], axis=-1)

    def beliefs(self, params: Params, rows: Transition, key: Array) -> tuple[Any, Any]:
        after = rows.extras.after
        return after.posterior, self._prior(params, self._split(after.state)[0])

    def _state_losses(self, params: Params, hyper: Hyper, belief: Belief, obs: Array) -> Metrics:
        """Each [B]."""
        latents, (state, posterior) = self.latents, belief
        prior = self._prior(params, self._split(state)[0])
        weights = hyper["kl_prior_weight"], hyper["kl_posterior_weight"]
        return {
            "obs_loss": self.decoder.loss(params["decoder"], state, self.decoder.prepare(obs)),
            "kl_loss": balanced_kl(latents, posterior, prior, *weights, hyper["free_nats"]),
            "entropy_loss": latents.kl(posterior, latents.uninformed(posterior)),
            "kl": latents.kl(posterior, prior),
        }

    def _embed(self, params: Params, obs: Array) -> Array:
        return self.encoder(params["encoder"], self.decoder.prepare(obs))

    def _advance(self, params: Params, state: Array, action: Features) -> Array:
        return self.core(params["core"], *self._split(state), action)

    def _prior(self, params: Params, h: Array) -> Any:
        return self.latents.prior(self.prior(params["prior"], h))

    def _correct(self, params: Params, h: Array, embedded: Array, key: Array) -> Belief:
        posterior = self.latents.posterior(self.posterior(params["posterior"], h, embedded))
        return Belief(jnp.concatenate([h, self.latents.differentiable_sample(key, posterior)], axis=-1), posterior)

    def _split(self, state: Array) -> tuple[Array, Array]:
        return state[..., : self.units], state[..., self.units :]
