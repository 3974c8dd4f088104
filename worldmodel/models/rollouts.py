"""What goes into a rollout, and what comes out. B counts its starts, H its steps, and F the features' width."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.maths.pytrees import Metrics, State
from worldmodel.networks.one_hot import Features
from worldmodel.replay.ring import Transition

# The extra of an imagined step [B] that says how much to learn from it: 1 where the model is sure, and down to 0.
TRUSTED = "trusted"


class Drawn(NamedTuple):
    """What a policy may give in place of bare actions, for the rollout to keep both."""

    actions: Array  # [B, ...]
    log_probabilities: Any = None  # [B]


Policy = Callable[[Array, Features], Array | Drawn]  # (key, features [B, F]) to actions [B, ...]


class ImaginedStep(NamedTuple):
    state: State
    reward: Array  # [B]
    continuation: Array  # [B], the chance of not terminating
    extras: dict[str, Array] | None = None  # each [B, ...]


class Scenario(NamedTuple):
    """What is known of a rollout from outside the model."""

    given: Array | None = None  # [H, B, O]: each step's next observation, with NaN for every entry to be predicted
    reward: Callable[[Array, Array, Array], Array] | None = None  # of flat (obs, action, next_obs) [H, B, ...]
    penalty: Callable[[Array], Array] | None = None  # of the next observations [H, B, O], to take from the rewards


class Rollout(NamedTuple):
    """H steps from B starts. Reward and continuation t belong to the step from features t to t + 1."""

    features: Features  # [H + 1, B, F]
    actions: Array  # [H, B, ...], as the policy drew them: continuous ones may lie outside their bounds
    rewards: Array  # [H, B]
    continuations: Array  # [H, B], the chance of not terminating
    extras: dict[str, Array] | None = None  # those of `imagine_step`, each [H, B, ...]
    action_masks: Any = None  # [H + 1, B, A], of the legal actions, if the task has masks
    log_probabilities: Any = None  # [H, B], of the actions, if the policy gave them

    @staticmethod
    def of(rows: Transition) -> "Rollout":
        """Real rows [B, ...] whose observations are features, as a rollout of one step."""
        before, after = (rows.obs, rows.action_mask), (rows.next_obs, rows.next_action_mask)
        features, masks = jax.tree.map(lambda *pair: jnp.stack(pair), before, after)
        return Rollout(features, rows.action[None], rows.reward[None], 1.0 - rows.terminated[None], action_masks=masks)

    @property
    def trust(self) -> Array:
        """[H, B], and 1 unless the model says less. No gradient passes, or a policy would learn to be trusted."""
        trusted = (self.extras or {}).get(TRUSTED)
        return jnp.ones_like(self.rewards) if trusted is None else jax.lax.stop_gradient(trusted)

    def weighted(self, weights: Array) -> Array:
        """`weights` [H, B], times the trust in each step and in all that led to it."""
        return weights * jnp.cumprod(self.trust, axis=0) if TRUSTED in (self.extras or {}) else weights

    def lambdas(self, value: Array | float) -> Array | float:
        """The λ of each step [H, B]: `value`, times the trust in the next step, so that returns stop before doubts."""
        return value * jnp.roll(self.trust, -1, axis=0) if TRUSTED in (self.extras or {}) else value

    def metrics(self) -> Metrics:
        return {"trusted_share": self.weighted(jnp.ones(())).mean()} if TRUSTED in (self.extras or {}) else {}
