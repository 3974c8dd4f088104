"""Trained agents as plain functions from observations to actions."""

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.batch import select
from worldmodel.agents.contract import AgentState, decide
from worldmodel.errors import InputError
from worldmodel.expectations import blaming
from worldmodel.loop.build import Setup
from worldmodel.maths.pytrees import Params
from worldmodel.models.contract import TimeStep
from worldmodel.trained.inputs import masks_of, observations_of

Memory = tuple[Any, ...]  # the agent's carry, its last actions [B, ...], and if the policy stacks frames, the stack


def best_member(scores: np.ndarray) -> int:
    return int(np.argmax(np.nan_to_num(scores, nan=-np.inf)))


def of_member(state: AgentState, member: int | None) -> AgentState:
    return state if member is None else jax.tree.map(lambda x: x[member], state)


class Actor:
    """A set-up's compiled way of acting, shared by all of its policies."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @cached_property
    def act(self) -> Callable[..., tuple[Memory, Array]]:
        """It gives the next memory, and the agent's actions [B, ...] within the masks."""
        agent: Any = self.setup.agent
        task: Any = self.setup.task

        def act(state: AgentState, memory: Any, obs: Array, mask: Any, first: Any, key: Array, explore: bool) -> Any:
            first = jnp.broadcast_to(first, len(obs))
            timestep = TimeStep.at_start(obs, task.action_space, None if mask is None else task.masks.of_agent(mask))
            carry = agent.initial_carry(len(obs))
            if memory is not None:
                carry, timestep = memory[0], timestep._replace(last_action=memory[1], first=first)
            with blaming("the agent must act on these observations alone, with None for `timestep.extras`"):
                carry, action, _ = decide(agent, state, carry, timestep, key, explore)
            memory = (carry, action, obs) if task.frames else (carry, action)
            return memory, action if mask is None else task.masks.enforced(action, mask)

        return jax.jit(act, static_argnums=6)


class Policy:
    """Call it with one observation or a batch [B, ...], to get one action or [B, ...] as the environment takes them.

    An observation may be flat, or as the environment shows it. A recurrent one, or one that stacks frames,
    remembers its earlier calls, so tell it where episodes begin: with `reset()`, or `first`.
    """

    def __init__(
        self, actor: Actor, states: Mapping[int, AgentState], members: Mapping[int, int] | None = None
    ) -> None:
        self.setup = actor.setup
        self.runs = list(states)  # their ids; the first is the default
        self.recurrent = bool(jax.tree.leaves(jax.eval_shape(lambda: actor.setup.agent.initial_carry(1))))
        self.recurrent |= bool(actor.setup.task.frames)
        self.members = dict(members or {})  # in a population, the member that acts for each run
        self.actor = actor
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
        self,
        obs: Any,
        key: Array | None = None,
        *,
        run: int | None = None,
        explore: bool = False,
        first: Any = False,
        action_mask: Any = None,
    ) -> Any:
        """Act as in evaluation, or with `explore` as in training. Give a `key` to fix the draws, or under `jit`.

        `action_mask` is the environment's, where that is no part of the observation.
        """
        if key is None:
            key, self._calls = jax.random.key(self._calls), self._calls + 1
        run = self.runs[0] if run is None else run
        memory, actions = self._decide(self._memories.get(run), obs, key, run, explore, first, action_mask)
        traced = isinstance(actions, jax.core.Tracer)
        if self.recurrent and traced:
            raise InputError("a recurrent policy cannot keep its memory under jit or vmap; use policy.step")
        if self.recurrent:
            self._memories[run] = memory
        translation = self.setup.task.actions
        if translation.are_plain:
            return actions if traced else np.asarray(actions)[()]
        return translation.to_env(actions if traced else np.asarray(actions))

    def step(
        self,
        memory: Memory | None,
        obs: Any,
        key: Array,
        *,
        run: int | None = None,
        explore: bool = False,
        first: Any = False,
        action_mask: Any = None,
    ) -> tuple[Memory, Any]:
        """The pure form: (next memory, action). The memory starts as None, and is forgotten where `first` [B] holds."""
        memory, actions = self._decide(memory, obs, key, run, explore, first, action_mask)
        return memory, self.setup.task.actions.to_env(actions)

    def _decide(
        self, memory: Memory | None, obs: Any, key: Array, run: int | None, explore: bool, first: Any, action_mask: Any
    ) -> tuple[Memory, Array]:
        task = self.setup.task
        batch, single = observations_of(task, obs, "the policy")
        if memory is not None and len(memory[1]) != len(batch):
            raise InputError(f"the policy remembers {len(memory[1])} episodes, not {len(batch)}; call reset() first")
        if np.shape(first) not in ((), (len(batch),)):
            raise InputError(f"first must be one flag, or {len(batch)} of them, not of shape {np.shape(first)}")
        first = jnp.asarray(first, bool)
        if task.frames and batch.shape[1:] != task.obs_spec.shape:
            fresh = task.frames.first(batch)
            batch = fresh if memory is None else select(first, fresh, task.frames.pushed(memory[2], batch))
        mask = masks_of(task, action_mask, batch, single)
        if task.masks and mask is None:
            warnings.warn("this policy learned under masks, so without action_mask= it may act illegally", stacklevel=3)
        memory, actions = self.actor.act(self.state(run), memory, batch, mask, first, key, explore)
        return memory, actions[0] if single else actions
