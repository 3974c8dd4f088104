"""One step of a policy or a model, for one episode, as a function of named arrays in the user's own units."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.batch import select
from environments.contract import Box, Discrete, MultiDiscrete, Other
from environments.spaces.nesting import Part, as_box, name_of, nested, value_at
from environments.task import Task
from worldmodel.agents.dpc import DPC
from worldmodel.errors import InputError
from worldmodel.maths.pytrees import PyTree
from worldmodel.models.contract import TimeStep, is_learned
from worldmodel.models.states import Packing, dense_state, observed_state
from worldmodel.networks.one_hot import width
from worldmodel.planners.closed_loop import Remembered
from worldmodel.replay.ring import blank_rows
from worldmodel.trained.control.policies import speaks_by_name
from worldmodel.trained.inputs import are_usable
from worldmodel.trained.policy import Policy

Arrays = dict[str, Any]
TRIED_ROWS = 32


class Exportable(NamedTuple):
    function: Callable[[Arrays], Arrays]
    examples: Arrays  # of its inputs, in the file's dtypes, with no batch axis
    rows: Arrays | None = None  # [TRIED_ROWS, ...] of some inputs, on which to try the file. The others are made up.


def policy_step(policy: Policy, key: Array) -> Exportable:
    if isinstance(agent := policy.setup.agent, DPC) and speaks_by_name(agent):
        return _plant_policy_step(policy, agent)
    task: Any = policy.setup.task
    ports, memory = _Ports(policy), _Memory(policy.actor.blank_memory(1))
    examples, rows = ports.observations(), ports.observed_rows()
    if task.masks and not task.masks.place:
        examples["action_mask"] = task.masks.example
        rows["action_mask"] = np.random.default_rng(0).integers(0, 3, (TRIED_ROWS, *task.masks.example.shape))

    def step(given: Arrays) -> Arrays:
        before = memory.read(given["memory"]) if policy.recurrent else None
        mask = task.masks.read(given["action_mask"], jnp, ()).reshape(1, -1) if "action_mask" in given else None
        frame = ports.frame(given)
        after, action, _ = policy.actor.act(policy.state(), before, frame, mask, np.False_, key, False)
        return ports.shown_action(action[0]) | ({"next_memory": memory.write(after)} if policy.recurrent else {})

    return Exportable(step, examples | ({"memory": memory.empty} if policy.recurrent else {}), rows)


def _plant_policy_step(policy: Policy, agent: DPC) -> Exportable:
    """Its actions are reals, and no inputs are among them. What cannot be used leaves the memory as it was."""
    ports, problem, memory = _Ports(policy), agent.problem, _Memory(agent.initial_carry(1))
    shape = (1 + agent.preview, len(problem.inputs))

    def step(given: Arrays) -> Arrays:
        before, obs = memory.read(given["memory"]), given["observation"][None]
        inputs = given["inputs"][None] if problem.inputs else jnp.zeros((1, *shape))
        past = before.past_at(policy.params["model"], problem, obs, inputs[:, 0])
        actions = agent.decide(policy.params, past, inputs)
        usable = are_usable(obs, actions, *([inputs] if problem.inputs else []))
        after = select(usable, Remembered.after(problem, past, actions, inputs), before)
        last = before.drives[:, : len(problem.actions)]
        actions = select(usable, actions, problem.allowed(last, last, before.begun))
        return {"action": actions[0], "next_memory": memory.write(after)}

    examples, rows = ports.observations(), ports.observed_rows()
    if problem.inputs:
        examples["inputs"] = np.ones(shape, np.float32)
        rows["inputs"] = np.random.default_rng(0).uniform(problem.input_low, problem.input_high, (TRIED_ROWS, *shape))
    return Exportable(step, examples | {"memory": memory.empty}, rows)


class _ModelMemory(NamedTuple):
    begun: Array  # [1]
    carry: Any
    action: Array
    expected: Any  # a latent model's prediction of the present state
    frames: Array | None


def model_step(policy: Policy, key: Array) -> Exportable:
    """A latent model's forecast goes on from its own state, not from a decoded one; so it also takes `observed`.

    Inputs that cannot be used leave the memory as it was, and give a forecast of NaN.
    """
    task, model, params, ports = policy.setup.task, policy.setup.agent.model, policy.params["model"], _Ports(policy)
    is_latent, (observe_key, step_key) = model.has_latents, jax.random.split(key)
    observe = partial(observed_state, model, params, key=observe_key)
    start = TimeStep.at_start(blank_rows(task, 1).obs, task.action_space)
    expected = jax.eval_shape(observe, model.initial_carry(1), start)[1] if is_latent else None
    blank = _ModelMemory(
        begun=jnp.zeros(1, bool),
        carry=model.initial_carry(1),
        action=start.last_action,
        expected=jax.tree.map(jnp.zeros_like, expected),
        frames=start.obs if task.frames else None,
    )
    memory, recurrent = _Memory(blank), bool(jax.tree.leaves((blank.carry, blank.expected, blank.frames)))

    def step(given: Arrays) -> Arrays:
        before = memory.read(given["memory"]) if recurrent else blank
        before = select(before.begun, before, blank)
        obs, numbers = ports.frame(given), ports.action_numbers(given)
        observed = given["observed"] | ~before.begun if is_latent else jnp.ones(1, bool)
        usable = (are_usable(obs) | ~observed) & are_usable(numbers[None])
        if task.frames:
            obs = select(before.begun, task.frames.pushed(before.frames, obs), task.frames.first(obs))
            obs = select(observed, obs, before.frames)
        carry, state = observe(before.carry, TimeStep(obs, before.action, ~before.begun))
        if is_latent:
            state = select(observed, state, before.expected)
            carry = None if carry is None else state
        action = task.actions.from_numbers(numbers.reshape(1, *task.actions.shape))
        next_state = model.expected_step(params, state, action, step_key)
        reward, continuation = model.outcomes(params, state, action, next_state)
        forecast = model.decode(params, model.features(next_state)), reward, continuation
        next_obs, reward, continuation = select(usable, forecast, (np.float32("nan"),) * 3)
        found = ports.shown_observation(next_obs) | {"reward": reward[0], "continuation": continuation[0]}
        expected = dense_state(next_state) if is_latent else None
        after = _ModelMemory(jnp.ones(1, bool), carry, action, expected, obs if task.frames else None)
        return found | ({"next_memory": memory.write(select(usable, after, before))} if recurrent else {})

    examples = ports.observations() | ports.actions() | ({"observed": np.True_} if is_latent else {})
    rows = ports.observed_rows() | ports.action_rows()
    return Exportable(step, examples | ({"memory": memory.empty} if recurrent else {}), rows)


class _Memory:
    """One episode's memory as a float32 vector. Zeros, in which `begun` is false, start an episode."""

    def __init__(self, blank: PyTree) -> None:
        self._packing = Packing(_as_one_row(blank))
        self.empty = np.zeros(self._packing.size, np.float32)

    def read(self, vector: Array) -> Any:
        """A NaN would stay in a memory for ever, so it starts an episode too."""
        vector = jnp.where(jnp.where(jnp.isnan(vector), 1.0, 0.0).sum() == 0, vector, 0)
        return jax.tree.map(lambda x: x[0], self._packing.unpack(vector[None]))

    def write(self, memory: PyTree) -> Array:
        return self._packing.pack(_as_one_row(memory))[0]


def _as_one_row(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[None], tree)


class _Ports:
    """The file's named inputs and outputs: an array for each entry of a dict or a tuple, but one row for a table."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._task: Task = policy.setup.task
        dataset, observations = policy.setup.config.dataset, self._task.observations
        self._is_row = bool(dataset and dataset.observations and not policy.setup.has_environment)
        row = Part((), Box(-np.inf, np.inf, observations.shape), slice(None))
        self._observed = [row] if self._is_row else observations.parts
        self._driven = {_name("action", part): part for part in self._task.actions.parts}
        if dataset and dataset.inputs:  # the last of the task's actions
            low, high, count = self._task.actions.low, self._task.actions.high, len(dataset.actions or ())
            places = {"action": slice(count), "inputs": slice(count, None)}
            self._driven = {name: Part((), Box(low[x], high[x], low[x].shape), x) for name, x in places.items()}
        if other := [name_of(part.path) for part in self._observed if isinstance(part.space, Other)]:
            raise InputError(f"its observations' entry {other[0]} is of a space that only Gymnasium can translate")

    def observations(self) -> Arrays:
        return {_name("observation", part): _example(part) for part in self._observed}

    def actions(self) -> Arrays:
        return {name: _example(part) for name, part in self._driven.items()}

    def observed_rows(self) -> Arrays:
        """A model that has states of its own knows what is typical, which may be far from 0, as a meter is."""
        rows = {_name("observation", part): _rows_within(part) for part in self._observed}
        model, random = self._policy.setup.agent.model, np.random.default_rng(0)
        if not (self._is_row and is_learned(model)) or model.features_begin_with_observations:
            return rows
        params, start = self._policy.params["model"], blank_rows(self._task, TRIED_ROWS).obs
        timestep = TimeStep.at_start(start, self._task.action_space)
        like = jax.eval_shape(model.observe, params, model.initial_carry(TRIED_ROWS), timestep, jax.random.key(0))[1]
        features = jnp.asarray(random.normal(size=(TRIED_ROWS, width(like))), jnp.float32)
        return {"observation": np.asarray(model.decode(params, features))}

    def action_rows(self) -> Arrays:
        return {name: _rows_within(part) for name, part in self._driven.items()}

    def frame(self, given: Arrays) -> Array:
        """The agent's observation [1, ...], before any stacking."""
        task, by_path = self._task, {part.path: given[_name("observation", part)] for part in self._observed}
        own = by_path[()] if () in by_path else nested(task.observations.space, lambda path, _: by_path.get(path))
        return (own if self._is_row else task.observations.encode(own, jnp))[None].astype(task.obs_spec.dtype)

    def shown_observation(self, flat: Array) -> Arrays:
        """Of an expected one [1, O]. A discrete entry takes its likeliest value, and any other stays real."""
        task, found = self._task, {}
        newest = task.spaces.newest_frame(flat.reshape(1, *task.obs_spec.shape)).ravel()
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

    def action_numbers(self, given: Arrays) -> Array:
        return jnp.concatenate([given[name].ravel().astype(jnp.float32) for name in self._driven])


def _name(kind: str, part: Part) -> str:
    return ".".join([kind, *map(str, part.path)])


def _example(part: Part) -> np.ndarray:
    box = as_box(part.space)
    return np.asarray(np.clip(np.ones(box.shape), box.low, box.high), _dtype_in_file(box))


def _dtype_in_file(box: Box) -> Any:
    if box.dtype in (bool, np.uint8):
        return box.dtype
    if box.dtype.kind not in "iu":
        return np.float32
    own, int32 = np.iinfo(box.dtype), np.iinfo(np.int32)
    if max(np.min(box.low), own.min) >= int32.min and min(np.max(box.high), own.max) <= int32.max:
        return np.int32
    return np.uint64 if box.dtype == np.uint64 and np.max(box.high) > 2.0**63 else np.int64


def _rows_within(part: Part) -> np.ndarray:
    """[TRIED_ROWS, ...], spread over the part's bounds; where those say little, of sizes from 0.1 to 100."""
    box, random = as_box(part.space), np.random.default_rng([part.place.start or 0, 1])
    shape, is_whole = (TRIED_ROWS, *box.shape), box.dtype.kind in "biu"
    sizes = 10 ** random.uniform(-1, 2, (TRIED_ROWS, *[1] * len(box.shape)))
    bounded = np.maximum(np.abs(box.low), np.abs(box.high)) < 1e15
    spread = random.uniform(np.where(bounded, box.low, 0), np.where(bounded, box.high, 0) + is_whole, shape)
    rows = np.where(bounded, spread, np.clip(sizes * random.normal(size=shape), box.low, box.high))
    return np.floor(rows) if is_whole else rows
