"""A stored world model, as functions of NumPy arrays."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from worldmodel.dream.actions import checked_actions
from worldmodel.errors import InputError
from worldmodel.models.contract import TimeStep, TrainedModel
from worldmodel.models.grid import GridModel
from worldmodel.networks.one_hot import dense
from worldmodel.trained.inputs import batch_of, observations_of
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
        if not isinstance(agent.model, TrainedModel):
            raise InputError(
                "this run has no learned model; train with agent.model.kind ensemble, grid, observation, latent or rssm"
            )
        self.params = policy.params["model"]
        self._model, self._task, self._calls = agent.model, policy.setup.task, 0
        self._observe = jax.jit(self._state_after)
        self._step = jax.jit(self._imagine_one_step)
        self._decode = jax.jit(lambda params, states: self._model.decode(params, self._features(states)))
        self.state_size: int = self.encode(np.zeros(self._task.obs_spec.shape), key=jax.random.key(0)).size

    def encode(self, obs: Any, previous: Any = None, action: Any = None, *, key: Array | None = None) -> np.ndarray:
        """The state after one observation, or a batch.

        Alone, `obs` begins an episode. To go on with one, give the `previous` state and the `action` taken in it;
        only a recurrent model reads them.
        """
        batch, single = observations_of(self._task, obs, "the model")
        if batch.shape[1:] != self._task.obs_spec.shape:
            raise InputError(f"the model takes stacks of frames, of shape {self._task.obs_spec.shape}")
        timestep, carry = TimeStep.at_start(batch, self._task.action_space), self._model.initial_carry(len(batch))
        if (previous is None) != (action is None):
            raise InputError("encode needs both the previous state and the action taken in it, or neither")
        if previous is not None:
            carry, _ = batch_of(previous, (self.state_size,), "the model takes states")
            actions = checked_actions([action] if single else action, self._task.actions, "action")
            if not len(carry) == len(actions) == len(batch):
                raise InputError(
                    f"encode got {len(batch)} observations, {len(carry)} states and {len(actions)} actions"
                )
            timestep = TimeStep(batch, jax.numpy.asarray(actions), ~timestep.first)
        states = np.asarray(self._observe(self.params, carry, timestep, self._key(key)))
        return states[0] if single else states

    def imagine(self, state: Any, actions: Any, *, key: Array | None = None) -> Imagined:
        """Take `actions` [H, ...] in the environment's units; for a batch of states, also [H, B, ...]."""
        starts, single = batch_of(state, (self.state_size,), "the model takes states")
        space, shape = self._task.actions, self._task.actions.shape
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
        states = np.asarray(states, np.float32)
        if states.shape[-1:] != (self.state_size,):
            raise InputError(f"the model takes states of shape [..., {self.state_size}], not {list(states.shape)}")
        return np.asarray(self._decode(self.params, states)).reshape(states.shape[:-1] + self._task.obs_spec.shape)

    def _state_after(self, params: Any, carry: Any, timestep: TimeStep, key: Array) -> Array:
        """A model's features, unless its state is one vector that holds more than they do."""
        carry, features = self._model.observe(params, carry, timestep, key)
        return carry if isinstance(self._model, GridModel) else dense(features)

    def _features(self, states: Array) -> Any:
        return self._model.features(states) if isinstance(self._model, GridModel) else states

    def _imagine_one_step(self, params: Any, state: Array, action: Array, key: Array) -> tuple[Array, ...]:
        """Only a single step is compiled, so that a new horizon needs no new compilation."""
        next_state = dense(self._model.step(params, state, action, key))
        return next_state, *self._model.outcomes(params, state, action, next_state)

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
    """The model of one run; `at` takes the snapshot made at that many steps."""
    return WorldModel(StoredRun(path, {} if env is None else {"env.name": env}, trust_code, at, plug_ins).policy(run))
