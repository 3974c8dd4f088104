"""What all of our learned models have: reward and continuation heads, and the running scales of their data."""

from abc import abstractmethod
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from environments.task import Task
from worldmodel.config.options.models import LearnedModelOptions
from worldmodel.config.options.networks import NetworkOptions
from worldmodel.maths.distributions import bernoulli_nll
from worldmodel.maths.pytrees import Distribution, Hyper, Metrics, Params, State
from worldmodel.maths.scales import Scale, Statistics, magnitude, no_statistics
from worldmodel.models.contract import TrainedModel
from worldmodel.models.latent_variables import CategoricalLatents, Latents
from worldmodel.models.statistics import STATISTICS, network_inputs, with_rows
from worldmodel.networks.heads import scalar_head
from worldmodel.networks.layers import MLP
from worldmodel.networks.observations import Decoder, flatten
from worldmodel.networks.one_hot import Features
from worldmodel.replay.ring import Transition

# Terms whose weight is not named after them. The KL's two halves come weighted.
_WEIGHTS = {"forecast_loss": "obs_weight", "event_loss": "obs_weight", "kl_loss": ""}


def weighted_sum(hyper: Hyper, terms: Metrics) -> Array:
    """Each term `NAME_loss`, times the option `NAME_weight` if there is one. Other metrics are only logged."""
    total = jnp.zeros(())
    for name, term in terms.items():
        if name.endswith("_loss"):
            total += term * hyper.get(_WEIGHTS.get(name, name.replace("_loss", "_weight")), 1)
    return total


class ModelWithHeads(TrainedModel):
    def __init__(self, options: LearnedModelOptions, task: Task, network: NetworkOptions | None = None) -> None:
        super().__init__(options, task)
        self.reward_head = scalar_head(network or options.network, options.reward_head)
        self.head = MLP(network or options.network, 1)  # of the continuation's logit
        self.normalizes = getattr(options, "normalize_data", False)
        self.scale_rows = getattr(options, "scale_rows", None)
        self.has_final_reward = getattr(options, "final_reward", False)

    def init_scales(self) -> dict[str, Statistics]:
        """Entries for the model's statistics."""
        return {"obs": no_statistics(self.obs_size), "reward": no_statistics(1)} if self.normalizes else {}

    def on_rows(self, params: Params, rows: Transition) -> Params:
        return params | {STATISTICS: with_rows(params[STATISTICS], rows)} if self.normalizes else params

    def scaled_obs(self, params: Params, obs: Array) -> Array:
        """Flat observations [..., O] as the networks take them."""
        return network_inputs(params[STATISTICS], obs, self.scale_rows) if self.normalizes else obs

    def head_inputs(self, states: State, actions: Array, next_states: State) -> tuple[Features, ...]:
        return states, self.action_input(actions)

    def init_heads(self, key: Array, state: State) -> dict[str, Params]:
        reward_key, continuation_key = jax.random.split(key)
        inputs = self.head_inputs(state, self.no_action(), state)
        heads = {
            "reward": self.reward_head.init(reward_key, *inputs),
            "continuation": self.head.init(continuation_key, *inputs),
        }
        if self.has_final_reward:
            heads["final_reward"] = self.reward_head.init(jax.random.fold_in(key, 2), *inputs)
        return heads

    def outcomes(self, params: Params, states: State, actions: Array, next_states: State) -> tuple[Array, Array]:
        """With a final reward, a goal's prize is paid exactly as often as the goal ends the episode."""
        inputs = self._scaled_inputs(params, states, actions, next_states)
        continuation = jax.nn.sigmoid(self.head(params["continuation"], *inputs)[..., 0])
        reward = self.reward_head.mean(self.reward_head(params["reward"], *inputs))
        if self.has_final_reward:
            final = self.reward_head.mean(self.reward_head(params["final_reward"], *inputs))
            reward = continuation * reward + (1 - continuation) * final
        return reward * self.reward_unit(params), continuation

    def head_losses(self, params: Params, states: State, rows: Transition, next_states: State = None) -> Metrics:
        """−log p(r) and −log p(c) of each row, [B]. A time limit is no termination, so it is never learned as one."""
        inputs = self._scaled_inputs(params, states, rows.action, next_states)
        logit = self.head(params["continuation"], *inputs)[..., 0]
        reward = self.reward_head(params["reward"], *inputs)
        if self.has_final_reward:
            reward = jnp.where(rows.terminated[..., None], self.reward_head(params["final_reward"], *inputs), reward)
        return {
            "reward_loss": self.reward_head.loss(reward, rows.reward / self.reward_unit(params)),
            "continuation_loss": bernoulli_nll(logit, 1.0 - rows.terminated),
        }

    def reward_unit(self, params: Params) -> Array | float:
        return magnitude(params[STATISTICS]["reward"]) if self.normalizes else 1.0

    def usual_sizes(self, params: Params) -> tuple[Array, Array | float]:
        seen = params[STATISTICS].get("obs") if self.normalizes else None
        return Scale.of(seen).unit if seen else jnp.ones(self.obs_size), self.reward_unit(params)

    def _scaled_inputs(self, params: Params, states: State, actions: Array, next_states: State) -> tuple[Features, ...]:
        if self.features_are_observations:
            states, next_states = jax.tree.map(partial(self.scaled_obs, params), (states, next_states))
        return self.head_inputs(states, actions, next_states)


class ModelWithDecoder(ModelWithHeads):
    """One whose features are latents, from which it reconstructs observations."""

    has_latents = True
    latents: Latents
    decoder: Decoder

    def init_scales(self) -> dict[str, Statistics]:
        """Pixels have a known range, and what is beside them is squashed."""
        return {name: x for name, x in super().init_scales().items() if name != "obs" or not self.decoder.images}

    def init_statistics(self) -> dict[str, Params]:
        return {STATISTICS: self.init_scales()} if self.normalizes else {}

    def prepared_obs(self, params: Params, obs: Array) -> Array:
        """Observations [B, ...] as the encoder takes them, and the decoder scores them: [B, O]."""
        return self.decoder.prepare(self.scaled_obs(params, flatten(obs)) if self._standardises else obs)

    def decode(self, params: Params, features: Features) -> Array:
        mean = self.decoder.mean(params["decoder"], features)
        if not self._standardises:
            return mean
        statistics = params[STATISTICS]["obs"]
        is_unseen = 1.0 * (statistics["count"] == 0)
        return Scale.of(statistics)._replace(if_constant=is_unseen).in_own_units(mean)  # a constant stays as it is

    @abstractmethod
    def beliefs(self, params: Params, rows: Transition, key: Array) -> tuple[Distribution, Distribution]:
        """The posterior and the prior of the latent that each observed row [B, ...] leads to."""

    def latent_statistics(self, params: Params, rows: Transition, key: Array) -> Metrics:
        """Of each observed row's N latents: their KLs and entropies [B, N], and any classes' chances [B, N, C]."""
        posterior, prior = self.beliefs(params, rows, key)
        found = {
            "kl": self.latents.kls(posterior, prior),
            "prior_entropy": self.latents.entropies(prior),
            "posterior_entropy": self.latents.entropies(posterior),
        }
        if isinstance(self.latents, CategoricalLatents):
            found["probabilities"] = jax.nn.softmax(self.latents.mixed(posterior))
        return found

    @property
    def _standardises(self) -> bool:
        return self.normalizes and self.decoder.likelihood not in ("bernoulli", "image")
