"""What a planner is given, and what it must do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from environments.spaces.masks import first_legal
from environments.task import Task
from worldmodel.maths.pytrees import Carry, Hyper, Params, State
from worldmodel.maths.returns import survival_weights
from worldmodel.models.contract import ImaginingModel
from worldmodel.models.masks import MaskModel
from worldmodel.models.rollouts import Policy, Rollout, Scenario
from worldmodel.networks.actions import only_legal
from worldmodel.networks.one_hot import Features


@dataclass(frozen=True)
class Imagination:
    """The model and the learner as they are now. A state is a pytree [B, ...] that only they understand."""

    model: ImaginingModel
    learner: Any
    mask_model: MaskModel
    params: dict[str, Params]
    hyper: Hyper  # the learner's
    model_hyper: Hyper
    root_mask: Array | None = None  # [E, A]: the environments' own, for the states in which the planner is to act
    scenario: Scenario | None = None  # of its rollouts

    @property
    def gamma(self) -> Array:
        return self.hyper["gamma"]

    def step(self, state: State, action: Array, key: Array) -> tuple[State, Array, Array]:
        """A sample of the next state, the expected reward [B], and the discount [B]: γ times the chance to go on."""
        next_state, reward, continuation, *_ = self.model.imagine_step(
            self.params["model"], self.model_hyper, state, action, key
        )
        return next_state, reward, self.gamma * continuation

    def value(self, state: State) -> Array:
        """[B]."""
        return self._value(self.model.features(state))

    def action_mask(self, state: State) -> Array | None:
        """[B, A]: the actions that the agent takes to be legal there. None, if the task has no masks."""
        return self._mask(self.model.features(state))

    def logits(self, state: State, action_mask: Array | None = None) -> Array:
        """The logits [B, A] of the learner's exploring policy, under the given mask or else the imagined one."""
        mask = self.action_mask(state) if action_mask is None else action_mask
        logits = self.learner.logits(self.params["learner"], self.hyper, self.model.features(state), mask)
        return only_legal(logits, mask)

    def actions(self, features: Features, key: Array, explore: bool, mask: Array | None) -> Array:
        """The learner's, with each illegal one made the first legal one."""
        return first_legal(self.learner.act(self.params["learner"], self.hyper, features, key, explore, mask), mask)

    def policy(self, key: Array, features: Features) -> Array:
        """The learner's exploring one, in imagination."""
        return self.actions(features, key, True, self._mask(features))

    def play(self, state: State, horizon: int, key: Array) -> Rollout:
        """A rollout under the learner's exploring policy."""
        return self.rollout(state, horizon, self.policy, key)

    def rollout(self, state: State, horizon: int, policy: Policy, key: Array) -> Rollout:
        """One under any policy."""
        rollout = self.model.rollout(self.params["model"], state, policy, horizon, key, self.model_hyper, self.scenario)
        return self.mask_model.added_to(self.params, rollout)

    def imagine(self, state: State, actions: Array, key: Array) -> Rollout:
        """A rollout under the actions [H, B, ...]."""
        return self.model.imagine(self.params["model"], state, actions, key, self.model_hyper, self.scenario)

    def returns(self, rollout: Rollout) -> Array:
        """Its discounted rewards, plus the value of where it ends: [B]."""
        discounts = self.gamma * rollout.continuations
        last = self._value(jax.tree.map(lambda x: x[-1], rollout.features))
        weights = survival_weights(discounts)
        return (weights * rollout.rewards).sum(axis=0) + weights[-1] * discounts[-1] * last

    def _mask(self, features: Features) -> Array | None:
        return self.mask_model(self.params, features)

    def _value(self, features: Features) -> Array:
        return self.learner.value(self.params["learner"], features, self._mask(features))


def is_sane(values: Array) -> Array:
    """False for NaN, and for what is so large that a sum of its squares would overflow."""
    return jnp.abs(values) < 1e16


def repeated(state: State, count: int) -> State:
    """[B, ...] to [B × count, ...], with each row's copies side by side."""
    return jax.tree.map(lambda x: jnp.repeat(x, count, axis=0), state)


class Planner(ABC):
    def __init__(self, options: Any, task: Task) -> None:
        self.options = options
        self.task = task

    def initial_memory(self, num_envs: int) -> Carry:
        """What it keeps from one decision to the next, [E, ...]. Every episode starts with this."""
        return None

    @abstractmethod
    def act(
        self, world: Imagination, hyper: Hyper, state: State, memory: Carry, key: Array, explore: bool
    ) -> tuple[Carry, Array]:
        """The next memory, and actions [E, ...] for the states [E, ...] that the environments are in."""
