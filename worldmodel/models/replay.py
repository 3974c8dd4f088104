"""Experience replay as a model: its only rollout is the real step that was stored."""

import jax.numpy as jnp
from jax import Array

from worldmodel.models.base import BasicModel, flatten
from worldmodel.models.contract import Policy, Rollout
from worldmodel.networks.layers import Params
from worldmodel.replay.ring import Transition


class ReplayModel(BasicModel):
    def starts(self, params: Params, rows: Transition, key: Array) -> Transition:
        return rows

    def rollout(self, params: Params, starts: Transition, policy: Policy, horizon: int, key: Array) -> Rollout:
        return Rollout(
            features=jnp.stack([flatten(starts.obs), flatten(starts.next_obs)]),
            actions=starts.action[None],
            rewards=starts.reward[None],
            continuations=1.0 - starts.terminated[None],
        )
