"""An ensemble of probabilistic models of the next observation (Chua et al., 2018, PETS).

The members' disagreement lowers the trust in a rollout (Buckman et al., 2018, STEVE), and is a bonus to explore by
(Sekar et al., 2020, Plan2Explore) or a penalty offline (Yu et al., 2020, MOPO).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.lax import stop_gradient

from environments.task import Task
from worldmodel.config.options.models import EnsembleOptions
from worldmodel.maths.distributions import bernoulli_nll, gaussian_nll
from worldmodel.maths.kernels import inverse_cdf
from worldmodel.maths.pytrees import Hyper, Metrics, Params, gradient_only
from worldmodel.maths.scales import Scale, Statistics, along, deviation, no_moments, update_moments
from worldmodel.models.heads import ModelWithHeads, weighted_sum
from worldmodel.models.rollouts import TRUSTED, ImaginedStep
from worldmodel.models.statistics import STATISTICS, fading, with_rows
from worldmodel.networks.layers import MLP
from worldmodel.networks.observations import flatten
from worldmodel.networks.one_hot import Features
from worldmodel.replay.ring import Transition

SMALLEST_STD = 0.01
STD_WEIGHT = 0.1  # small, so that the shared layers serve the mean
FIRST_DISAGREEMENT = 0.1
LEAST_USUAL = 0.01  # a floor, so that tiny disagreements do not cost trust or earn a bonus
LARGEST_DISAGREEMENT = 10.0  # that a bonus or a penalty counts
SHOCK_CHANCE = 0.1
UNBOUNDED_RANGES = 100.0


class MemberOutputs(NamedTuple):
    """Each [..., O]. An entry that has only ever had two values has a logit; any other, a mean and a deviation."""

    mean: Array  # of the change, in deviations from the mean change
    std: Array
    logit: Array  # of taking the higher value


class Entries(NamedTuple):
    """What is known beforehand of the O numbers that members predict."""

    whole: np.ndarray  # [O]
    one_hot_places: list[slice]

    @property
    def size(self) -> int:
        return len(self.whole)


class Ensemble(ModelWithHeads):
    """Its state is the flat observation [B, O], in its own units. M counts the members."""

    Options = EnsembleOptions

    def __init__(self, options: EnsembleOptions, task: Task) -> None:
        super().__init__(options, task, options.network.model_copy(update={"hidden_units": options.head_units}))
        self.entries = self._entries()
        self.normalizes, self.input_size = True, self.entries.size
        self.member = MLP(options.network, 2 * self.entries.size, output_scale=0.1)
        self.linear = MLP(options.network.model_copy(update={"hidden_layers": 0}), self.entries.size, output_scale=0.0)

    def _entries(self) -> Entries:
        return Entries(np.resize(self.task.observations.whole, self.obs_size), self.task.one_hot_places)

    def init(self, key: Array) -> dict[str, Params]:
        heads_key, *keys = jax.random.split(key, self.options.members + 1)
        obs, action = jnp.zeros((1, self.input_size)), self.action_input(self.no_action())
        networks = {"members": self.member} | ({"linear": self.linear} if self.options.linear else {})
        params = {
            name: {str(number): network.init(key, obs, action) for number, key in enumerate(keys)}
            for name, network in networks.items()
        }
        statistics = self.init_scales()
        if self.options.shocks:
            statistics["terminated"] = no_moments(1)
        return params | {
            "usual_disagreement": {"log": jnp.zeros(())},
            **self.init_heads(heads_key, obs),
            STATISTICS: statistics,
        }

    def init_scales(self) -> dict[str, Statistics]:
        return super().init_scales() | {"change": no_moments(self.obs_size)}

    def on_rows(self, params: Params, rows: Transition) -> Params:
        statistics = self._scales_after(params[STATISTICS], rows)
        if self.options.shocks:
            statistics["terminated"] = update_moments(statistics["terminated"], 1.0 * rows.terminated[:, None])
        return params | {STATISTICS: statistics}

    def _scales_after(self, statistics: Params, rows: Transition) -> Params:
        change = update_moments(statistics["change"], flatten(rows.next_obs) - flatten(rows.obs))
        return with_rows(statistics, rows, self.scale_rows) | {"change": change}

    def head_inputs(self, states: Array, actions: Array, next_states: Array) -> tuple[Features, ...]:
        return states, self.action_input(actions), next_states

    def loss(self, params: Params, hyper: Hyper, rows: Transition, key: Array) -> tuple[Array, Metrics]:
        """The mean over rows (o, a, r, o′, c) [B, ...] of

            obs_weight · Σ over members and entries of
                Huber(μ − Δ) / δ − 0.1 · sg σ · log N(Δ; sg μ, σ)   where Δ is the standardised change, or
                − log Bernoulli(o′ is the higher value)             for an entry with only two values
            − reward_weight · log p(r | o, a, o′) − continuation_weight · log p(c | o, a, o′)
            + d / u + log u

        δ is the option `huber`. sg stops the gradient, so that a member cannot excuse its error as noise.
        The factor σ keeps one surprise at a small σ from wrecking the shared layers (Seitzer et al., 2022, β-NLL).
        The last term makes u, the usual disagreement, the mean of the disagreement d on real rows.
        """
        obs, next_obs = flatten(rows.obs), flatten(rows.next_obs)
        predictions = self.predict(params, obs, rows.action)
        terms = self.head_losses(params, obs, rows, next_obs)
        terms["obs_loss"] = self._prediction_loss(params, predictions, obs, next_obs)
        return self._weighted(params, hyper, terms, predictions)

    def _prediction_loss(
        self, params: Params, predictions: MemberOutputs, obs: Array, next_obs: Array, std_weight: float = STD_WEIGHT
    ) -> Array:
        """[B]: the sum over members and entries in `loss`."""
        scale, change = params[STATISTICS]["obs"], params[STATISTICS]["change"]
        target = Scale(change["mean"], deviation(change)).standardised(next_obs - obs)[None]
        mean, std, logit = predictions
        error = optax.huber_loss(mean - target, delta=self.options.huber) / self.options.huber
        real = error + std_weight * stop_gradient(std) * gaussian_nll(stop_gradient(mean), std, stop_gradient(target))
        flag = bernoulli_nll(logit, 1.0 * (next_obs > scale["low"][None])[None])
        return jnp.where(along(real, scale["two_valued"]), flag, real).sum(axis=(0, 2))

    def _weighted(
        self, params: Params, hyper: Hyper, terms: Metrics, predictions: MemberOutputs
    ) -> tuple[Array, Metrics]:
        terms = jax.tree.map(jnp.mean, terms)
        disagreement, usual = stop_gradient(self._spread(params, predictions)).mean(), self._usual(params)
        tracking = disagreement / usual + jnp.log(usual)
        return weighted_sum(hyper, terms) + gradient_only(tracking), terms | {"disagreement": disagreement}

    def predict(self, params: Params, obs: Array, action: Array) -> MemberOutputs:
        """Every member's, each [M, B, O]."""
        inputs = self.scaled_obs(params, obs), self.action_input(action)
        outputs = [self.member(params["members"][str(number)], *inputs) for number in range(self.options.members)]
        first, second = jnp.split(jnp.stack(outputs), 2, axis=-1)
        if self.options.linear:
            first += jnp.stack([self.linear(params["linear"][str(number)], *inputs) for number in range(len(first))])
        std = SMALLEST_STD + jax.nn.softplus(second)  # an exponential would overflow where this is a flag's logit
        # The second term lets a flag keep its value without the hidden layers having to copy it.
        sign = jnp.where(obs[:, : self.entries.size] > params[STATISTICS]["obs"]["low"][None], 1, -1)
        return MemberOutputs(first, std, first + (second + 1) * sign[None])

    def member_disagreement(self, params: Params, state: Array, action: Array) -> Array:
        return self._spread(params, self.predict(params, state, action)) / self._usual(params)

    def unbounded(self, params: Params) -> Params:
        if (seen := params[STATISTICS].get("obs")) is None:
            return params
        room = UNBOUNDED_RANGES * (seen["high"] - seen["low"]) * (1 - seen["two_valued"])
        seen = seen | {"low": seen["low"] - room, "high": seen["high"] + room}
        return params | {STATISTICS: params[STATISTICS] | {"obs": seen}}

    def step(self, params: Params, state: Array, action: Array, key: Array) -> Array:
        return self._sample(params, state, action, self.predict(params, state, action), 1.0, key)

    def imagine_step(self, params: Params, hyper: Hyper, state: Array, action: Array, key: Array) -> ImaginedStep:
        """At disagreement d, the reward gains (bonus · fading · (d − 1) − penalty · max(d − 1, 0)) typical rewards.

        The step is trusted by 1 / (1 + (d / max_disagreement)⁴).
        """
        predictions = self.predict(params, state, action)
        noise = hyper["noise"] * self._shocks(params, hyper, len(state), key)
        next_state = self._sample(params, state, action, predictions, noise, key)
        reward, continuation = self.outcomes(params, state, action, next_state)
        disagreement = self._spread(params, predictions) / self._usual(params)
        excess = jnp.minimum(disagreement, LARGEST_DISAGREEMENT) - 1
        bonus = hyper["bonus"] * fading(params[STATISTICS], hyper)
        shaping = bonus * excess - hyper["penalty"] * jnp.maximum(excess, 0)
        trust = 1 / (1 + (disagreement / hyper["max_disagreement"]) ** 4)
        extras = {"disagreement": disagreement, TRUSTED: trust}
        return ImaginedStep(next_state, reward + shaping * self.reward_unit(params), continuation, extras)

    def _shocks(self, params: Params, hyper: Hyper, rows: int, key: Array) -> Array | float:
        """Factors [B, 1] on the noise. Real errors have heavy tails, and a policy that never imagines one falls."""
        if not self.options.shocks:
            return 1.0
        statistics = params[STATISTICS]
        can_end = statistics["terminated"]["mean"][0] > 0
        is_hit = jax.random.bernoulli(jax.random.fold_in(key, 1), SHOCK_CHANCE, (rows, 1))
        return 1 + (self.options.shocks - 1) * (1 - fading(statistics, hyper)) * (can_end & is_hit)

    def _sample(
        self, params: Params, obs: Array, action: Array, predictions: MemberOutputs, noise: Array | float, key: Array
    ) -> Array:
        """Entries stay within the `margin` of the range that they have had."""
        scale, change = params[STATISTICS]["obs"], params[STATISTICS]["change"]
        mean, std, logit, uniform = self._for_each_row(predictions, key)
        low, high, unit = scale["low"][None], scale["high"][None], deviation(change)[None]
        margin = self.options.margin * (high - low) * ~self.entries.whole[None]
        expected = jnp.clip(obs + change["mean"][None] + unit * mean, low - margin, high + margin)
        real = expected + noise * unit * std * jnp.sqrt(2) * jax.lax.erf_inv(2 * uniform - 1)
        real = jnp.clip(real, low - margin, high + margin)
        if self.entries.whole.any():  # a symbol between two others means nothing, and the heads have never seen one
            real = jnp.where(self.entries.whole[None], jnp.round(real), real)
        is_set = uniform < jax.nn.sigmoid(logit)
        for place in self.entries.one_hot_places:  # exactly one of these is set
            logits = jnp.where((high > low)[:, place], jax.nn.log_sigmoid(logit[:, place]), -1e9)
            drawn = inverse_cdf(logits, uniform[:, place.start])
            is_set = is_set.at[:, place].set(jax.nn.one_hot(drawn, logits.shape[1], dtype=bool))
        return jnp.where(scale["two_valued"][None], jnp.where(is_set, high, low), real)

    def _for_each_row(self, predictions: MemberOutputs, key: Array) -> tuple[Array, ...]:
        """Each [B, O]: the prediction of a member drawn for each row, or their `average`; and a uniform draw."""
        _, rows, entries = predictions.mean.shape
        draws = jax.random.uniform(key, (rows, entries + 1), minval=1e-6, maxval=1 - 1e-6)
        member = (draws[:, :1] * self.options.members).astype(jnp.int32)
        chosen = member[None] == jnp.arange(self.options.members)[:, None, None]
        least, uniform = self.options.least_chance, draws[:, 1:]
        uniform = jnp.clip(uniform, least, 1 - least) if least else uniform
        shares = 1 / self.options.members if self.options.average else chosen
        return *((shares * x).sum(axis=0) for x in predictions), uniform

    def _spread(self, params: Params, predictions: MemberOutputs) -> Array:
        """[B]: the root mean square over entries of the deviation among the members' expectations."""
        two_valued = along(predictions.mean, params[STATISTICS]["obs"]["two_valued"])
        expected = jnp.where(two_valued, 2 * jax.nn.sigmoid(predictions.logit), predictions.mean)
        return jnp.sqrt(expected.var(axis=0).mean(axis=-1) + 1e-8)

    def _usual(self, params: Params) -> Array:
        return LEAST_USUAL + FIRST_DISAGREEMENT * jnp.exp(params["usual_disagreement"]["log"])
