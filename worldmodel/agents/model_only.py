"""A model that learns from a dataset with no learner, and is kept as it was when it forecast unseen rows best."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from environments.task import Task
from worldmodel.agents.contract import Agent, AgentState, Decision, occasional
from worldmodel.agents.model_training import ModelTrainer, trainable
from worldmodel.config.options.agents import ModelOnlyOptions
from worldmodel.errors import InputError
from worldmodel.maths.pytrees import Carry, Hyper, Metrics, Params, PyTree
from worldmodel.models.contract import TimeStep, is_learned
from worldmodel.models.open_loop import forecast_context, predict_by_member, what_followed
from worldmodel.networks.observations import flatten
from worldmodel.replay.offline import FOLDS, OutsideFolds, block_length, left_out, windows_around
from worldmodel.replay.ring import Transition, blank_rows
from worldmodel.replay.samplers import as_windows

CHECKED_STARTS = 128  # of each member


class Checks(NamedTuple):
    """Each member's forecasts within its own fold."""

    windows: Transition  # [M, B, C + T, ...]
    weights: Array  # [M, B, T, O], of the squared errors; 0 beyond the fold or the episode
    best: Array  # [M], the least error so far


class Training(NamedTuple):
    current: Params
    average: Params
    trainer: PyTree
    checks: Checks | None = None  # until it has seen the dataset


class ModelOnlyAgent(Agent):
    """`params` holds the best model so far. An ensemble with a history keeps each member's own best."""

    def __init__(self, options: ModelOnlyOptions, task: Task) -> None:
        super().__init__(options, task)
        self.model = options.model.build(task)
        if not is_learned(self.model):
            raise InputError("agent.model: model_only needs a model that is learned, a subclass of TrainedModel")
        self._trainer = ModelTrainer(self.model, options.model)
        self._members, self._context = self.model.num_members, forecast_context(self.model)
        self._origin = np.asarray(options.origin or 0, np.float32)
        if self._origin.shape not in ((), (self.model.obs_size,)):
            raise InputError(f"agent.origin: needs a number for each of {self.model.obs_size} observations")
        self.sampler = OutsideFolds(options.batch_size, options.window_length, self._members, self.model.context_rows)

    def init(self, key: Array, hyper: Hyper) -> AgentState:
        params, training = self._trainer.init(key, self.model.init(key), blank_rows(self.task, 1, 1))
        return AgentState(params, hyper, Training(trainable(params["model"]), trainable(params["model"]), training))

    def on_dataset(self, state: AgentState, rows: Transition) -> AgentState:
        count, steps = len(rows.reward), self.options.check_steps
        if (FOLDS - 1) * block_length(count) < self.options.window_length + 2:
            raise InputError(f"agent.window_length: is too long for {count:,} rows, of which a fifth only check")
        folds = left_out(self._members, count)
        model = self.model.on_folds(state.params["model"], rows, folds, self._origin)

        spread = np.linspace(0, 1, CHECKED_STARTS, endpoint=False)
        starts = np.stack([np.flatnonzero(fold)[(spread * fold.sum()).astype(int)] for fold in folds])
        windows = windows_around(rows, starts.ravel(), self._context, steps)
        unseen = folds[np.arange(self._members)[:, None, None], (starts[..., None] + np.arange(steps)) % count]
        _, running = what_followed(windows, self._context)
        counted = unseen & running.T.reshape(unseen.shape)
        variance = flatten(rows.obs).var(axis=0)
        per_entry = jnp.where(variance > 0, 1 / variance, 0) / len(variance)
        weights = (counted / counted.sum(axis=(1, 2), keepdims=True))[..., None] * per_entry[None, None, None]
        checks = Checks(as_windows(windows, self._members), weights, jnp.full(self._members, jnp.inf))
        training = state.training._replace(current=trainable(model), average=trainable(model), checks=checks)
        return AgentState({"model": model}, state.hyper, training)

    def update(self, state: AgentState, batch: Transition, updates: Array, key: Array) -> tuple[AgentState, Metrics]:
        (params, hyper, training), every = state, self.options.check_every
        model = self.model.measured_from(params["model"] | training.current, self._origin)
        trained, metrics, _ = self._trainer.step(AgentState({"model": model}, hyper, training.trainer), batch, key)
        current = trainable(trained.params["model"])
        average = optax.incremental_update(current, training.average, hyper["averaging"])
        state = state._replace(training=Training(current, average, trained.training, training.checks))
        state, checked = occasional((updates == 0) | (updates % every == every - 1), self.check, state)
        return state, metrics | checked

    def check(self, state: AgentState) -> tuple[AgentState, Metrics]:
        """`check_error` is the squared error as a share of the observations' variance."""
        kept, checks = state.params["model"], state.training.checks
        model = kept | state.training.average
        centred = self.model.measured_from(model, self._origin)
        predicted = predict_by_member(self.model, centred, checks.windows, self._context)
        real = checks.windows.next_obs[:, :, self._context :].reshape(predicted.shape)
        errors = jnp.where(checks.weights > 0, checks.weights * jnp.square(predicted - real), 0).sum(axis=(1, 2, 3))
        model = self.model.with_members(model, kept, errors < checks.best)
        best = jnp.fmin(errors, checks.best)
        training = state.training._replace(checks=checks._replace(best=best))
        return AgentState({"model": model}, state.hyper, training), {"check_error": best.mean()}

    def act(self, state: AgentState, carry: Carry, timestep: TimeStep, key: Array, explore: bool) -> Decision:
        """It has no policy, and is never asked."""
        return Decision(carry, timestep.last_action)
