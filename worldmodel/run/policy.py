"""Trained agents as plain functions from observations to actions."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.task import zero_action
from worldmodel.agents.contract import AgentState
from worldmodel.errors import InputError
from worldmodel.models.contract import Percept
from worldmodel.run.build import Setup


class Actor:
    """A set-up's compiled way of acting, shared by all of its policies."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @cached_property
    def act(self) -> Callable[..., Array]:
        def act(state: AgentState, obs: Array, key: Array, explore: bool) -> Array:
            agent, count = self.setup.agent, len(obs)
            no_action = jnp.repeat(zero_action(self.setup.task.action_space)[None], count, axis=0)
            percept = Percept(obs, no_action, jnp.ones(count, bool))
            return agent.act(state, agent.initial_carry(count), percept, key, explore)[1]

        return jax.jit(act, static_argnums=3)


class Policy:
    """Call it with one observation or a batch [B, ...], to get one action or [B, ...]."""

    def __init__(self, actor: Actor, states: Mapping[int, AgentState]) -> None:
        self.setup = actor.setup
        self.runs = list(states)  # columns of the results; the first is the default
        self._actor = actor
        self._states = states
        self._calls = 0

    def state(self, run: int | None = None) -> AgentState:
        if run is not None and run not in self._states:
            raise InputError(f"this policy holds the runs {self.runs}, not {run}")
        return self._states[self.runs[0] if run is None else run]

    @property
    def params(self) -> dict[str, Any]:
        return self.state().params

    def __call__(self, obs: Any, key: Array | None = None, *, run: int | None = None, explore: bool = False) -> Any:
        """Greedy unless `explore`. Latents are sampled either way: give a `key` to fix them, or under `jit`."""
        obs, shape = jnp.asarray(obs), self.setup.task.obs_spec.shape
        if shape not in (obs.shape, obs.shape[1:]):
            raise InputError(f"the policy takes observations of shape {shape}, or a batch of them, not {obs.shape}")
        if key is None:
            key, self._calls = jax.random.key(self._calls), self._calls + 1
        actions: Any = self._actor.act(self.state(run), obs.reshape(-1, *shape), key, explore)
        actions = actions if isinstance(actions, jax.core.Tracer) else np.asarray(actions)
        return actions[0] if obs.shape == shape else actions
