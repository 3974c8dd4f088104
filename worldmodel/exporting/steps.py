"""One step of a policy or a model, for one episode, as a function of named arrays in the user's own units."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.batch import select, zero_action
from environments.contract import Box, Discrete, MultiDiscrete, Other
from environments.spaces.nesting import Part, as_box, name_of, nested, value_at
from environments.task import Task
from worldmodel.errors import InputError
from worldmodel.maths.pytrees import PyTree
from worldmodel.models.contract import TimeStep
from worldmodel.models.latent_variables import LatentVariableModel
from worldmodel.networks.one_hot import dense
from worldmodel.trained.policy import Policy

Arrays = dict[str, Any]


class Exportable(NamedTuple):
    function: Callable[[Arrays], Arrays]
    examples: Arrays  # of its inputs, with no batch axis


def policy_step(policy: Policy, key: Array) -> Exportable:
    task: Any = policy.setup.task
    agent, spaces = policy.setup.agent, _Spaces(policy)
    blank = (agent.initial_carry(1), zero_action(task.action_space)[None], *spaces.blank_stack())
    memory, examples = _Memory(blank), spaces.observations()
    if task.masks and not task.masks.place:
        examples["action_mask"] = np.ones(task.masks.shape, bool)

    def step(given: Arrays) -> Arrays:
        first, before = memory.read(given["memory"]) if policy.recurrent else (jnp.ones(1, bool), blank)
        obs = spaces.stacked(given, first, before[-1])
        mask = (
            task.masks.read(given["action_mask"], jnp, ()).reshape(1, -1)
            if "action_mask" in given
            else task.mask_in(obs)
        )
        after, action = policy.actor.act(policy.state(), before, obs, mask, first, key, False)
        return spaces.shown_action(action[0]) | ({"next_memory": memory.write(after)} if policy.recurrent else {})

    return Exportable(step, examples | ({"memory": memory.empty} if policy.recurrent else {}))


def model_step(policy: Policy, key: Array) -> Exportable:
    """A latent model's forecast goes on from its own state, not from a decoded one; so it also takes `observed`."""
    task, model, params, spaces = policy.setup.task, policy.setup.agent.model, policy.params["model"], _Spaces(policy)
    is_latent, (observe_key, step_key) = isinstance(model, LatentVariableModel), jax.random.split(key)

    def observe(carry: Any, timestep: TimeStep) -> tuple[Any, Any]:
        carry, features = model.observe(params, carry, timestep, observe_key)
        state = model.present_state(carry, features, timestep)
        return carry, dense(state) if is_latent else state

    start = TimeStep.at_start(jnp.zeros((1, *task.obs_spec.shape), task.obs_spec.dtype), task.action_space)
    expected = (
        jax.tree.map(jnp.zeros_like, jax.eval_shape(observe, model.initial_carry(1), start)[1]) if is_latent else None
    )
    blank = (model.initial_carry(1), start.last_action, expected, *spaces.blank_stack())
    memory, recurrent = _Memory(blank), len(jax.tree.leaves(blank)) > 1

    def step(given: Arrays) -> Arrays:
        first, before = memory.read(given["memory"]) if recurrent else (start.first, blank)
        obs, action = spaces.stacked(given, first, before[-1]), spaces.read_action(given)
        carry, state = observe(before[0], TimeStep(obs, before[1], first))
        if is_latent:
            state = select(given["observed"] | first, state, before[2])
            carry = None if carry is None else state
        next_state = model.expected_step(params, state, action, step_key)
        reward, continuation = model.outcomes(params, state, action, next_state)
        found = spaces.shown_observation(model.decode(params, model.features(next_state)))
        after = (carry, action, dense(next_state) if is_latent else None, *[obs] * bool(task.frames))
        found |= {"reward": reward[0], "continuation": continuation[0]}
        return found | ({"next_memory": memory.write(after)} if recurrent else {})

    examples = spaces.observations() | spaces.actions() | ({"observed": np.True_} if is_latent else {})
    return Exportable(step, examples | ({"memory": memory.empty} if recurrent else {}))


class _Memory:
    """Any arrays as one float32 vector, behind a flag that is 0 at an episode's start."""

    def __init__(self, blank: PyTree) -> None:
        self._leaves, self._structure = jax.tree.flatten(blank)
        self._ends = np.cumsum([1, *(x.size for x in self._leaves)])
        self.empty = np.zeros(self._ends[-1], np.float32)

    def read(self, vector: Array) -> tuple[Array, PyTree]:
        places = zip(self._leaves, self._ends, self._ends[1:], strict=False)
        leaves = [vector[start:end].reshape(x.shape).astype(x.dtype) for x, start, end in places]
        return vector[:1] == 0, jax.tree.unflatten(self._structure, leaves)

    def write(self, tree: PyTree) -> Array:
        return jnp.concatenate([jnp.ones(1), *(x.ravel().astype(jnp.float32) for x in jax.tree.leaves(tree))])


class _Spaces:
    """An array for each entry of a dict or a tuple; but a table's columns stay one row."""

    def __init__(self, policy: Policy) -> None:
        self._task: Task = policy.setup.task
        dataset, observations = policy.setup.config.dataset, self._task.observations
        self._is_row = bool(dataset and dataset.observations and not policy.setup.has_environment)
        self._observed = [Part((), Box(0, 0, observations.shape), slice(None))] if self._is_row else observations.parts
        if other := [name_of(part.path) for part in self._observed if isinstance(part.space, Other)]:
            raise InputError(f"its observations' entry {other[0]} is of a space that only Gymnasium can translate")

    def observations(self) -> Arrays:
        return {_name("observation", part): _example(part) for part in self._observed}

    def actions(self) -> Arrays:
        return {_name("action", part): _example(part) for part in self._task.actions.parts}

    def blank_stack(self) -> list[Array]:
        return [jnp.zeros((1, *self._task.obs_spec.shape), self._task.obs_spec.dtype)] * bool(self._task.frames)

    def stacked(self, given: Arrays, first: Array, stack: Any) -> Array:
        """The agent's observation [1, ...]."""
        task, by_path = self._task, {part.path: given[_name("observation", part)] for part in self._observed}
        own = by_path[()] if () in by_path else nested(task.observations.space, lambda path, _: by_path.get(path))
        obs = (own if self._is_row else task.observations.encode(own, jnp))[None].astype(task.obs_spec.dtype)
        return select(first, task.frames.first(obs), task.frames.pushed(stack, obs)) if task.frames else obs

    def shown_observation(self, flat: Array) -> Arrays:
        """Of an expected one [1, O]. A discrete entry takes its likeliest value, and any other stays real."""
        task, found = self._task, {}
        newest = task.frames.newest(flat.reshape(1, *task.obs_spec.shape)).ravel() if task.frames else flat[0]
        for part in self._observed:
            values, box = newest[part.place], as_box(part.space)
            if isinstance(part.space, Discrete | MultiDiscrete):
                pieces = jnp.split(values, np.cumsum(box.high - box.low + 1).astype(int)[:-1])
                values = jnp.stack([x.argmax() for x in pieces]) + box.low.ravel().astype(np.int32)
            found[_name("next_observation", part)] = values.reshape(box.shape)
        return found

    def shown_action(self, action: Array) -> Arrays:
        own = self._task.actions.to_env(action)
        return {_name("action", part): value_at(own, part.path) for part in self._task.actions.parts}

    def read_action(self, given: Arrays) -> Array:
        """The agent's [1, ...]."""
        actions = self._task.actions
        numbers = jnp.concatenate([given[_name("action", part)].ravel().astype(jnp.float32) for part in actions.parts])
        if isinstance(actions.space, Box):
            return numbers.reshape(1, *actions.shape)
        strides = actions.space.n // np.cumprod(actions.counts)
        return ((numbers - actions.low) * strides).sum(keepdims=True).astype(jnp.int32)


def _name(kind: str, part: Part) -> str:
    return ".".join([kind, *map(str, part.path)])


def _example(part: Part) -> np.ndarray:
    box = as_box(part.space)
    dtype = box.dtype if box.dtype in (bool, np.uint8) else np.int32 if box.dtype.kind in "iu" else np.float32
    return np.asarray(np.clip(np.ones(box.shape), box.low, box.high), dtype)
