"""What the learned models share: the reward and continuation heads, and for latent ones the decoder."""

from abc import abstractmethod
from typing import Any

import jax
from jax import Array

from environments.task import Task
from worldmodel.config.options.models import LearnedModelOptions, TrainedModelOptions
from worldmodel.maths.distributions import bernoulli_nll
from worldmodel.models.base import ImaginingModel
from worldmodel.models.contract import Metrics
from worldmodel.models.decoder import Decoder
from worldmodel.models.latents import Latents
from worldmodel.networks.heads import scalar_head
from worldmodel.networks.layers import Params
from worldmodel.networks.mlp import MLP
from worldmodel.networks.one_hot import Features, dense
from worldmodel.networks.optimiser import Hyper
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows


class TrainedModel(ImaginingModel):
    """A model that imagines, and whose parameters descend its `loss`."""

    Options: Any = TrainedModelOptions

    @abstractmethod
    def loss(self, params: Params, hyper: Hyper, rows: Transition, key: Array) -> tuple[Array, Metrics]:
        """The mean loss of followed rows [B, ...], and its terms."""

    def window_loss(
        self, params: Params, hyper: Hyper, windows: Transition, key: Array
    ) -> tuple[Array, tuple[Metrics, Transition]]:
        followed = self.follow(params, windows, key)
        loss, terms = self.loss(params, hyper, as_rows(followed), key)
        return loss, (terms, followed)

    def differentiable_states(self, params: Params, rows: Transition, key: Array) -> tuple[Array, Array, Array]:
        start_key, arrival_key, step_key = jax.random.split(key, 3)
        state = self.starts(params, rows, start_key)
        predicted = self.features(self.step(params, state, rows.action, step_key))
        return dense(self.features(state)), dense(self.arrivals(params, rows, arrival_key)), dense(predicted)


class ModelWithHeads(TrainedModel):
    def __init__(self, options: LearnedModelOptions, task: Task) -> None:
        super().__init__(options, task)
        self.reward_head = scalar_head(options.network, options.reward_head)
        self.head = MLP(options.network, 1)  # of the continuation's logit

    def head_inputs(self, states: Any, actions: Array, next_states: Any) -> tuple[Features, ...]:
        return states, self.action_input(actions)

    def init_heads(self, key: Array, state: Features) -> dict[str, Params]:
        reward_key, continuation_key = jax.random.split(key)
        inputs = self.head_inputs(state, self.no_action(), state)
        return {
            "reward": self.reward_head.init(reward_key, *inputs),
            "continuation": self.head.init(continuation_key, *inputs),
        }

    def outcomes(self, params: Params, states: Any, actions: Array, next_states: Any) -> tuple[Array, Array]:
        reward, logit = self._heads(params, self.head_inputs(states, actions, next_states))
        return self.reward_head.mean(reward), jax.nn.sigmoid(logit)

    def head_losses(self, params: Params, states: Any, rows: Transition, next_states: Any = None) -> Metrics:
        """Per row, [B]. A truncated row did not terminate, so a time limit is never learned as an ending."""
        reward, logit = self._heads(params, self.head_inputs(states, rows.action, next_states))
        return {
            "reward_loss": self.reward_head.loss(reward, rows.reward),
            "continuation_loss": bernoulli_nll(logit, 1.0 - rows.terminated),
        }

    def _heads(self, params: Params, inputs: tuple[Features, ...]) -> tuple[Array, Array]:
        return self.reward_head(params["reward"], *inputs), self.head(params["continuation"], *inputs)[..., 0]


class LatentVariableModel(ModelWithHeads):
    latents: Latents
    decoder: Decoder

    @abstractmethod
    def beliefs(self, params: Params, rows: Transition, key: Array) -> tuple[Any, Any]:
        """The posterior and the prior of the latent that each followed row [B, ...] arrives in."""

    def decode(self, params: Params, features: Features) -> Array:
        return self.decoder.mean(params["decoder"], features)


def weighted_sum(terms: Metrics, hyper: Hyper) -> Array:
    """The model's loss. The KL's two weights differ by the side that they train, so they are already in its term."""
    loss = (
        hyper["obs_weight"] * terms["obs_loss"]
        + hyper["reward_weight"] * terms["reward_loss"]
        + hyper["continuation_weight"] * terms["continuation_loss"]
    )
    return loss + terms["kl_loss"] + hyper["entropy_weight"] * terms["entropy_loss"] if "kl_loss" in terms else loss
