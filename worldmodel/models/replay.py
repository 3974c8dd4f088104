"""Experience replay as a model: its only rollout is the real step that was stored."""

from jax import Array

from worldmodel.maths.pytrees import Params
from worldmodel.models.contract import Model, Policy, Rollout
from worldmodel.networks.observations import flatten
from worldmodel.replay.ring import Transition


class ReplayModel(Model):
    """Its state is a stored row."""

    def starts(self, params: Params, rows: Transition, key: Array) -> Transition:
        return rows._replace(obs=flatten(rows.obs), next_obs=flatten(rows.next_obs))

    def features(self, state: Transition) -> Array:
        return state.obs

    def rollout(self, params: Params, starts: Transition, policy: Policy, horizon: int, key: Array) -> Rollout:
        return Rollout.of(starts)
