"""A stored world model, as functions of NumPy arrays."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from worldmodel.errors import InputError
from worldmodel.models.contract import TimeStep, is_learned
from worldmodel.models.states import Packing, are_alike, dense_state, observed_state
from worldmodel.replay.ring import blank_rows
from worldmodel.trained.inputs import batch_of, checked_actions, in_order, observations_of
from worldmodel.trained.policy import Policy
from worldmodel.trained.stored import PathLike, StoredRun


class Imagined(NamedTuple):
    """Entry t is what action t leads to."""

    states: np.ndarray  # [H, ..., F]
    rewards: np.ndarray  # [H, ...], expected
    continuations: np.ndarray  # [H, ...], the chance of not terminating


class WorldModel:
    """A state is a vector [F], or a batch of them [B, F]. Each call samples afresh, unless it is given a `key`."""

    def __init__(self, policy: Policy) -> None:
        agent = policy.setup.agent
        if not is_learned(agent.model):
            raise InputError(
                "this run has no learned model; train with agent.model.kind ensemble, grid, observation, latent or rssm"
            )
        self.params = policy.params["model"]
        self._model, self._setup, self._task, self._calls = agent.model, policy.setup, policy.setup.task, 0
        self._columns = getattr(policy.setup.config.dataset, "actions", None)
        start = TimeStep.at_start(blank_rows(self._task, 1).obs, self._task.action_space)
        observe = partial(observed_state, self._model, self.params, self._model.initial_carry(1))
        carry, state = jax.eval_shape(observe, start, jax.random.key(0))
        # A carry that is not the state travels beside it, with a flag that says whether it is up to date.
        self._carry_is_state = are_alike(carry, state)
        self._keeps_carry = bool(jax.tree.leaves(carry)) and not self._carry_is_state
        self._packing = Packing((state, (np.ones(1, bool), carry) if self._keeps_carry else None))
        self.state_size: int = self._packing.size
        self._observe = jax.jit(self._state_after)
        self._step = jax.jit(self._imagine_one_step)
        self._decode = jax.jit(self._expected_observations)

    def encode(self, obs: Any, previous: Any = None, action: Any = None, *, key: Array | None = None) -> np.ndarray:
        """The state after one observation, or a batch.

        Alone, `obs` begins an episode. To go on with one, give the `previous` state and the `action` taken in it;
        only a recurrent model reads them. A Series or a DataFrame is read by name.
        """
        batch, single = observations_of(self._setup, obs, "the model")
        if batch.shape[1:] != self._task.obs_spec.shape:
            raise InputError(f"the model takes stacks of frames, of shape {self._task.obs_spec.shape}")
        timestep, carry = TimeStep.at_start(batch, self._task.action_space), self._model.initial_carry(len(batch))
        if (previous is None) != (action is None):
            raise InputError("encode needs both the previous state and the action taken in it, or neither")
        if previous is not None:
            previous, _ = batch_of(previous, (self.state_size,), "the model takes states")
            action = self._in_order(action)
            actions = checked_actions([action] if single else action, self._task.actions, "action")
            if not len(previous) == len(actions) == len(batch):
                raise InputError(
                    f"encode got {len(batch)} observations, {len(previous)} states and {len(actions)} actions"
                )
            timestep, carry = TimeStep(batch, jnp.asarray(actions), ~timestep.first), self._carry_in(previous)
        states = np.asarray(self._observe(self.params, carry, timestep, self._key(key)))
        return states[0] if single else states

    def imagine(self, state: Any, actions: Any, *, key: Array | None = None) -> Imagined:
        """Take `actions` [H, ...] in the environment's units; for a batch of states, also [H, B, ...]."""
        starts, single = batch_of(state, (self.state_size,), "the model takes states")
        space, shape, actions = self._task.actions, self._task.actions.shape, self._in_order(actions)
        if not single and np.shape(actions)[1:] == (len(starts), *shape):
            taken = checked_actions(np.reshape(actions, (-1, *shape)), space, "actions")
            taken = taken.reshape(-1, len(starts), *taken.shape[1:])
        else:
            taken = np.repeat(checked_actions(actions, space, "actions")[:, None], len(starts), axis=1)
        steps = []
        for action, step_key in zip(taken, jax.random.split(self._key(key), len(taken)), strict=True):
            starts, *outcomes = self._step(self.params, starts, action, step_key)
            steps.append((starts, *outcomes))
        return Imagined(*(np.stack(x)[:, 0] if single else np.stack(x) for x in zip(*steps, strict=True)))

    def decode(self, states: Any) -> np.ndarray:
        """The expected observations of states [..., F]: for bool observations, each entry's probability."""
        if not self._model.has_decoder:
            raise InputError("this model has no decoder")
        states = np.asarray(states, np.float32)
        if states.shape[-1:] != (self.state_size,):
            raise InputError(f"the model takes states of shape [..., {self.state_size}], not {list(states.shape)}")
        batch, _ = batch_of(states.reshape(-1, self.state_size), (self.state_size,), "the model takes states")
        return np.asarray(self._decode(self.params, batch)).reshape(states.shape[:-1] + self._task.obs_spec.shape)

    def _in_order(self, actions: Any) -> Any:
        """A table's actions may be given by name."""
        ordered = in_order(actions, self._columns, "the model was given actions")
        return ordered if ordered is actions or self._task.actions.shape else ordered[..., 0]

    def _carry_in(self, vectors: Array) -> Any:
        state, beside = self._packing.unpack(vectors)
        if not self._keeps_carry:
            return state if self._carry_is_state else None
        if not beside[0].all():
            raise InputError("this model's memory is not its state, so `previous` must come from encode, not imagine")
        return beside[1]

    def _state_after(self, params: Any, carry: Any, timestep: TimeStep, key: Array) -> Array:
        carry, state = observed_state(self._model, params, carry, timestep, key)
        return self._packing.pack((state, (jnp.ones_like(timestep.first), carry) if self._keeps_carry else None))

    def _expected_observations(self, params: Any, vectors: Array) -> Array:
        return self._model.decode(params, self._model.features(self._packing.unpack(vectors)[0]))

    def _imagine_one_step(self, params: Any, vectors: Array, action: Array, key: Array) -> tuple[Array, ...]:
        """Only a single step is compiled, so that a new horizon needs no new compilation."""
        state, beside = self._packing.unpack(vectors)
        next_state = dense_state(self._model.step(params, state, action, key))
        next_vectors = self._packing.pack((next_state, jax.tree.map(jnp.zeros_like, beside)))
        return next_vectors, *self._model.outcomes(params, state, action, next_state)

    def _key(self, key: Array | None) -> Array:
        self._calls += key is None
        return jax.random.key(self._calls) if key is None else key


def load_model(
    path: PathLike,
    run: int = 0,
    *,
    env: Any = None,
    at: int | None = None,
    plug_ins: Iterable[Any] = (),
    trust_code: bool = False,
) -> WorldModel:
    """The learned model of a stored run, with `encode`, `imagine` and `decode`.

    Args:
        path: The run folder.
        run: The run's number.
        env: The environment, if training was given it as an object.
        at: Takes the snapshot that `eval.keep_params` made at that many steps.
        plug_ins: The classes that training was given as objects.
        trust_code: Allows importing the modules that the stored config names.
    """
    return WorldModel(StoredRun(path, {} if env is None else {"env.name": env}, trust_code, at, plug_ins).policy(run))
