"""What DQN and SAC share: their own units, real rows beside imagined ones, and averaged weights to evaluate."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from environments.task import Task
from worldmodel.config.options.learners import OffPolicyOptions
from worldmodel.learners.contract import Experience, Learner
from worldmodel.maths.pytrees import Hyper, Params, indexed
from worldmodel.maths.scales import magnitude, no_statistics
from worldmodel.models.rollouts import Rollout
from worldmodel.models.statistics import STATISTICS, network_inputs, with_rows
from worldmodel.networks.cells import Anchors
from worldmodel.networks.images import images_of, scaled
from worldmodel.networks.observations import cells_of
from worldmodel.networks.one_hot import Features, dense, width
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows, n_step_rows

AVERAGED = "averaged"


class OffPolicyLearner(Learner):
    """Besides its networks, its parameters may hold `statistics`, and an `averaged` copy of the one that acts."""

    acting_network: str

    def __init__(self, options: OffPolicyOptions, task: Task) -> None:
        super().__init__(options, task)
        self.anchors = Anchors(cells_of(task, "agent.learner.anchors"), options.anchors) if options.anchors else None
        is_image = getattr(options, "encoder", None) == "image"
        self.images = images_of(task, "agent.learner.encoder") if is_image else None

    def blank_inputs(self, features: Features) -> Features:
        """For initialising the networks."""
        return self.anchors.with_views(self.anchors.init(), dense(features)) if self.anchors else features

    def with_own_parts(self, networks: dict[str, Params], features: Features) -> Params:
        """The parameters, given freshly initialised networks."""
        scales = (
            {"obs": no_statistics(width(features)), "reward": no_statistics(1)} if self.options.normalize_data else {}
        )
        if self.anchors or self.images:  # their ranges are known
            scales.pop("obs", None)
        if self.anchors:
            scales["anchors"] = self.anchors.init()
        averaged = jax.tree.map(jnp.copy, networks[self.acting_network]) if self.options.eval_averaging else None
        return networks | {name: part for name, part in ((STATISTICS, scales), (AVERAGED, averaged)) if part}

    def on_rows(self, params: Params, rows: Transition) -> Params:
        if self.anchors:
            seen = self.anchors.on_rows(params[STATISTICS]["anchors"], rows.obs)
            params, rows = params | {STATISTICS: params[STATISTICS] | {"anchors": seen}}, rows._replace(obs=None)
        if not self.options.normalize_data:
            return params
        return params | {STATISTICS: with_rows(params[STATISTICS], rows, self.options.scale_rows)}

    def scaled_inputs(self, params: Params, features: Features) -> Features:
        if self.anchors:
            return self.anchors.with_views(params[STATISTICS]["anchors"], dense(features))
        if self.images:
            flat = dense(features)
            return scaled(self.images, flat.reshape(-1, flat.shape[-1])).reshape(flat.shape)
        if self.options.normalize_data:
            return network_inputs(params[STATISTICS], dense(features), self.options.scale_rows)
        return features

    def value_unit(self, params: Params) -> Array | float:
        """The return that a network's value of 1 stands for."""
        normalize_data = self.options.normalize_data
        return magnitude(params[STATISTICS]["reward"]) / self.options.reward_size if normalize_data else 1.0

    def scaled_batches(self, params: Params, hyper: Hyper, experience: Experience) -> list[Rollout]:
        """The rollout, and then any `real_batches`, in the networks' units."""
        return [self.scaled_rollout(params, experience.rollout), *self.real_batches(params, hyper, experience)]

    def real_batches(self, params: Params, hyper: Hyper, experience: Experience) -> list[Rollout]:
        """With `real_n_step`, the real windows' rows as a rollout in the networks' units."""
        if not self.options.real_n_step:
            return []
        return [self.scaled_rollout(params, n_step_rollout(experience.real, self.options.real_n_step, hyper["gamma"]))]

    def scaled_rollout(self, params: Params, rollout: Rollout) -> Rollout:
        features = self.scaled_inputs(params, rollout.features)
        return rollout._replace(features=features, rewards=rollout.rewards / self.value_unit(params))

    def acting_params(self, params: Params, explore: bool) -> Params:
        return params[AVERAGED if self.options.eval_averaging and not explore else self.acting_network]

    def with_average(self, params: Params, updates: Array) -> Params:
        if not self.options.eval_averaging:
            return params
        rate = jnp.maximum(self.options.eval_averaging, 10 / (updates + 10.0))  # so that it soon forgets its start
        return params | {AVERAGED: optax.incremental_update(params[self.acting_network], params[AVERAGED], rate)}


def networks_of(params: Params) -> dict[str, Params]:
    """The parameters that gradients train."""
    return {name: part for name, part in params.items() if name not in (STATISTICS, AVERAGED)}


def n_step_rollout(windows: Transition, steps: int, gamma: Array) -> Rollout:
    """Every run of n rows in windows [B, L, ...], as one step whose continuation holds the other n − 1 discounts."""
    firsts = np.arange(windows.reward.shape[1] - steps + 1)
    runs = as_rows(indexed(windows, np.s_[:, firsts[:, None] + np.arange(steps)[None]])) if len(firsts) > 1 else windows
    gamma = jnp.maximum(gamma, 1e-30)
    rows, discounts = n_step_rows(runs, gamma)
    return Rollout.of(rows)._replace(continuations=discounts[None] / gamma)
