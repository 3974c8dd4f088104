"""A stored world model, as functions of NumPy arrays that JAX can also transform."""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from worldmodel.agents.dpc import DPC
from worldmodel.config.options.plug_ins import NO_CODE, Trust
from worldmodel.errors import InputError
from worldmodel.maths.pytrees import PyTree
from worldmodel.models.contract import TimeStep, is_learned
from worldmodel.models.states import Packing, are_alike, dense_state, observed_state
from worldmodel.replay.ring import blank_rows
from worldmodel.trained.inputs import (
    LARGEST,
    batch_of,
    checked_actions,
    given_shape,
    in_order,
    module_for,
    observations_of,
    sequence_of,
)
from worldmodel.trained.policy import Policy
from worldmodel.trained.stored import PathLike, StoredRun


class Imagined(NamedTuple):
    """Entry t is what action t leads to."""

    states: np.ndarray  # [H, ..., F]
    rewards: np.ndarray  # [H, ...], expected
    continuations: np.ndarray  # [H, ...], the chance of not terminating


class WorldModel:
    """A state is a vector [F], or a batch of them [B, F]. Each call samples afresh, unless it is given a `key`.

    Every method works inside `jax.grad` and `jax.jit`. It then gives JAX's arrays, and checks only shapes.
    """

    def __init__(self, policy: Policy, trust: Trust = NO_CODE) -> None:
        agent = policy.setup.agent
        if not is_learned(agent.model):
            raise InputError(
                "this run has no learned model; train with agent.model.kind ensemble, grid, observation, latent or rssm"
            )
        self.params = policy.params["model"]
        self._model, self._setup, self._task, self._calls = agent.model, policy.setup, policy.setup.task, 0
        self._columns = getattr(policy.setup.config.dataset, "drives", None)
        self._accepted = copy.copy(self._task.actions)
        if inputs := getattr(policy.setup.config.dataset, "inputs", None):  # which may leave the log's ranges
            self._accepted.low = np.append(self._accepted.low[: -len(inputs)], [-LARGEST] * len(inputs))
            self._accepted.high = np.append(self._accepted.high[: -len(inputs)], [LARGEST] * len(inputs))
        self._agent, self._cost = agent, agent.cost_under(trust) if isinstance(agent, DPC) else None
        start = TimeStep.at_start(blank_rows(self._task, 1).obs, self._task.action_space)
        observe = partial(observed_state, self._model, self.params, self._model.initial_carry(1))
        carry, state = jax.eval_shape(observe, start, jax.random.key(0))
        # A carry that is not the state travels beside it, with a flag that says whether it is up to date.
        self._carry_is_state = are_alike(carry, state)
        self._keeps_carry = bool(jax.tree.leaves(carry)) and not self._carry_is_state
        self._packing = Packing((state, (np.ones(1, bool), carry) if self._keeps_carry else None))
        self.state_size: int = self._packing.size
        self._observe = jax.jit(self._state_after)
        self._observe_all = jax.jit(self._states_after)
        self._imagine = jax.jit(self._imagined)
        self._decode = jax.jit(self._expected_observations)

    def encode(self, obs: Any, previous: Any = None, action: Any = None, *, key: Array | None = None) -> np.ndarray:
        """The state after one observation, or a batch.

        Alone, `obs` begins an episode. To go on with one, give the `previous` state and the `action` taken in it;
        only a recurrent model reads them. A Series or a DataFrame is read by name.
        """
        batch, single = observations_of(self._setup, obs, "the model")
        self._refuse_single_frames(batch.shape[1:])
        timestep, carry = TimeStep.at_start(batch, self._task.action_space), self._model.initial_carry(len(batch))
        if (previous is None) != (action is None):
            raise InputError("encode needs both the previous state and the action taken in it, or neither")
        if previous is not None:
            previous, _ = batch_of(previous, (self.state_size,), "the model takes states")
            action = self._in_order(action)
            actions = checked_actions([action] if single else action, self._accepted, "action")
            if not len(previous) == len(actions) == len(batch):
                raise InputError(
                    f"encode got {len(batch)} observations, {len(previous)} states and {len(actions)} actions"
                )
            timestep, carry = TimeStep(batch, jnp.asarray(actions), ~timestep.first), self._carry_in(previous)
        states = _returned(self._observe(self.params, carry, timestep, self._key(key))[1])
        return states[0] if single else states

    def encode_sequence(self, observations: Any, actions: Any, *, key: Array | None = None) -> np.ndarray:
        """The state [T, F] after each of an episode's first T observations, given the T − 1 actions between them.

        For a batch of episodes, observations are [T, B, ...], actions [T − 1, B, ...], and the states [T, B, F].
        """
        obs, single = sequence_of(self._setup, observations, "the model")
        self._refuse_single_frames(obs.shape[2:])
        (length, size), given = obs.shape[:2], given_shape(actions := self._in_order(actions))[:1]
        if given != (length - 1,):
            raise InputError(f"actions: give the {length - 1} that lie between {length} observations")
        timestep = TimeStep.at_start(obs[0], self._task.action_space)
        taken = self._actions(actions, size, single) if length > 1 else timestep.last_action[None][:0]
        last_actions = module_for(taken).concatenate([timestep.last_action[None], taken])
        first: Any = np.repeat(np.arange(length)[:, None] == 0, size, axis=1)
        steps = TimeStep(obs, last_actions, first)
        states = _returned(self._observe_all(self.params, self._padded(steps, key)))[:length]
        return states[:, 0] if single else states

    def imagine(self, state: Any, actions: Any, *, key: Array | None = None) -> Imagined:
        """Take `actions` [H, ...] in the environment's units; for a batch of states, also [H, B, ...]."""
        starts, single = batch_of(state, (self.state_size,), "the model takes states")
        taken = self._actions(self._in_order(actions), len(starts), single)
        steps = (_returned(x)[: len(taken)] for x in self._imagine(self.params, starts, self._padded(taken, key)))
        return Imagined(*(x[:, 0] if single else x for x in steps))

    def decode(self, states: Any) -> np.ndarray:
        """The expected observations of states [..., F]: for bool observations, each entry's probability."""
        if not self._model.has_decoder:
            raise InputError("this model has no decoder")
        states = module_for(states).asarray(states, np.float32)
        if states.shape[-1:] != (self.state_size,):
            raise InputError(f"the model takes states of shape [..., {self.state_size}], not {list(states.shape)}")
        batch, _ = batch_of(states.reshape(-1, self.state_size), (self.state_size,), "the model takes states")
        return _returned(self._decode(self.params, batch)).reshape(states.shape[:-1] + self._task.obs_spec.shape)

    def _refuse_single_frames(self, shape: tuple[int, ...]) -> None:
        if shape != self._task.obs_spec.shape:
            raise InputError(f"the model takes stacks of frames, of shape {self._task.obs_spec.shape}")

    def _actions(self, actions: Any, size: int, single: bool) -> Any:
        """The agent's [H, B, ...], from actions for each of the batch, or for all of it alike."""
        space, shape = self._accepted, self._task.actions.shape
        if single or given_shape(actions)[1:] != (size, *shape):
            return checked_actions(actions, space, "actions")[:, None].repeat(size, axis=1)
        taken = checked_actions(module_for(actions).asarray(actions).reshape(-1, *shape), space, "actions")
        return taken.reshape(-1, size, *taken.shape[1:])

    def _padded(self, steps: PyTree, key: Array | None) -> tuple[PyTree, Array]:
        """Steps [T, ...] and a key for each, lengthened to a power of two, so that few lengths need a compilation."""
        length, xp = len(jax.tree.leaves(steps)[0]), module_for(steps)
        order = np.minimum(np.arange(1 << (length - 1).bit_length()), length - 1)
        return jax.tree.map(lambda x: xp.asarray(x)[order], steps), jax.random.split(self._key(key), len(order))

    def _in_order(self, actions: Any) -> Any:
        """A table's actions may be given by name."""
        ordered = in_order(actions, self._columns, "the model was given actions")
        return ordered if ordered is actions or self._task.actions.shape else ordered[..., 0]

    def _carry_in(self, vectors: Array) -> Any:
        state, beside = self._packing.unpack(vectors)
        if not self._keeps_carry:
            return state if self._carry_is_state else None
        if module_for(vectors) is np and not beside[0].all():
            raise InputError("this model's memory is not its state, so `previous` must come from encode, not imagine")
        return beside[1]

    def _state_after(self, params: Any, carry: Any, timestep: TimeStep, key: Array) -> tuple[Any, Array]:
        carry, state = observed_state(self._model, params, carry, timestep, key)
        beside = (jnp.ones_like(timestep.first), carry) if self._keeps_carry else None
        return carry, self._packing.pack((state, beside))

    def _states_after(self, params: Any, steps: tuple[TimeStep, Array]) -> Array:
        carry = self._model.initial_carry(steps[0].first.shape[1])
        return jax.lax.scan(lambda carry, step: self._state_after(params, carry, *step), carry, steps)[1]

    def _expected_observations(self, params: Any, vectors: Array) -> Array:
        return self._model.decode(params, self._model.features(self._packing.unpack(vectors)[0]))

    def _imagined(self, params: Any, starts: Array, steps: tuple[Array, Array]) -> tuple[Array, ...]:
        def advance(vectors: Array, step: tuple[Array, Array]) -> tuple[Array, tuple[Array, ...]]:
            (state, beside), (action, key) = self._packing.unpack(vectors), step
            next_state = dense_state(self._model.step(params, state, action, key))
            vectors = self._packing.pack((next_state, jax.tree.map(jnp.zeros_like, beside)))
            return vectors, (vectors, *self._model.outcomes(params, state, action, next_state))

        states, rewards, continuations = jax.lax.scan(advance, starts.astype(jnp.float32), steps)[1]
        return states, self._own_rewards(params, starts, states, steps[0]) if self._cost else rewards, continuations

    def _own_rewards(self, params: Any, starts: Array, states: Array, actions: Array) -> Array:
        """[H, B], by the function that a plant's policy was learned for. The last inputs are taken to hold."""
        assert self._cost and isinstance(self._agent, DPC)
        problem, path = self._agent.problem, jnp.concatenate([starts[None], states])
        obs = jax.vmap(partial(self._expected_observations, params))(path)
        actions, inputs = jnp.split(self._agent.model.numbers(actions), [len(problem.actions)], axis=-1)
        leading, own = jnp.concatenate([inputs[:1], inputs]), jnp.concatenate([inputs, inputs[-1:]])
        rows = jnp.concatenate([obs, jnp.where(problem.are_immediate[None, None], leading, own)], axis=-1)
        return -self._cost(rows[:-1], actions, rows[1:])

    def _key(self, key: Array | None) -> Array:
        self._calls += key is None
        return jax.random.key(self._calls) if key is None else key


def _returned(values: Array) -> Any:
    return module_for(values).asarray(values)


def load_model(
    path: PathLike,
    run: int = 0,
    *,
    env: Any = None,
    at: int | None = None,
    plug_ins: Iterable[Any] = (),
    trust_code: bool = False,
) -> WorldModel:
    """The learned model of a stored run, with `encode`, `encode_sequence`, `imagine` and `decode`.

    Args:
        path: The run folder.
        run: The run's number.
        env: The environment, if training was given it as an object.
        at: Takes the snapshot that `eval.keep_params` made at that many steps.
        plug_ins: The classes that training was given as objects.
        trust_code: Allows importing the modules that the stored config names.
    """
    stored = StoredRun(path, {} if env is None else {"env.name": env}, trust_code, at, plug_ins)
    return WorldModel(stored.policy(run), stored.trust)
