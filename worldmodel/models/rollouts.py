"""What goes into a rollout, and what comes out. B counts its starts, H its steps, and F the features' width."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.maths.pytrees import State
from worldmodel.networks.one_hot import Features
from worldmodel.replay.ring import Transition

Policy = Callable[[Array, Features], Array]  # (key, features [B, F]) to actions [B]

# The extra of an imagined step [B] that is 0 where the model is too unsure for the step to be learned from.
TRUSTED = "trusted"
# One that scales how much the step counts, beside real rows.
WEIGHT = "weight"


class ImaginedStep(NamedTuple):
    state: State
    reward: Array  # [B]
    continuation: Array  # [B], the chance of not terminating
    extras: dict[str, Array] | None = None  # each [B, ...]


class Scenario(NamedTuple):
    """What is known of a rollout from outside the model."""

    given: Array | None = None  # [H, B, O]: each step's next observation, with NaN for every entry to be predicted
    reward: Callable[[Array, Array, Array], Array] | None = None  # of flat (obs, action, next_obs) [H, B, ...]


class Rollout(NamedTuple):
    """H steps from B starts. Reward and continuation t belong to the step from features t to t + 1."""

    features: Features  # [H + 1, B, F]
    actions: Array  # [H, B, ...], as the policy drew them: continuous ones may lie outside their bounds
    rewards: Array  # [H, B]
    continuations: Array  # [H, B], the chance of not terminating
    extras: dict[str, Array] | None = None  # those of `imagine_step`, each [H, B, ...]
    action_masks: Any = None  # [H + 1, B, A], of the legal actions, if the task has masks

    @staticmethod
    def of(rows: Transition) -> "Rollout":
        """Real rows [B, ...] whose observations are features, as a rollout of one step."""
        before, after = (rows.obs, rows.action_mask), (rows.next_obs, rows.next_action_mask)
        features, masks = jax.tree.map(lambda *pair: jnp.stack(pair), before, after)
        return Rollout(features, rows.action[None], rows.reward[None], 1.0 - rows.terminated[None], action_masks=masks)

    def weighted(self, weights: Array) -> Array:
        """`weights` [H, B], times the model's own, and 0 from the first step that it does not trust."""
        extras = self.extras or {}
        weights = weights * extras[WEIGHT] if WEIGHT in extras else weights
        return weights * jnp.cumprod(extras[TRUSTED], axis=0) if TRUSTED in extras else weights

    def lambdas(self, value: Array | float) -> Array | float:
        """The λ of each step [H, B]: `value`, but 0 where the next step is not trusted, so that returns stop there."""
        extras = self.extras or {}
        return value * jnp.roll(extras[TRUSTED], -1, axis=0) if TRUSTED in extras else value
