"""Trained agents as plain functions from observations to actions."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.batch import select
from worldmodel.agents.contract import AgentState, decide
from worldmodel.errors import InputError
from worldmodel.loop.build import Setup
from worldmodel.maths.pytrees import Carry, Params
from worldmodel.models.contract import TimeStep
from worldmodel.runtime.user_code import blaming
from worldmodel.trained.inputs import are_usable, masks_of, observations_of


class Memory(NamedTuple):
    """What a policy keeps of B episodes."""

    carry: Carry
    action: Array  # [B, ...], the agent's last
    frames: Array | None  # the stack, if the policy stacks frames
    begun: Array  # [B], false until an episode has had a usable observation


def best_member(scores: np.ndarray) -> int:
    return int(np.argmax(np.nan_to_num(scores, nan=-np.inf)))


def of_member(state: AgentState, member: int | None) -> AgentState:
    return state if member is None else jax.tree.map(lambda x: x[member], state)


class Actor:
    """A set-up's compiled way of acting, shared by all of its policies."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def blank_memory(self, size: int) -> Memory:
        task = self.setup.task
        resting = jnp.repeat(task.actions.resting[None], size, axis=0)
        frames = jnp.zeros((size, *task.obs_spec.shape), task.obs_spec.dtype) if task.frames else None
        return Memory(self.setup.agent.initial_carry(size), resting, frames, jnp.zeros(size, bool))

    @cached_property
    def act(self) -> Callable[..., tuple[Memory, Array, Array]]:
        """It gives the next memory, the agent's actions [B, ...] within the masks, and which rows it could use.

        Compiled code cannot raise. So a row that it cannot use keeps its memory, and repeats its last action.
        A seed may stand for the key.
        """
        return jax.jit(self._act, static_argnums=6)

    def _act(
        self, state: AgentState, memory: Memory | None, obs: Array, mask: Any, first: Array, key: Array, explore: bool
    ) -> tuple[Memory, Array, Array]:
        task: Any = self.setup.task
        key = jax.random.key(key) if key.shape == () and jnp.issubdtype(key.dtype, jnp.integer) else key
        blank, usable = self.blank_memory(len(obs)), are_usable(obs)
        memory = memory or blank
        begun = memory.begun & ~first
        memory = memory._replace(begun=begun, action=select(begun, memory.action, blank.action))
        if task.frames and obs.shape[1:] != task.obs_spec.shape:
            obs = select(begun, task.frames.pushed(memory.frames, obs), task.frames.first(obs))
        mask = task.mask_in(obs) if mask is None else mask
        agents_mask = None if mask is None else task.masks.of_agent(mask)
        timestep = TimeStep(obs, memory.action, ~begun, action_mask=agents_mask)
        with blaming("the agent must act on these observations alone, with None for `timestep.extras`"):
            carry, action, _ = decide(self.setup.agent, state, memory.carry, timestep, key, explore)
        usable &= are_usable(action)
        action = task.actions.switched(action)
        frames = obs.astype(task.obs_spec.dtype) if task.frames else None

        def kept(new: Array, old: Array) -> Array:
            """A plug-in's carry may have parts that all rows share."""
            return select(usable if jnp.shape(new)[:1] == usable.shape else usable.all(), new, old)

        memory = jax.tree.map(kept, Memory(carry, action, frames, jnp.ones_like(usable)), memory)
        return memory, memory.action if mask is None else task.masks.enforced(memory.action, mask), usable


class Policy:
    """Call it with one observation or a batch [B, ...], to get one action or [B, ...] as the environment takes them.

    An observation may be flat, or as the environment shows it; a Series or a DataFrame is read by name. A recurrent
    policy, or one that stacks frames, remembers its earlier calls, so tell it where episodes begin: with `reset()`,
    or `first`. A reading that is not finite raises `InputError`, and a call that raises changes nothing.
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
        """The parameters and traced options that act.

        Args:
            run: One of `runs`. By default, the first.
            member: Which of a population. By default, the one in `members`.
        """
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
        """The action for an observation, or the actions [B, ...] for a batch.

        Args:
            obs: Flat, or as the environment shows it.
            key: A JAX key, to fix the draws. It is needed under `jit`.
            run: One of `runs`. By default, the first.
            explore: Act as in training, not as in evaluation.
            first: Whether this observation begins an episode: one flag, or [B].
            action_mask: The environment's, where that is no part of the observation.
        """
        run = self.runs[0] if run is None else run
        draws = np.uint32(self._calls % 2**32) if key is None else key
        memory, actions, rows = self._decide(self._memories.get(run), obs, draws, run, explore, first, action_mask)
        traced = isinstance(actions, jax.core.Tracer)
        if self.recurrent and traced:
            raise InputError("a recurrent policy cannot keep its memory under jit or vmap; use policy.step")
        self._calls += key is None
        if self.recurrent:
            self._memories[run] = memory
        translation = self.setup.task.actions
        asked = actions[rows] if traced else np.asarray(actions)[rows, ...]
        return asked[()] if translation.are_plain else translation.to_env(asked)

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
        """The pure form of a call, which returns (next memory, action).

        Under `jit` nothing can raise, so a row whose reading is not finite keeps its memory and its last action.

        Args:
            memory: What the last step returned, or None at the start.
            obs: Flat, or as the environment shows it; one, or a batch [B, ...].
            key: A JAX key.
            run: One of `runs`. By default, the first.
            explore: Act as in training, not as in evaluation.
            first: Where to forget the memory, as an episode begins: one flag, or [B].
            action_mask: The environment's, where that is no part of the observation.
        """
        memory, actions, rows = self._decide(memory, obs, key, run, explore, first, action_mask)
        return memory, self.setup.task.actions.to_env(actions[rows])

    def _decide(
        self, memory: Memory | None, obs: Any, key: Any, run: int | None, explore: bool, first: Any, action_mask: Any
    ) -> tuple[Memory, Array, int | slice]:
        """Also gives the index of the actions that were asked for. Each call of JAX's takes as long as the policy."""
        batch, single = observations_of(self.setup, obs, "the policy")
        if memory is not None and len(memory.begun) != len(batch):
            raise InputError(f"the policy remembers {len(memory.begun)} episodes, not {len(batch)}; call reset() first")
        if np.shape(first) not in ((), (len(batch),)):
            raise InputError(f"first must be one flag, or {len(batch)} of them, not of shape {np.shape(first)}")
        mask = masks_of(self.setup.task, action_mask, len(batch), single)
        first = np.asarray(first) if isinstance(first, bool) else jnp.asarray(first, bool)
        memory, actions, usable = self.actor.act(self.state(run), memory, batch, mask, first, key, explore)
        if not isinstance(usable, jax.core.Tracer) and not np.asarray(usable).all():
            raise InputError("the policy has no finite action: its run diverged, or the readings are far too large")
        return memory, actions, 0 if single else slice(None)
