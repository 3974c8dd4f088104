"""What the learned one-step models share: the reward and continuation heads."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from environments.task import Task
from worldmodel.config.agents import LearnedModelOptions
from worldmodel.maths.distributions import bernoulli_nll
from worldmodel.models.base import ImaginingModel
from worldmodel.models.contract import Metrics
from worldmodel.networks.mlp import MLP, Params
from worldmodel.networks.one_hot import Features
from worldmodel.networks.optimiser import Hyper
from worldmodel.replay.ring import Transition


class ModelWithHeads(ImaginingModel):
    def __init__(self, options: LearnedModelOptions, task: Task) -> None:
        super().__init__(options, task)
        inferred = "bernoulli" if task.obs_spec.dtype == bool else "gaussian"
        self.binary = (options.obs_loss or inferred) == "bernoulli"
        self.head = MLP(options.network, 1)

    def init_heads(self, key: Array, features: Features) -> dict[str, Params]:
        keys = zip(("reward", "continuation"), jax.random.split(key), strict=True)
        return {name: self.head.init(key, features, self.example_action()) for name, key in keys}

    def outcomes(self, params: Params, states: Any, actions: Array, next_states: Any) -> tuple[Array, Array]:
        reward, logit = self._heads(params, self.features(states), actions)
        return reward, jax.nn.sigmoid(logit)

    def head_losses(self, params: Params, features: Features, rows: Transition) -> Metrics:
        """Per row, [B]. A truncated row did not terminate, so a time limit is never learned as an ending."""
        reward, logit = self._heads(params, features, rows.action)
        return {
            "reward_loss": 0.5 * jnp.square(rows.reward - reward),
            "continuation_loss": bernoulli_nll(logit, 1.0 - rows.terminated),
        }

    def _heads(self, params: Params, features: Features, action: Array) -> tuple[Array, Array]:
        inputs = features, self.action_input(action)
        return self.head(params["reward"], *inputs)[..., 0], self.head(params["continuation"], *inputs)[..., 0]


def prediction_loss(terms: Metrics, hyper: Hyper) -> Array:
    """The weighted sum of the observation, reward and continuation terms."""
    return (
        hyper["obs_weight"] * terms["obs_loss"]
        + hyper["reward_weight"] * terms["reward_loss"]
        + hyper["continuation_weight"] * terms["continuation_loss"]
    )
