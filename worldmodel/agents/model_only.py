"""A model that learns from a dataset with no learner, and is kept as it was when it forecast unseen rows best."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from environments.batch import select
from environments.task import Task
from worldmodel.agents.contract import Agent, AgentState, Decision, occasional
from worldmodel.config.options.agents import ModelOnlyOptions
from worldmodel.errors import InputError
from worldmodel.maths.pytrees import Carry, Hyper, Metrics, Params
from worldmodel.models.contract import STATISTICS, TimeStep, TrainedModel
from worldmodel.models.forecasts import context_of, member_forecasts, members_of, outcomes
from worldmodel.models.history import HistoryEnsemble
from worldmodel.networks.observations import flatten
from worldmodel.networks.optimiser import ADAMW, init_optimiser, optimiser_step
from worldmodel.replay.folds import FOLDS, OutsideFolds, block_length, left_out, windows_around
from worldmodel.replay.ring import Transition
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
    optimiser: optax.OptState
    checks: Checks | None = None  # until it has seen the dataset


class ModelOnlyAgent(Agent):
    """`params` holds the best model so far. An ensemble with a history keeps each member's own best."""

    def __init__(self, options: ModelOnlyOptions, task: Task) -> None:
        super().__init__(options, task)
        self.model = options.model.build(task)
        if not isinstance(self.model, TrainedModel):
            raise InputError("agent.model: model_only needs a model that is learned, a subclass of TrainedModel")
        self._members, self._optimiser = members_of(self.model), getattr(options.model, "optimiser", ADAMW)
        history = self.model.rows if isinstance(self.model, HistoryEnsemble) else 1
        self._origin = np.asarray(options.origin or 0, np.float32)
        if self._origin.shape not in ((), (self.model.obs_size,)):
            raise InputError(f"agent.origin: needs a number for each of {self.model.obs_size} observations")
        self.sampler = OutsideFolds(options.batch_size, options.window_length, self._members, history)

    def init(self, key: Array, hyper: Hyper) -> AgentState:
        model = self.model.init(key)
        optimiser = init_optimiser(_trainable(model), self._optimiser)
        return AgentState({"model": model}, hyper, Training(_trainable(model), _trainable(model), optimiser))

    def on_dataset(self, state: AgentState, rows: Transition) -> AgentState:
        count, steps = len(rows.reward), self.options.check_steps
        if (FOLDS - 1) * block_length(count) < self.options.window_length + 2:
            raise InputError(f"agent.window_length: is too long for {count:,} rows, of which a fifth only check")
        folds, model = left_out(self._members, count), state.params["model"]
        if isinstance(self.model, HistoryEnsemble):
            model = self.model.on_dataset(model, rows, folds, self._origin)
        else:
            model = self.model.on_dataset(model, rows)
        spread = np.linspace(0, 1, CHECKED_STARTS, endpoint=False)
        starts = np.stack([np.flatnonzero(fold)[(spread * fold.sum()).astype(int)] for fold in folds])
        windows = windows_around(rows, starts.ravel(), context_of(self.model), steps)
        unseen = np.stack(
            [fold[(own[:, None] + np.arange(steps)) % count] for fold, own in zip(folds, starts, strict=True)]
        )
        counted, variance = (
            unseen & outcomes(self.model, windows)[1].reshape(unseen.shape),
            flatten(rows.obs).var(axis=0),
        )
        per_entry = jnp.where(variance > 0, 1 / variance, 0) / len(variance)
        weights = (counted / counted.sum(axis=(1, 2), keepdims=True))[..., None] * per_entry[None, None, None]
        checks = Checks(as_windows(windows, self._members), weights, jnp.full(self._members, jnp.inf))
        training = state.training._replace(current=_trainable(model), average=_trainable(model), checks=checks)
        return AgentState({"model": model}, state.hyper, training)

    def update(self, state: AgentState, batch: Transition, updates: Array, key: Array) -> tuple[AgentState, Metrics]:
        (params, hyper, training), every = state, self.options.check_every

        def loss_of(trainable: Params) -> tuple[Array, Metrics]:
            loss, (terms, _) = self.model.window_loss(
                self._centred(params["model"] | trainable), hyper["model"], batch, key
            )
            return loss, {"model_loss": loss, **terms}

        gradients, metrics = jax.grad(loss_of, has_aux=True)(training.current)
        current, optimiser = optimiser_step(
            training.current, training.optimiser, gradients, hyper["model"], self._optimiser
        )
        average = optax.incremental_update(current, training.average, hyper["averaging"])
        state = state._replace(training=Training(current, average, optimiser, training.checks))
        state, checked = occasional((updates == 0) | (updates % every == every - 1), self.check, state)
        return state, metrics | checked

    def check(self, state: AgentState) -> tuple[AgentState, Metrics]:
        """`check_error` is the squared error as a share of the observations' variance."""
        kept, checks = state.params["model"], state.training.checks
        model = kept | state.training.average
        real = checks.windows.next_obs[:, :, context_of(self.model) :].reshape(checks.weights.shape)
        squares = jnp.square(member_forecasts(self.model, self._centred(model), checks.windows) - real)
        errors = jnp.where(checks.weights > 0, checks.weights * squares, 0).sum(axis=(1, 2, 3))
        better, best = errors < checks.best, jnp.fmin(errors, checks.best)
        if isinstance(self.model, HistoryEnsemble):
            model |= {"members": select(better, model["members"], kept["members"])}
        else:
            model = select(better[0], model, kept)
        training = state.training._replace(checks=checks._replace(best=best))
        return AgentState({"model": model}, state.hyper, training), {"check_error": best.mean()}

    def act(self, state: AgentState, carry: Carry, timestep: TimeStep, key: Array, explore: bool) -> Decision:
        """The loop is traced with this, but never takes a step."""
        return Decision(carry, timestep.last_action)

    def _centred(self, model: Params) -> Params:
        """For the rows that it trains on, from which `origin` has been subtracted."""
        return self.model.measured_from(model, self._origin) if isinstance(self.model, HistoryEnsemble) else model


def _trainable(model: Params) -> Params:
    return {name: part for name, part in model.items() if name != STATISTICS}
