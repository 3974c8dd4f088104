"""One agent for all of the paper's: update the model, roll it out, and update the learner on the rollout."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from environments.task import Task, TaskState, zero_action
from worldmodel.agents.contract import AgentState
from worldmodel.config.agents import ModelBasedOptions
from worldmodel.learners.contract import Learner
from worldmodel.models.contract import STATISTICS, LearnedModel, Metrics, Model, Percept
from worldmodel.networks.mlp import Params
from worldmodel.networks.one_hot import Features
from worldmodel.networks.optimiser import Hyper, init_optimiser, optimiser_step
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import UniformWindows, as_rows


class ModelBasedAgent:
    def __init__(self, options: ModelBasedOptions, task: Task) -> None:
        self.options = options
        self.task = task
        self.model: Model = options.model.build(task)
        self.learner: Learner = options.learner.build(task)
        # Rows are drawn independently, so the tail of one larger sample is a fresh batch.
        self.sampler = UniformWindows(options.batch_size + (options.rollout_batch_size or 0))

    def init(self, key: Array, hyper: Hyper) -> AgentState:
        model_key, learner_key = jax.random.split(key)
        model = self.model.init(model_key)
        obs = jnp.zeros((1, *self.task.obs_spec.shape), self.task.obs_spec.dtype)
        percept = Percept(obs, zero_action(self.task.action_space)[None], jnp.ones(1, bool))
        _, features = self.model.observe(model, self.initial_carry(1), percept, key)
        learner, learner_state = self.learner.init(learner_key, features)
        training = {"model": init_optimiser(_trainable(model)), "learner": learner_state}
        return AgentState({"model": model, "learner": learner}, hyper, training)

    def initial_carry(self, num_envs: int) -> Any:
        return self.model.initial_carry(num_envs)

    def act(self, state: AgentState, carry: Any, percept: Percept, key: Array, explore: bool) -> tuple[Any, Array]:
        observe_key, action_key = jax.random.split(key)
        carry, features = self.model.observe(state.params["model"], carry, percept, observe_key)
        return carry, self.learner.act(state.params["learner"], state.hyper["learner"], features, action_key, explore)

    def extras(self, simulator: TaskState) -> Any:
        return self.model.extras(simulator)

    def on_rows(self, state: AgentState, rows: Transition) -> AgentState:
        return state._replace(params=state.params | {"model": self.model.on_rows(state.params["model"], rows)})

    def update(self, state: AgentState, batch: Transition, updates: Array, key: Array) -> tuple[AgentState, Metrics]:
        loss_key, starts_key, rollout_key = jax.random.split(key, 3)
        params, hyper, training = state
        model_rows, start_rows = self._split(as_rows(batch))

        def policy(key: Array, features: Features) -> Array:
            return self.learner.act(params["learner"], hyper["learner"], features, key, explore=True)

        model, optimiser, model_metrics = self._update_model(state, model_rows, loss_key)
        starts = self.model.starts(model, start_rows, starts_key)
        rollout = self.model.rollout(model, starts, policy, self.options.horizon, rollout_key)
        learner, learner_state, learner_metrics = self.learner.update(
            params["learner"], training["learner"], hyper["learner"], rollout, updates
        )
        state = AgentState({"model": model, "learner": learner}, hyper, {"model": optimiser, "learner": learner_state})
        return state, model_metrics | learner_metrics

    def _split(self, rows: Transition) -> tuple[Transition, Transition]:
        """The rows that train the model, and those from which rollouts start."""
        if self.options.rollout_batch_size is None:
            return rows, rows
        size = self.options.batch_size
        return jax.tree.map(lambda x: x[:size], rows), jax.tree.map(lambda x: x[size:], rows)

    def _update_model(self, state: AgentState, rows: Transition, key: Array) -> tuple[Params, optax.OptState, Metrics]:
        model, params, optimiser = self.model, state.params["model"], state.training["model"]
        if not isinstance(model, LearnedModel):
            return params, optimiser, {}
        hyper = state.hyper["model"]
        differentiated = jax.value_and_grad(lambda p: model.loss(params | p, hyper, rows, key), has_aux=True)
        (loss, terms), gradients = differentiated(_trainable(params))
        trained, optimiser = optimiser_step(_trainable(params), optimiser, gradients, hyper)
        return params | trained, optimiser, {"model_loss": loss, **terms}


def _trainable(params: Params) -> Params:
    return {name: part for name, part in params.items() if name != STATISTICS}
