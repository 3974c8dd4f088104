"""Which actions are legal in an imagined state, where there is no environment to say."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from environments.task import Task
from worldmodel.config.options.networks import NetworkOptions, OptimiserOptions
from worldmodel.maths.distributions import bernoulli_nll
from worldmodel.maths.pytrees import Metrics, Params, PyTree
from worldmodel.maths.scales import Scale, no_statistics, update_statistics
from worldmodel.models.contract import Model, imagines
from worldmodel.models.rollouts import Rollout
from worldmodel.networks.layers import MLP
from worldmodel.networks.observations import flatten
from worldmodel.networks.one_hot import Features, dense, width
from worldmodel.networks.optimiser import descend, init_optimiser
from worldmodel.replay.ring import Transition

MASK_MODEL = "legality"  # its entry in an agent's parameters and training state, if it is learned
_ADAM = OptimiserOptions(eps=1e-8, weight_decay=0.0)
_HYPER = {"lr": 1e-3, "optimiser": _ADAM.traced()}


class MaskModel:
    """A mask that is part of the features is read from them. Any other is predicted from them, by a network."""

    def __init__(self, model: Model, task: Task, learner_options: Any) -> None:
        self._task = task
        self._masks: Any = task.masks
        self._sees_observations = getattr(model, "features_begin_with_observations", False)
        self._actions = task.masked_actions if imagines(model) else None
        self.is_learned = bool(self._actions) and not (self._sees_observations and getattr(task.masks, "place", None))
        network = getattr(learner_options, "network", None)  # a plug-in may have none
        network = network if isinstance(network, NetworkOptions) else NetworkOptions()
        self._network = MLP(network, self._actions or 1, output_scale=0.1)

    def __call__(self, params: dict[str, Params], features: Features) -> Array | None:
        """[..., A] for features [..., F], given all the agent's parameters. None, if the task has no masks."""
        if self.is_learned:
            return self._logits(params[MASK_MODEL], features) > 0
        if not self._actions:
            return None
        return self._masks.of_agent(self._task.mask_in(dense(features)[..., : math.prod(self._task.obs_spec.shape)]))

    def added_to(self, params: dict[str, Params], rollout: Rollout) -> Rollout:
        return rollout._replace(action_masks=self(params, rollout.features)) if self._actions else rollout

    def init(self, key: Array, features: Features) -> tuple[Params, PyTree]:
        own = {"network": self._network.init(key, features)}
        if self._sees_observations:
            own["scale"] = no_statistics(width(features))
        return own, {"network": init_optimiser(own["network"], _ADAM)}

    def on_rows(self, own: Params, rows: Transition) -> Params:
        return own | {"scale": update_statistics(own["scale"], flatten(rows.obs))} if self._sees_observations else own

    def update(self, own: Params, optimisers: PyTree, rows: Transition) -> tuple[Params, PyTree, Metrics]:
        """One step on real rows [...], with features in place of observations."""
        known = rows.action_mask.any(axis=-1)

        def loss_of(network: Params) -> tuple[Array, Metrics]:
            logits = self._logits(own | {"network": network}, rows.obs)
            loss = jnp.mean(known * bernoulli_nll(logits, 1.0 * rows.action_mask).sum(axis=-1))
            wrong = known & ((logits > 0) != rows.action_mask).any(axis=-1)
            return loss, {"mask_loss": loss, "mask_error": wrong.mean()}

        return descend("network", loss_of, own, optimisers, _HYPER, _ADAM)[:3]

    def _logits(self, own: Params, features: Features) -> Array:
        inputs = Scale.of(own["scale"]).standardised(dense(features)) if self._sees_observations else features
        return self._network(own["network"], inputs) + 1  # so that nothing is ruled out before it has learned
