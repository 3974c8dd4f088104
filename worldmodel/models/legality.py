"""Which actions are legal in an imagined state, where there is no environment to say."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from environments.task import Task
from worldmodel.config.options.networks import NetworkOptions
from worldmodel.maths.distributions import bernoulli_nll
from worldmodel.maths.pytrees import Metrics, Params
from worldmodel.maths.replicas import mean_over_replicas
from worldmodel.maths.scales import no_scale, standardised, update_scale
from worldmodel.models.contract import ImaginingModel, Model, Rollout
from worldmodel.networks.layers import MLP
from worldmodel.networks.observations import flatten
from worldmodel.networks.one_hot import Features, dense, width
from worldmodel.replay.ring import Transition

LEGALITY = "legality"  # its entry in an agent's parameters and training state, if it is learned
_OPTIMISER = optax.adam(1e-3)


class Legality:
    """A mask that is part of the features is read from them. Any other is predicted from them, by a network."""

    def __init__(self, model: Model, task: Task, network: NetworkOptions) -> None:
        self._task, self._sees_observations = task, isinstance(model, Model) and model.features_are_observations
        self._actions = task.masked_actions if isinstance(model, ImaginingModel) else None
        masks: Any = self._task.masks
        self._masks = masks
        self.is_learned = bool(self._actions) and not (masks.place and self._sees_observations)
        self._network = MLP(network, self._actions or 1, output_scale=0.1)

    def __call__(self, params: dict[str, Params], features: Features) -> Array | None:
        """[..., A] for features [..., F], given all the agent's parameters. None, if the task has no masks."""
        if self.is_learned:
            return self._logits(params[LEGALITY], features) > 0
        return self._masks.of_agent(self._task.mask_in(dense(features))) if self._actions else None

    def added_to(self, params: dict[str, Params], rollout: Rollout) -> Rollout:
        return rollout._replace(action_masks=self(params, rollout.features)) if self._actions else rollout

    def init(self, key: Array, features: Features) -> tuple[Params, optax.OptState]:
        network, scale = self._network.init(key, features), {"scale": no_scale(width(features))}
        return {"network": network} | (scale if self._sees_observations else {}), _OPTIMISER.init(network)

    def on_rows(self, own: Params, rows: Transition) -> Params:
        return own | {"scale": update_scale(own["scale"], flatten(rows.obs))} if self._sees_observations else own

    def update(self, own: Params, state: optax.OptState, rows: Transition) -> tuple[Params, optax.OptState, Metrics]:
        """One step on real rows [...], with features in place of observations."""
        known = rows.action_mask.any(axis=-1)

        def loss_of(network: Params) -> tuple[Array, Metrics]:
            logits = self._logits(own | {"network": network}, rows.obs)
            loss = jnp.mean(known * bernoulli_nll(logits, 1.0 * rows.action_mask).sum(axis=-1))
            wrong = known & ((logits > 0) != rows.action_mask).any(axis=-1)
            return loss, {"mask_loss": loss, "mask_error": wrong.mean()}

        gradients, metrics = jax.grad(loss_of, has_aux=True)(own["network"])
        changes, state = _OPTIMISER.update(mean_over_replicas(gradients), state)
        return own | {"network": optax.apply_updates(own["network"], changes)}, state, metrics

    def _logits(self, own: Params, features: Features) -> Array:
        inputs = standardised(own["scale"], dense(features)) if self._sees_observations else features
        return self._network(own["network"], inputs) + 1  # so that nothing is ruled out before it has learned
