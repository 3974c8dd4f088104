"""Trained agents as plain functions from observations to actions."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from worldmodel.agents.contract import AgentState, decide
from worldmodel.errors import InputError
from worldmodel.expectations import blaming
from worldmodel.loop.build import Setup
from worldmodel.maths.pytrees import Carry, Params
from worldmodel.models.contract import TimeStep

Memory = tuple[Carry, Array]  # the agent's carry, and its last actions [B, ...]


def batch_of(values: Any, shape: tuple[int, ...], what: str) -> tuple[Array, bool]:
    """[B, *shape], and whether `values` was a single one."""
    values = jnp.asarray(values)
    if shape not in (values.shape, values.shape[1:]):
        raise InputError(f"{what} of shape {shape}, or a batch of them, not {values.shape}")
    return values.reshape(-1, *shape), values.shape == shape


def best_member(scores: np.ndarray) -> int:
    return int(np.argmax(np.nan_to_num(scores, nan=-np.inf)))


def of_member(state: AgentState, member: int | None) -> AgentState:
    return state if member is None else jax.tree.map(lambda x: x[member], state)


class Actor:
    """A set-up's compiled way of acting, shared by all of its policies."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @cached_property
    def act(self) -> Callable[..., Memory]:
        def act(state: AgentState, memory: Memory | None, obs: Array, first: Any, key: Array, explore: bool) -> Memory:
            carry, timestep = (
                self.setup.agent.initial_carry(len(obs)),
                TimeStep.at_start(obs, self.setup.task.action_space),
            )
            if memory is not None:
                carry, timestep = memory[0], TimeStep(obs, memory[1], jnp.broadcast_to(first, len(obs)))
            with blaming("the agent must act on these observations alone, with None for `timestep.extras`"):
                return decide(self.setup.agent, state, carry, timestep, key, explore)[:2]

        return jax.jit(act, static_argnums=5)


class Policy:
    """Call it with one observation or a batch [B, ...], to get one action or [B, ...].

    A recurrent one remembers its earlier calls, so tell it where episodes begin: with `reset()`, or `first`.
    """

    def __init__(
        self, actor: Actor, states: Mapping[int, AgentState], members: Mapping[int, int] | None = None
    ) -> None:
        self.setup = actor.setup
        self.runs = list(states)  # their ids; the first is the default
        self.recurrent = bool(jax.tree.leaves(jax.eval_shape(lambda: actor.setup.agent.initial_carry(1))))
        self.members = dict(members or {})  # in a population, the member that acts for each run
        self._actor = actor
        self._states = states
        self._calls = 0
        self._memories: dict[int, Memory] = {}  # by run

    def state(self, run: int | None = None, member: int | None = None) -> AgentState:
        if run is not None and run not in self._states:
            raise InputError(f"this policy holds the runs {self.runs}, not {run}")
        run = self.runs[0] if run is None else run
        state, member = self._states[run], self.members.get(run, 0) if member is None else member
        return of_member(state, member if self.setup.config.population else None)

    @property
    def params(self) -> dict[str, Params]:
        return self.state().params

    def reset(self) -> None:
        """The next observation begins an episode."""
        self._memories.clear()

    def __call__(
        self, obs: Any, key: Array | None = None, *, run: int | None = None, explore: bool = False, first: Any = False
    ) -> Any:
        """Act as in evaluation, or with `explore` as in training. Give a `key` to fix the draws, or under `jit`."""
        if key is None:
            key, self._calls = jax.random.key(self._calls), self._calls + 1
        run = self.runs[0] if run is None else run
        memory, actions = self.step(self._memories.get(run), obs, key, run=run, explore=explore, first=first)
        traced = isinstance(actions, jax.core.Tracer)
        if self.recurrent and traced:
            raise InputError("a recurrent policy cannot keep its memory under jit or vmap; use policy.step")
        if self.recurrent:
            self._memories[run] = memory
        return actions if traced else np.asarray(actions)[()]

    def step(
        self,
        memory: Memory | None,
        obs: Any,
        key: Array,
        *,
        run: int | None = None,
        explore: bool = False,
        first: Any = False,
    ) -> tuple[Memory, Array]:
        """The pure form: (next memory, action). The memory starts as None, and is forgotten where `first` [B] holds."""
        batch, single = batch_of(obs, self.setup.task.obs_spec.shape, "the policy takes observations")
        if memory is not None and len(memory[1]) != len(batch):
            raise InputError(f"the policy remembers {len(memory[1])} episodes, not {len(batch)}; call reset() first")
        if np.shape(first) not in ((), (len(batch),)):
            raise InputError(f"first must be one flag, or {len(batch)} of them, not of shape {np.shape(first)}")
        memory = self._actor.act(self.state(run), memory, batch, jnp.asarray(first, bool), key, explore)
        return memory, memory[1][0] if single else memory[1]
