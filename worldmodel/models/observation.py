"""A model that predicts the next observation directly: the "simple model" of Young et al. (2022)."""

import jax
import jax.numpy as jnp
from jax import Array

from environments.task import Task
from worldmodel.config.options.models import ObservationModelOptions
from worldmodel.maths.distributions import bernoulli_nll, gaussian_nll
from worldmodel.maths.pytrees import Hyper, Metrics, Params
from worldmodel.maths.scales import Scale, deviation, no_moments, update_moments
from worldmodel.models.heads import ModelWithHeads, weighted_sum
from worldmodel.models.statistics import STATISTICS
from worldmodel.networks.layers import MLP
from worldmodel.networks.observations import flatten
from worldmodel.replay.ring import Transition


class ObservationModel(ModelWithHeads):
    """Its state is the flat observation [B, O].

    For binary observations the network gives the next one's logits. For real ones it gives the change, in
    standard deviations from the mean change: in raw units a step is too small beside the unit noise.
    """

    Options = ObservationModelOptions
    knows_terminal_obs = False

    def __init__(self, options: ObservationModelOptions, task: Task) -> None:
        super().__init__(options, task)
        self.binary = (options.obs_loss or ("bernoulli" if task.obs_spec.dtype == bool else "gaussian")) == "bernoulli"
        self.samples = (options.next_obs or ("sample" if self.binary else "mode")) == "sample"
        self.dynamics = MLP(options.network, self.obs_size)

    def init(self, key: Array) -> dict[str, Params]:
        dynamics_key, heads_key = jax.random.split(key)
        obs = jnp.zeros((1, self.obs_size))
        params = {"next_obs": self.dynamics.init(dynamics_key, obs, self.action_input(self.no_action()))}
        statistics = self.init_scales() | ({} if self.binary else no_moments(self.obs_size))
        return params | self.init_heads(heads_key, obs) | ({STATISTICS: statistics} if statistics else {})

    def on_rows(self, params: Params, rows: Transition) -> Params:
        params = super().on_rows(params, rows)
        if self.binary:
            return params
        change = flatten(rows.next_obs) - flatten(rows.obs)
        return params | {STATISTICS: params[STATISTICS] | update_moments(params[STATISTICS], change, ~rows.terminated)}

    def loss(self, params: Params, hyper: Hyper, rows: Transition, key: Array) -> tuple[Array, Metrics]:
        """The loss of Young et al. (2022), as a mean over rows (o, a, r, o′, c) [B, ...]:

            − obs_weight · c · log p(o′ | o, a)
            − reward_weight · log p(r | o, a)
            − continuation_weight · log p(c | o, a)

        c is 0 where the row terminated.
        """
        obs, next_obs = flatten(rows.obs), flatten(rows.next_obs)
        prediction = self._predict(params, obs, rows.action)
        if self.binary:
            nll = bernoulli_nll(prediction, next_obs)
        else:
            nll = gaussian_nll(prediction, 1.0, self._change_scale(params).standardised(next_obs - obs))
        terms = self.head_losses(params, obs, rows) | {"obs_loss": jnp.where(rows.terminated, 0, nll.sum(-1))}
        terms = jax.tree.map(jnp.mean, terms)
        return weighted_sum(hyper, terms), terms

    def step(self, params: Params, state: Array, action: Array, key: Array) -> Array:
        prediction = self._predict(params, state, action)
        if self.binary:
            ones = jax.random.bernoulli(key, jax.nn.sigmoid(prediction)) if self.samples else prediction > 0
            return ones.astype(jnp.float32)
        if self.samples:
            prediction += jax.random.normal(key, prediction.shape)
        return state + self._change_scale(params).in_own_units(prediction)

    def differentiable_states(self, params: Params, rows: Transition, key: Array) -> tuple[Array, Array, Array]:
        """Only the guess depends on the parameters. For binary observations it is each entry's probability."""
        obs = flatten(rows.obs)
        if not self.binary:
            return obs, flatten(rows.next_obs), self.step(params, obs, rows.action, key)
        logits = self._predict(params, obs, rows.action)
        return obs, flatten(rows.next_obs), jax.nn.sigmoid(logits)

    def _predict(self, params: Params, obs: Array, action: Array) -> Array:
        return self.dynamics(params["next_obs"], self.scaled_obs(params, obs), self.action_input(action))

    def _change_scale(self, params: Params) -> Scale:
        moments = params[STATISTICS]
        floor: Array | float = 1e-4
        if self.normalizes:  # a change that is always the same differs by rounding, which must not count as an error
            floor = 1e-20 + 1e-6 * jnp.maximum(-moments["obs"]["low"], moments["obs"]["high"])
        return Scale(moments["mean"], deviation(moments), floor, if_constant=floor)
