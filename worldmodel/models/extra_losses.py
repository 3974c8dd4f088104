"""Users' own losses, added to a learned model's."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax import Array

from environments.task import Task
from worldmodel.config.options.models import ExtraLossesOptions
from worldmodel.maths.pytrees import Hyper, Metrics, Params
from worldmodel.models.contract import TrainedModel
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows

EXTRA = "extra_losses"  # their entry in the parameters, in the optimisers' states, and in the model's options


class ModelBatch(NamedTuple):
    """The B windows of L real steps that the model trains on. Gradients pass through the last four into the model."""

    obs: Array  # [B, L, ...]
    action: Array  # [B, L, ...]
    reward: Array  # [B, L]
    next_obs: Array  # [B, L, ...], from before any reset
    terminated: Array  # [B, L]
    truncated: Array  # [B, L]
    state: Array  # [B, L, F], in which the action was taken
    next_state: Array  # [B, L, F], which has seen the next observation
    predicted_state: Array  # [B, L, F], imagined from the state and the action
    model_params: Params


class ExtraLoss(ABC):
    def __init__(self, options: Any, task: Task) -> None:
        self.options = options
        self.task = task

    def init(self, key: Array, batch: ModelBatch) -> Params:
        """Its own parameters, which are trained with the model's optimiser settings."""
        return {}

    @abstractmethod
    def __call__(self, params: Params, hyper: Hyper, batch: ModelBatch, key: Array) -> tuple[Array, Metrics]:
        """The loss before its `weight`, and numbers to log. All are scalars."""


class ExtraLosses:
    """All of a model's, by their labels."""

    def __init__(self, options: ExtraLossesOptions | None, model: TrainedModel) -> None:
        self.losses: dict[str, ExtraLoss] = {label: each.build(model.task) for label, each in sorted(options or ())}
        self._model = model

    def batch(self, model_params: Params, observed: Transition, key: Array) -> ModelBatch:
        states = self._model.differentiable_states(model_params, as_rows(observed), key)
        by_window = (x.reshape(*observed.reward.shape, -1) for x in states)
        return ModelBatch(*observed[:6], *by_window, model_params)  # type: ignore[call-arg]

    def init(self, key: Array, model_params: Params, windows: Transition) -> dict[str, Params]:
        batch = self.batch(model_params, self._model.observe_windows(model_params, windows, key), key)
        return {label: loss.init(own_key, batch) for label, loss, own_key in self._with_keys(key)}

    def __call__(
        self, params: Params, hyper: Hyper, model_params: Params, observed: Transition, key: Array
    ) -> tuple[Array, Metrics]:
        """Their weighted sum; and each one's loss and metrics, as `extra_LABEL_loss` and `extra_LABEL_NAME`."""
        total: Any = 0.0
        metrics: Metrics = {}
        batch = self.batch(model_params, observed, key)
        for label, loss, own_key in self._with_keys(key):
            value, found = loss(params[label], hyper[label], batch, own_key)
            total += hyper[label]["weight"] * value
            metrics |= {f"extra_{label}_{name}": 1.0 * x for name, x in (found | {"loss": value}).items()}
        return total, metrics

    def _with_keys(self, key: Array) -> Iterator[tuple[str, ExtraLoss, Array]]:
        """Each loss with a key that the model does not use, so that an extra loss changes none of its draws."""
        keys = jax.random.split(jax.random.fold_in(key, 2**31), len(self.losses))
        return zip(self.losses, self.losses.values(), keys, strict=True)
