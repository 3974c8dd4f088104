"""A gradient step of a learned model, with what a config adds to it: extra losses, frozen parts, averaging."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from worldmodel.agents.contract import AgentState
from worldmodel.maths.pytrees import Hyper, Metrics, Params, PyTree
from worldmodel.models.contract import TrainedModel, WindowLoss
from worldmodel.models.extra_losses import EXTRA, ExtraLosses
from worldmodel.models.statistics import STATISTICS
from worldmodel.networks.optimiser import ADAMW, Frozen, descend, init_optimiser
from worldmodel.replay.ring import Transition

MODEL_STATE = "model_state"  # the entry of an agent's training state that holds the model's own
LATEST = "latest_model"  # with averaging, the one that holds the weights that gradients move

# From the model's parameters and the observed windows, to a loss and whatever else it found.
FurtherLoss = Callable[[Params, Transition], tuple[Array, PyTree]]


class ModelStep(NamedTuple):
    observed: Transition  # the windows [B, L, ...], with the model's state at each row
    losses: Array | None = None  # [B], if the windows were weighted
    further: PyTree = None  # what a `FurtherLoss` found


class ModelTrainer:
    """It owns the entries `model` and `extra_losses` of an agent's parameters, and their training states."""

    def __init__(
        self, model: TrainedModel, options: Any, frozen: Iterable[str] = (), averaging: float | None = None
    ) -> None:
        self.model = model
        self._averaging = averaging
        self.extra_losses = ExtraLosses(getattr(options, EXTRA, None), model)
        self._optimiser = getattr(options, "optimiser", ADAMW)  # a plug-in without one is refused later, by name
        self._frozen = Frozen("model", frozen)

    def init(self, key: Array, model: Params, windows: Transition) -> tuple[dict[str, Params], dict[str, PyTree]]:
        """Its parameters and training states, given the model's fresh parameters and blank windows."""
        params = {"model": model}
        training = {"model": init_optimiser(trainable(model), self._optimiser)} | self.following(model)
        if self.extra_losses.losses:
            params[EXTRA] = self.extra_losses.init(key, model, windows)
        if jax.tree.leaves(params.get(EXTRA)):
            training[EXTRA] = init_optimiser(params[EXTRA], self._optimiser)
        return params, training

    def following(self, model: Params) -> dict[str, PyTree]:
        """The training states that start from the model's parameters."""
        latest = {LATEST: jax.tree.map(jnp.copy, trainable(model))} if self._averaging else {}
        return {MODEL_STATE: self.model.initial_state(model)} | latest

    def step(
        self,
        state: AgentState,
        windows: Transition,
        key: Array,
        weights: Array | None = None,
        further_loss: FurtherLoss | None = None,
    ) -> tuple[AgentState, Metrics, ModelStep]:
        """On real windows [B, L, ...], which count by their `weights` [B]."""
        params, hyper, training = state
        before = params["model"] | training.get(LATEST, {})

        def mean(values: Array) -> Array:
            return jnp.mean(values if weights is None else weights * values)

        def loss_of(weights_of_model: Params) -> tuple[Array, tuple[Metrics, ModelStep]]:
            model = self._frozen.without_gradient(before | weights_of_model)
            own = WindowLoss(*self.model.window_loss(model, training[MODEL_STATE], hyper["model"], windows, key))
            metrics = jax.tree.map(mean, {"model_loss": own.loss, **own.metrics})
            extra, extra_metrics = self._extra_loss(params.get(EXTRA), hyper, model, own.observed, key)
            further, found = further_loss(model, own.observed) if further_loss else (0, None)
            step = ModelStep(own.observed, None if weights is None else own.loss, found)
            return metrics["model_loss"] + extra + further, (metrics | extra_metrics, step)

        parts = params | {"model": trainable(before)}
        descent = descend("model", loss_of, parts, training, hyper["model"], self._optimiser)
        parts, training, (metrics, step), norm = descent
        if jax.tree.leaves(params.get(EXTRA)):

            def extra_loss(own: Params) -> tuple[Array, Metrics]:
                return self._extra_loss(own, hyper, before, step.observed, key)

            parts, training, *_ = descend(EXTRA, extra_loss, parts, training, hyper["model"], self._optimiser)

        model = self._frozen.restored(self.model.after_update(before | parts["model"], step.observed), before)
        training = training | {MODEL_STATE: self.model.update_state(model, training[MODEL_STATE], hyper["model"])}
        if self._averaging:
            training[LATEST] = trainable(model)
            average = optax.incremental_update(training[LATEST], trainable(params["model"]), self._averaging)
            model = self._frozen.restored(model | average, before)
        return AgentState(parts | {"model": model}, hyper, training), metrics | {"model_grad_norm": norm}, step

    def _extra_loss(self, own: Params, hyper: Hyper, model: Params, observed: Transition, key: Array) -> Any:
        if not self.extra_losses.losses:
            return 0, {}
        return self.extra_losses(own, hyper["model"][EXTRA], model, observed, key)


def trainable(model: Params) -> Params:
    return {name: part for name, part in model.items() if name != STATISTICS}
