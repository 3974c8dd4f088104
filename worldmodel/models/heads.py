"""The reward and continuation heads, which all of our learned models have."""

import jax
from jax import Array

from environments.task import Task
from worldmodel.config.options.models import LearnedModelOptions
from worldmodel.maths.distributions import bernoulli_nll
from worldmodel.maths.pytrees import Metrics, Params, State
from worldmodel.models.contract import TrainedModel
from worldmodel.networks.heads import scalar_head
from worldmodel.networks.layers import MLP
from worldmodel.networks.one_hot import Features
from worldmodel.replay.ring import Transition


class ModelWithHeads(TrainedModel):
    def __init__(self, options: LearnedModelOptions, task: Task) -> None:
        super().__init__(options, task)
        self.reward_head = scalar_head(options.network, options.reward_head)
        self.head = MLP(options.network, 1)  # of the continuation's logit

    def head_inputs(self, states: State, actions: Array, next_states: State) -> tuple[Features, ...]:
        return states, self.action_input(actions)

    def init_heads(self, key: Array, state: Features) -> dict[str, Params]:
        reward_key, continuation_key = jax.random.split(key)
        inputs = self.head_inputs(state, self.no_action(), state)
        return {
            "reward": self.reward_head.init(reward_key, *inputs),
            "continuation": self.head.init(continuation_key, *inputs),
        }

    def outcomes(self, params: Params, states: State, actions: Array, next_states: State) -> tuple[Array, Array]:
        reward, logit = self._heads(params, self.head_inputs(states, actions, next_states))
        return self.reward_head.mean(reward), jax.nn.sigmoid(logit)

    def head_losses(self, params: Params, states: State, rows: Transition, next_states: State = None) -> Metrics:
        """−log p(r) and −log p(c) of each row, [B]. A time limit is no termination, so it is never learned as one."""
        reward, logit = self._heads(params, self.head_inputs(states, rows.action, next_states))
        return {
            "reward_loss": self.reward_head.loss(reward, rows.reward),
            "continuation_loss": bernoulli_nll(logit, 1.0 - rows.terminated),
        }

    def _heads(self, params: Params, inputs: tuple[Features, ...]) -> tuple[Array, Array]:
        return self.reward_head(params["reward"], *inputs), self.head(params["continuation"], *inputs)[..., 0]
