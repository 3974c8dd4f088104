"""One step of training a model, with its extra losses and without its frozen pieces."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from environments.task import Task, zero_action
from worldmodel.agents.contract import AgentState
from worldmodel.models.contract import STATISTICS, LearnedModel, Metrics
from worldmodel.models.extra_losses import ExtraLosses
from worldmodel.networks.frozen import Frozen
from worldmodel.networks.layers import Params
from worldmodel.networks.optimiser import ADAMW, gradient_norm, init_optimiser, optimiser_step
from worldmodel.replay.ring import Transition

EXTRA = "extra_losses"  # their entry in the parameters, in the optimisers' states, and in the model's options


class ModelTrainer:
    def __init__(self, model: Any, options: Any, task: Task, frozen: Frozen) -> None:
        self.model = model
        self.task = task
        self.frozen = frozen
        self.learns = isinstance(model, LearnedModel)
        self.extra = ExtraLosses(getattr(options, EXTRA, None), self.model, task)
        self._optimiser = getattr(options, "optimiser", ADAMW)

    def init(self, key: Array, shape: tuple[int, int]) -> tuple[dict[str, Params], dict[str, Any]]:
        """The parameters and the optimisers' states, for batches of `shape`, [B, L]."""
        params = {"model": self.model.init(key)}
        if self.extra.losses:
            followed = self.model.follow(params["model"], self.blank_windows(shape), key)
            params[EXTRA] = self.extra.init(_own_key(key), self.extra.batch(params["model"], followed, key))
        return params, {name: init_optimiser(part, self._optimiser) for name, part in self._trainable(params).items()}

    def update(self, state: AgentState, windows: Transition, key: Array) -> tuple[AgentState, Metrics, Transition]:
        """The last result is the windows as the loss followed them, which saves following them again."""
        (params, hyper, training), before = state, state.params["model"]
        if not self.learns:
            return state, {}, self.model.follow(before, windows, key)

        def loss_of(trainable: dict[str, Params]) -> tuple[Array, tuple[Metrics, Transition]]:
            model = self.frozen.without_gradient(before | trainable["model"])
            loss, (terms, followed) = self.model.window_loss(model, hyper["model"], windows, key)
            terms = {"model_loss": loss, **terms}
            if self.extra.losses:
                batch = self.extra.batch(model, followed, key)
                own = trainable.get(EXTRA, params[EXTRA])
                extra, metrics = self.extra(own, hyper["model"][EXTRA], batch, _own_key(key))
                loss, terms = loss + extra, terms | metrics
            return loss, (terms, followed)

        trained, optimisers = self._trainable(params), {}
        gradients, (metrics, followed) = jax.grad(loss_of, has_aux=True)(trained)
        for name, gradient in gradients.items():
            trained[name], optimisers[name] = optimiser_step(
                trained[name], training[name], gradient, hyper["model"], self._optimiser
            )
        trained["model"] = self.frozen.restored(before | trained["model"], before)
        metrics["model_grad_norm"] = gradient_norm(gradients["model"])
        return AgentState(params | trained, hyper, training | optimisers), metrics, followed

    def blank_windows(self, shape: tuple[int, int]) -> Transition:
        def zeros(like: Any) -> Array:
            return jnp.zeros((*shape, *like.shape), like.dtype)

        obs, flag = zeros(self.task.obs_spec), jnp.zeros(shape, bool)
        return Transition(obs, zeros(zero_action(self.task.action_space)), jnp.zeros(shape), obs, flag, flag)

    def _trainable(self, params: dict[str, Params]) -> dict[str, Params]:
        model = {name: part for name, part in params["model"].items() if name != STATISTICS}
        return {"model": model} | ({EXTRA: params[EXTRA]} if jax.tree.leaves(params.get(EXTRA)) else {})


def _own_key(key: Array) -> Array:
    """Apart from the keys that the model splits off, so that an extra loss changes none of its draws."""
    return jax.random.fold_in(key, 2**31)
