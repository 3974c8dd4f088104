"""The recurrent state-space model of Hafner et al. (2023), "Mastering Diverse Domains through World Models".

Core        h′ = f(h, z, a)
Posterior   z ~ q(z | h, o)
Prior       z ~ p(z | h)
Heads       p(o | h, z), p(r | h, z) and p(c | h, z)
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from environments.batch import select
from environments.task import Task
from worldmodel.config.options.models import RSSMOptions
from worldmodel.config.options.networks import NetworkOptions
from worldmodel.maths.kernels import only_where
from worldmodel.maths.pytrees import Distribution, Hyper, Metrics, Params, by_time
from worldmodel.models.contract import TimeStep
from worldmodel.models.heads import ModelWithDecoder, weighted_sum
from worldmodel.models.latent_variables import make_latents
from worldmodel.networks.layers import (
    MLP,
    BlockLinear,
    Network,
    hidden_layer,
    norm_and_activate,
    weight_initialiser,
)
from worldmodel.networks.observations import Decoder, encoder
from worldmodel.networks.one_hot import Features, dense
from worldmodel.replay.replay import Stored, without_history
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows

FIRSTS_AT_ONCE = 8  # of episodes' first observations, which are read apart from the rest


class Belief(NamedTuple):
    state: Array  # [..., D + Z]
    posterior: Distribution  # from which its z was drawn


class RowStates(NamedTuple):
    """What observing a window adds to each of its rows, as the row's `extras`."""

    first: Array  # whether the row has no history: it begins the window, or an episode
    before: Belief  # s, in which the action was taken
    after: Belief  # s′, which has seen the next observation, even a terminal one


class RSSM(ModelWithDecoder):
    """Its state, and the learner's features, are concat(h, z): [B, D + Z]."""

    Options = RSSMOptions

    def __init__(self, options: RSSMOptions, task: Task) -> None:
        super().__init__(options, task)
        network = options.network
        outer = network.model_copy(update={"hidden_layers": options.encoder_layers})
        prior_layers = network.hidden_layers if options.prior_layers is None else options.prior_layers
        self.units = options.recurrent_units
        self.stores_states = options.stored_states
        self.latents = make_latents(options)
        self.decoder = Decoder(options, outer, task, "symlog")
        self.encoder = encoder("agent.model.encoder", options, outer, task)
        is_gru = options.core == "gru"
        self.core = Network(partial(gru_core, network) if is_gru else partial(block_core, network, options.blocks))
        self.prior = MLP(network.model_copy(update={"hidden_layers": prior_layers}), self.latents.outputs)
        self.posterior = MLP(network, self.latents.outputs)

    def init(self, key: Array) -> dict[str, Params]:
        keys = iter(jax.random.split(key, 6))
        state, obs = self.initial_carry(1), jnp.zeros((1, self.obs_size))
        h, z = self._split(state)
        encoder_params = self.encoder.init(next(keys), obs)
        return {
            "encoder": encoder_params,
            "core": self.core.init(next(keys), h, z, self.action_input(self.no_action())),
            "prior": self.prior.init(next(keys), h),
            "posterior": self.posterior.init(next(keys), h, self.encoder(encoder_params, obs)),
            "decoder": self.decoder.init(next(keys), state),
            **self.init_heads(next(keys), state),
            **self.init_statistics(),
        }

    def initial_carry(self, num_envs: int) -> Array:
        return jnp.zeros((num_envs, self.units + self.latents.size))

    def observe(self, params: Params, carry: Array, timestep: TimeStep, key: Array) -> tuple[Array, Array]:
        history = carry, dense(self.action_input(timestep.last_action))
        state, action = select(timestep.first, jax.tree.map(jnp.zeros_like, history), history)
        state = self._correct(
            params, self._advance(params, state, action), self._embed(params, timestep.obs), key
        ).state
        return state, state

    def step(self, params: Params, state: Array, action: Array, key: Array) -> Array:
        h = self._advance(params, state, self.action_input(action))
        return jnp.concatenate([h, dense(self.latents.sample(key, self._prior(params, h)))], axis=-1)

    def head_inputs(self, states: Array, actions: Array, next_states: Array) -> tuple[Features, ...]:
        if self.options.head_input == "arrival":
            return (next_states,)
        return self._split(next_states)[0], self._split(states)[1]

    def observe_windows(self, params: Params, windows: Transition, key: Array) -> Transition:
        batch, length = windows.reward.shape
        fresh_key, scan_key = jax.random.split(key)
        firsts, stored = without_history(windows), windows.extras
        steps = by_time(windows._replace(extras=firsts))
        rows, actions = as_rows(steps), dense(self.action_input(steps.action))

        # A state with no history needs no scan, so every row gets one, in case it is a first.
        h = self._advance(params, self.initial_carry(1), jnp.zeros_like(actions[0, :1]))
        embedded = self._of_firsts(rows.extras, partial(self._embed, params), rows.obs)
        fresh = self._correct(params, jnp.repeat(h, batch * length, 0), embedded, fresh_key)
        fresh, embedded = jax.tree.map(
            lambda x: x.reshape(length, batch, *x.shape[1:]), (fresh, self._embed(params, rows.next_obs))
        )

        def read_row(previous: Belief, row: tuple[Array, Belief, Array, Array, Array]) -> tuple[Belief, RowStates]:
            first, fresh, action, embedded, key = row
            before = select(first, fresh, previous)
            after = self._correct(params, self._advance(params, before.state, action), embedded, key)
            return after, RowStates(first, before, after)

        inputs = steps.extras, fresh, actions, embedded, jax.random.split(scan_key, length)
        start = jax.tree.map(lambda x: jnp.ones_like(x[0]), fresh)
        start = start._replace(state=stored.states[:, 0]) if isinstance(stored, Stored) else start
        _, states = jax.lax.scan(read_row, start, inputs)
        return windows._replace(extras=by_time(states))

    def loss(self, params: Params, hyper: Hyper, rows: Transition, key: Array) -> tuple[Array, Metrics]:
        """DreamerV3's prediction, dynamics and representation losses, as a mean over observed rows [B, ...]:

            − obs_weight · log p(o | h, z) − reward_weight · log p(r | h, z) − continuation_weight · log p(c | h, z)
            + kl_prior_weight · max(free_nats, KL(sg q(z | h, o) ‖ p(z | h)))
            + kl_posterior_weight · max(free_nats, KL(q(z | h, o) ‖ sg p(z | h)))
            + entropy_weight · KL(q(z | h, o) ‖ uniform, or N(0, I))

        sg stops the gradient. The last term is not DreamerV3's, and is off by default.
        """
        kl, (first, before, after) = self.latents.kl, rows.extras

        def obs_loss(state: Array, obs: Array) -> Array:
            return self.decoder.loss(params["decoder"], state, self.prepared_obs(params, obs))

        def losses_of(belief: Belief, prediction: Array) -> Metrics:
            state, posterior = belief
            prior = self._prior(params, self._split(state)[0])
            dynamics = jnp.maximum(kl(stop_gradient(posterior), prior), hyper["free_nats"])
            representation = jnp.maximum(kl(posterior, stop_gradient(prior)), hyper["free_nats"])
            return {
                "obs_loss": prediction,
                "kl_loss": hyper["kl_prior_weight"] * dynamics + hyper["kl_posterior_weight"] * representation,
                "entropy_loss": kl(posterior, self.latents.uninformed(posterior)),
                "kl": kl(posterior, prior),  # only logged
            }

        # Every observation counts once: as a row's next one, or as the first one of its episode or window.
        of_next = losses_of(after, obs_loss(after.state, rows.next_obs))
        of_first = losses_of(before, self._of_firsts(first, obs_loss, before.state, rows.obs))
        terms = {name: of_next[name] + jnp.where(first, of_first[name], 0) for name in of_next}
        terms = jax.tree.map(jnp.mean, terms | self.head_losses(params, before.state, rows, after.state))
        return weighted_sum(hyper, terms), terms | {"kl": of_next["kl"].mean()}

    def starts(self, params: Params, rows: Transition, key: Array) -> Array:
        return rows.extras.before.state

    def states_to_store(self, observed: Transition) -> Array | None:
        return observed.extras.before.state if self.stores_states else None

    def features_after(self, params: Params, rows: Transition, key: Array) -> Array:
        return rows.extras.after.state

    def differentiable_states(self, params: Params, rows: Transition, key: Array) -> tuple[Array, Array, Array]:
        before, after = rows.extras.before.state, rows.extras.after.state
        h = self._split(after)[0]
        guess = self.latents.differentiable_sample(jax.random.fold_in(key, 2), self._prior(params, h))
        return before, after, jnp.concatenate([h, guess], axis=-1)

    def beliefs(self, params: Params, rows: Transition, key: Array) -> tuple[Distribution, Distribution]:
        after = rows.extras.after
        return after.posterior, self._prior(params, self._split(after.state)[0])

    def _of_firsts(self, first: Array, function: Callable[..., Array], *inputs: Array) -> Array:
        """Any other row's observation is the row before's next one. An image is too dear to be read twice."""
        if not self.decoder.images:
            return function(*inputs)
        return only_where(first, function, inputs, math.gcd(len(first), FIRSTS_AT_ONCE))

    def _embed(self, params: Params, obs: Array) -> Array:
        return self.encoder(params["encoder"], self.prepared_obs(params, obs))

    def _advance(self, params: Params, state: Array, action: Features) -> Array:
        return self.core(params["core"], *self._split(state), action)

    def _prior(self, params: Params, h: Array) -> Distribution:
        return self.latents.prior(self.prior(params["prior"], h))

    def _correct(self, params: Params, h: Array, embedded: Array, key: Array) -> Belief:
        posterior = self.latents.posterior(self.posterior(params["posterior"], h, embedded))
        return Belief(jnp.concatenate([h, self.latents.differentiable_sample(key, posterior)], axis=-1), posterior)

    def _split(self, state: Array) -> tuple[Array, Array]:
        return state[..., : self.units], state[..., self.units :]


def gru_core(options: NetworkOptions, h: Array, z: Array, action: Features) -> Array:
    inputs, units = jnp.concatenate([z, dense(action)], axis=-1), h.shape[-1]
    gru = hk.GRU(units, weight_initialiser(options, inputs.shape[-1]), weight_initialiser(options, units))
    return gru(inputs, h)[0]


def block_core(options: NetworkOptions, blocks: int, h: Array, z: Array, action: Features) -> Array:
    """DreamerV3's GRU. Its large matrices are block-diagonal; the blocks meet in the small shared input."""
    shared = jnp.concatenate([hidden_layer(options, x) for x in (h, z, action)], axis=-1)
    h_blocks, size = jnp.split(h, blocks, axis=-1), h.shape[-1] // blocks
    hidden = BlockLinear(options, size)([jnp.concatenate([block, shared], axis=-1) for block in h_blocks])
    x = norm_and_activate(options, jnp.concatenate(hidden, axis=-1))
    gates = BlockLinear(options, 3 * size)(jnp.split(x, blocks, axis=-1))
    return jnp.concatenate(list(map(_gated, h_blocks, gates)), axis=-1)


def _gated(h: Array, gates: Array) -> Array:
    reset, candidate, update = jnp.split(gates, 3, axis=-1)
    share = jax.nn.sigmoid(update - 1)
    return (1 - share) * h + share * jnp.tanh(jax.nn.sigmoid(reset) * candidate)
