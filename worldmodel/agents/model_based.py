"""One agent for the paper and for Dreamer: update the model, roll it out, and update the learner on the rollout."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.task import Task, TaskState, select
from worldmodel.agents.contract import AgentState, Stage
from worldmodel.agents.model_training import ModelTrainer
from worldmodel.config import trees
from worldmodel.config.options.agents import ModelBasedOptions
from worldmodel.learners.contract import Learner, RealSteps
from worldmodel.models.contract import Metrics, Percept
from worldmodel.networks.actions import within_bounds
from worldmodel.networks.frozen import Frozen
from worldmodel.networks.layers import Params
from worldmodel.networks.one_hot import Features
from worldmodel.networks.optimiser import Hyper
from worldmodel.planners.contract import Imagination, Planner
from worldmodel.replay.goals import uniform_or_hindsight
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows


class ModelBasedAgent:
    """Its carry is the model's; with a planner, the pair of that and the planner's memory."""

    def __init__(self, options: ModelBasedOptions, task: Task, frozen: Sequence[str] = ()) -> None:
        self.options = options
        self.task = task
        self.model: Any = options.model.build(task)
        self.learner: Learner = options.learner.build(task)
        planner: Any = options.planner
        self.planner: Planner | None = planner and planner.build(task)
        self._plans_in_training = planner and planner.in_training
        self.trainer = ModelTrainer(self.model, options.model, task, Frozen("model", frozen))
        self._frozen_learner = Frozen("learner", frozen)
        # Windows are drawn independently, so the tail of one larger sample is a fresh batch.
        self._fresh_windows = options.in_effect("rollout_batch_size") or 0
        self._starts = options.in_effect("window_starts") or options.window_length
        windows = options.batch_size + self._fresh_windows
        self.sampler = uniform_or_hindsight(task, windows, options.in_effect("her"), options.window_length)

    def init(self, key: Array, hyper: Hyper) -> AgentState:
        model_key, learner_key = jax.random.split(key)
        params, training = self.trainer.init(model_key, (self.options.batch_size, self.options.window_length))
        obs = jnp.zeros((1, *self.task.obs_spec.shape), self.task.obs_spec.dtype)
        percept = Percept.at_start(obs, self.task.action_space)
        _, features = self.model.observe(params["model"], self.model.initial_carry(1), percept, key)
        params["learner"], training["learner"] = self.learner.init(learner_key, features)
        return AgentState(params, hyper, training)

    def starting_from(self, state: AgentState, stored: dict[str, Params]) -> AgentState:
        """A fresh state, with some parameters of another run. Optimisers start anew, and targets as copies."""
        params = trees.merge(state.params, stored)
        fresh = {"learner": self.learner.initial_state(params["learner"])} if "learner" in stored else {}
        return AgentState(params, state.hyper, state.training | fresh)

    def initial_carry(self, num_envs: int) -> Any:
        carry = self.model.initial_carry(num_envs)
        return (carry, self.planner.initial_memory(num_envs)) if self.planner else carry

    def act(self, state: AgentState, carry: Any, percept: Percept, key: Array, explore: bool) -> tuple[Any, Array]:
        observe_key, action_key = jax.random.split(key)
        (params, hyper, _), (carry, memory) = state, carry if self.planner else (carry, None)
        carry, features = self.model.observe(params["model"], carry, percept, observe_key)
        if self.planner and (self._plans_in_training or not explore):
            world = Imagination(self.model, self.learner, params, hyper["learner"])
            memory = select(percept.first, self.planner.initial_memory(len(percept.obs)), memory)
            root = self.model.present_state(carry, features, percept)
            memory, action = self.planner.act(world, hyper["planner"], root, memory, action_key, explore)
        else:
            action = self.learner.act(params["learner"], hyper["learner"], features, action_key, explore)
        return (carry, memory) if self.planner else carry, within_bounds(self.task.action_space, action)

    def extras(self, simulator: TaskState) -> Any:
        return self.model.extras(simulator)

    def on_rows(self, state: AgentState, rows: Transition) -> AgentState:
        before = state.params["model"]
        model = self.trainer.frozen.restored(self.model.on_rows(before, rows), before)
        return state._replace(params=state.params | {"model": model})

    on_dataset = on_rows

    def on_stage(self, state: AgentState, stage: Stage) -> AgentState:
        return state

    def update(self, state: AgentState, batch: Transition, updates: Array, key: Array) -> tuple[AgentState, Metrics]:
        loss_key, starts_key, rollout_key = jax.random.split(key, 3)
        size, last = self.options.batch_size, self._starts
        state, model_metrics, windows = self.trainer.update(state, _part(batch, np.s_[:size]), loss_key)
        params, hyper, training = state
        model = params["model"]

        def policy(key: Array, features: Features) -> Array:
            return self.learner.act(params["learner"], hyper["learner"], features, key, True)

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
        learner = self._frozen_learner.restored(learner, params["learner"])
        state = AgentState(params | {"learner": learner}, hyper, training | {"learner": learner_state})
        return state, model_metrics | learner_metrics


def _part(windows: Transition, index: Any) -> Transition:
    return jax.tree.map(lambda x: x[index], windows)
