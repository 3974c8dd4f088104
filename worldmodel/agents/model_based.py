"""One agent for the paper and for Dreamer: update the model, roll it out, and update the learner on the rollout."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from environments.task import Task, TaskState
from worldmodel.agents.contract import AgentState, Stage
from worldmodel.config.agents import ModelBasedOptions
from worldmodel.learners.contract import Learner, RealSteps
from worldmodel.models.contract import STATISTICS, LearnedModel, Metrics, Model, Percept
from worldmodel.networks.actions import within_bounds
from worldmodel.networks.mlp import Params
from worldmodel.networks.one_hot import Features
from worldmodel.networks.optimiser import ADAMW, Hyper, gradient_norm, init_optimiser, optimiser_step
from worldmodel.replay.goals import uniform_or_hindsight
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows


class ModelBasedAgent:
    def __init__(self, options: ModelBasedOptions, task: Task) -> None:
        self.options = options
        self.task = task
        self.model: Model = options.model.build(task)
        self.learner: Learner = options.learner.build(task)
        self._optimiser = getattr(options.model, "optimiser", ADAMW)
        # Windows are drawn independently, so the tail of one larger sample is a fresh batch.
        self._fresh_windows = options.in_effect("rollout_batch_size") or 0
        self._starts = options.in_effect("window_starts") or options.window_length
        windows = options.batch_size + self._fresh_windows
        self.sampler = uniform_or_hindsight(task, windows, options.in_effect("her"), options.window_length)

    def init(self, key: Array, hyper: Hyper) -> AgentState:
        model_key, learner_key = jax.random.split(key)
        model = self.model.init(model_key)
        obs = jnp.zeros((1, *self.task.obs_spec.shape), self.task.obs_spec.dtype)
        percept = Percept.at_start(obs, self.task.action_space)
        _, features = self.model.observe(model, self.initial_carry(1), percept, key)
        learner, learner_state = self.learner.init(learner_key, features)
        training = {"model": init_optimiser(_trainable(model), self._optimiser), "learner": learner_state}
        return AgentState({"model": model, "learner": learner}, hyper, training)

    def initial_carry(self, num_envs: int) -> Any:
        return self.model.initial_carry(num_envs)

    def act(self, state: AgentState, carry: Any, percept: Percept, key: Array, explore: bool) -> tuple[Any, Array]:
        observe_key, action_key = jax.random.split(key)
        carry, features = self.model.observe(state.params["model"], carry, percept, observe_key)
        action = self.learner.act(state.params["learner"], state.hyper["learner"], features, action_key, explore)
        return carry, within_bounds(self.task.action_space, action)

    def extras(self, simulator: TaskState) -> Any:
        return self.model.extras(simulator)

    def on_rows(self, state: AgentState, rows: Transition) -> AgentState:
        return state._replace(params=state.params | {"model": self.model.on_rows(state.params["model"], rows)})

    on_dataset = on_rows

    def on_stage(self, state: AgentState, stage: Stage) -> AgentState:
        return state

    def update(self, state: AgentState, batch: Transition, updates: Array, key: Array) -> tuple[AgentState, Metrics]:
        loss_key, starts_key, rollout_key = jax.random.split(key, 3)
        params, hyper, training = state
        size, last = self.options.batch_size, self._starts

        def policy(key: Array, features: Features) -> Array:
            return self.learner.act(params["learner"], hyper["learner"], features, key, explore=True)

        model, optimiser, model_metrics, windows = self._update_model(state, _part(batch, np.s_[:size]), loss_key)
        if self._fresh_windows:
            windows = self.model.follow(model, _part(batch, np.s_[size:]), loss_key)
        windows = _part(windows, np.s_[:, -last:])  # the earlier rows only supply history
        rows = as_rows(windows)

        starts = self.model.starts(model, rows, starts_key)
        rollout = self.model.rollout(model, starts, policy, self.options.horizon, rollout_key)
        arrivals = self.model.arrivals(model, rows, jax.random.fold_in(starts_key, 1))
        real = RealSteps(windows.reward, windows.terminated, windows.truncated, arrivals)
        learner, learner_state, learner_metrics = self.learner.update(
            params["learner"], training["learner"], hyper["learner"], rollout, updates, real
        )
        state = AgentState({"model": model, "learner": learner}, hyper, {"model": optimiser, "learner": learner_state})
        return state, model_metrics | learner_metrics

    def _update_model(
        self, state: AgentState, windows: Transition, key: Array
    ) -> tuple[Params, optax.OptState, Metrics, Transition]:
        """The last result is the windows as the loss followed them, which saves following them again."""
        model, params, optimiser = self.model, state.params["model"], state.training["model"]
        if not isinstance(model, LearnedModel):
            return params, optimiser, {}, model.follow(params, windows, key)
        hyper = state.hyper["model"]
        differentiated = jax.value_and_grad(lambda p: model.window_loss(params | p, hyper, windows, key), has_aux=True)
        (loss, (terms, followed)), gradients = differentiated(_trainable(params))
        trained, optimiser = optimiser_step(_trainable(params), optimiser, gradients, hyper, self._optimiser)
        metrics = {"model_loss": loss, "model_grad_norm": gradient_norm(gradients), **terms}
        return params | trained, optimiser, metrics, followed


def _part(windows: Transition, index: Any) -> Transition:
    return jax.tree.map(lambda x: x[index], windows)


def _trainable(params: Params) -> Params:
    return {name: part for name, part in params.items() if name != STATISTICS}
