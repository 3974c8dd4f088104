"""What a model must do, with the defaults of one that has no memory; and how any model is rolled out.

E counts environments, B a batch, L the rows of a window, H the steps of a rollout, and F the features' width.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from environments import Box, Discrete
from environments.batch import zero_action
from environments.task import Task, TaskState
from worldmodel.compatibility import link_names
from worldmodel.config.options.models import TrainedModelOptions
from worldmodel.maths.pytrees import Carry, Extras, Hyper, Metrics, Params, PyTree, State, without_last
from worldmodel.maths.scales import update_scale
from worldmodel.networks.actions import action_input
from worldmodel.networks.observations import flatten
from worldmodel.networks.one_hot import Features, dense
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows

Policy = Callable[[Array, Features], Array]  # (key, features [B, F]) to actions [B]

# The entry of a model's parameters that is kept by `on_rows`, not by the optimiser.
STATISTICS = "statistics"
# The extra of an imagined step [B] that is 0 where the model is too unsure for the step to be learned from.
TRUSTED = "trusted"
# One that scales how much the step counts, beside real rows.
WEIGHT = "weight"
# The term [B] of a weighted loss that holds each window's own, unweighted. It becomes that window's priority.
ROW_LOSSES = "row_losses"


class TimeStep(NamedTuple):
    """What E environments show an agent before it acts."""

    obs: Array  # [E, ...]
    last_action: Array  # [E, ...], meaningless where `first`
    first: Array  # [E], true at the start of an episode
    extras: Extras = None  # what the agent stores of the simulator's state; None where that is not at hand
    action_mask: Any = None  # [E, A], of the legal actions, if the task has masks

    @staticmethod
    def at_start(obs: Array, actions: Box | Discrete, action_mask: Array | None = None) -> "TimeStep":
        last_action = jnp.repeat(zero_action(actions)[None], len(obs), axis=0)
        return TimeStep(obs, last_action, jnp.ones(len(obs), bool), action_mask=action_mask)


class ImaginedStep(NamedTuple):
    state: State
    reward: Array  # [B]
    continuation: Array  # [B], the chance of not terminating
    extras: dict[str, Array] | None = None  # each [B, ...]


class Rollout(NamedTuple):
    """H steps from B starts. Reward and continuation t belong to the step from features t to t + 1."""

    features: Features  # [H + 1, B, F]
    actions: Array  # [H, B, ...], as the policy drew them: continuous ones may lie outside their bounds
    rewards: Array  # [H, B]
    continuations: Array  # [H, B], the chance of not terminating
    extras: dict[str, Array] | None = None  # those of `imagine_step`, each [H, B, ...]
    action_masks: Any = None  # [H + 1, B, A], of the legal actions, if the task has masks

    @staticmethod
    def of(rows: Transition) -> "Rollout":
        """Real rows [B, ...] whose observations are features, as a rollout of one step."""
        before, after = (rows.obs, rows.action_mask), (rows.next_obs, rows.next_action_mask)
        features, masks = jax.tree.map(lambda *pair: jnp.stack(pair), before, after)
        return Rollout(features, rows.action[None], rows.reward[None], 1.0 - rows.terminated[None], action_masks=masks)

    def weighted(self, weights: Array) -> Array:
        """`weights` [H, B], times the model's own, and 0 from the first step that it does not trust."""
        extras = self.extras or {}
        weights = weights * extras[WEIGHT] if WEIGHT in extras else weights
        return weights * jnp.cumprod(extras[TRUSTED], axis=0) if TRUSTED in extras else weights

    def lambdas(self, value: Array | float) -> Array | float:
        """The λ of each step [H, B]: `value`, but 0 where the next step is not trusted, so that returns stop there."""
        extras = self.extras or {}
        return value * jnp.roll(extras[TRUSTED], -1, axis=0) if TRUSTED in extras else value


class Model:
    """Unless a subclass says otherwise, it has no parameters, and its features are the flat observation."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        link_names(cls, "follow", "observe_windows")
        link_names(cls, "arrivals", "features_after")

    def __init__(self, options: Any, task: Task) -> None:
        self.options = options
        self.task = task
        self.obs_size = math.prod(task.obs_spec.shape)

    @property
    def features_are_observations(self) -> bool:
        return type(self).encode is Model.encode and type(self).observe is Model.observe

    def init(self, key: Array) -> dict[str, Params]:
        return {}

    def initial_carry(self, num_envs: int) -> Carry:
        return None

    def observe(self, params: Params, carry: Carry, percept: TimeStep, key: Array) -> tuple[Carry, Features]:
        """The next carry, and the features [E, F] on which the learner acts."""
        return carry, self.encode(params, percept.obs, key)

    def encode(self, params: Params, obs: Array, key: Array) -> Features:
        return flatten(obs)

    def extras(self, state: TaskState) -> Extras:
        """What to store with a row, given the simulator's state [E, ...] before its action."""
        return None

    def on_rows(self, params: Params, rows: Transition) -> Params:
        """Update the statistics with new real rows [E, ...]."""
        return params

    def on_dataset(self, params: Params, rows: Transition) -> Params:
        """See all of a dataset's rows [N, ...], in time order, before anything else."""
        return self.on_rows(params, rows)

    def observe_windows(self, params: Params, windows: Transition, key: Array) -> Transition:
        """Real windows [B, L, ...]. A model with a memory adds its state at each row, as the row's `extras`."""
        return windows

    def starts(self, params: Params, rows: Transition, key: Array) -> State:
        """The states from which to roll out, one for each observed row [B, ...]."""
        return self.encode(params, rows.obs, key)

    def features(self, state: State) -> Features:
        """What the learner sees of a state."""
        return state

    def features_after(self, params: Params, rows: Transition, key: Array) -> Features:
        """[B, F], once each observed row's next observation has been seen."""
        return self.encode(params, rows.next_obs, key)

    follow, arrivals = observe_windows, features_after  # as released; a subclass may override either name


class ImaginingModel(Model, ABC):
    """A model that can be stepped under any action, and so rolled out under any policy."""

    knows_terminal_obs = True

    @abstractmethod
    def step(self, params: Params, state: State, action: Array, key: Array) -> State:
        """A sample of the next state."""

    @abstractmethod
    def outcomes(self, params: Params, states: State, actions: Array, next_states: State) -> tuple[Array, Array]:
        """Rewards and continuations of steps with any leading axes."""

    def expected_step(self, params: Params, state: State, action: Array, key: Array) -> State:
        """The step of a forecast, which is given a key that draws no noise."""
        return self.step(params, state, action, key)

    def imagine_step(self, params: Params, hyper: Hyper, state: State, action: Array, key: Array) -> ImaginedStep:
        """One step as learners and planners meet it. Override it to add a bonus, or to give them extras."""
        next_state = self.step(params, state, action, key)
        return ImaginedStep(next_state, *self.outcomes(params, state, action, next_state))

    def present_state(self, carry: Carry, features: Features, percept: TimeStep) -> State:
        """Where a planner starts, given what `observe` has just returned."""
        return features

    def decode(self, params: Params, features: Features) -> Array:
        """The expected observation, flat: [..., O]."""
        return dense(features)

    def rollout(
        self, params: Params, starts: State, policy: Policy, horizon: int, key: Array, hyper: Hyper | None = None
    ) -> Rollout:
        """H steps under the policy. Without `hyper` they are plain `step` and `outcomes`, as dreams want them."""
        return self._unroll(params, hyper, starts, lambda _, key, features: policy(key, features), horizon, key)

    def imagine(self, params: Params, starts: State, actions: Array, key: Array, hyper: Hyper | None = None) -> Rollout:
        """A rollout under given actions [H, B, ...]."""
        return self._unroll(params, hyper, starts, lambda step, *_: actions[step], len(actions), key)

    def action_input(self, action: Array) -> Features:
        return action_input(self.task.action_space, action)

    def no_action(self) -> Array:
        """[1, ...], for initialising networks."""
        return zero_action(self.task.action_space)[None]

    def _unroll(
        self, params: Params, hyper: Hyper | None, starts: State, choose: Callable[..., Array], horizon: int, key: Array
    ) -> Rollout:
        """With an `imagine_step` of the model's own, only the features are kept, so its state may be large.

        Otherwise the states are kept, so that `outcomes` runs once on all H × B rows, which is faster.
        """
        stepwise = type(self).imagine_step is not ImaginingModel.imagine_step
        imagine_step = (ImaginingModel if hyper is None else type(self)).imagine_step

        def advance(state: State, inputs: tuple[Array, Array]) -> tuple[State, PyTree]:
            step, keys = inputs
            action = choose(step, keys[0], self.features(state))
            taken = self.task.actions.switched(action)
            if stepwise:
                next_state, *outcome = ImaginedStep(*imagine_step(self, params, hyper or {}, state, taken, keys[1]))
                return next_state, (action, self.features(next_state), outcome)
            next_state = self.step(params, state, taken, keys[1])
            return next_state, (action, next_state, None)

        inputs = jnp.arange(horizon), jax.random.split(key, (horizon, 2))
        _, (actions, kept, outcome) = jax.lax.scan(advance, starts, inputs)
        if stepwise:
            return Rollout(_prepended(self.features(starts), kept), actions, *outcome[:2], extras=outcome[2])
        states = _prepended(starts, kept)
        rewards, continuations = self.outcomes(params, without_last(states), self.task.actions.switched(actions), kept)
        return Rollout(self.features(states), actions, rewards, continuations)


class TrainedModel(ImaginingModel):
    """A model that imagines, and whose parameters descend its `loss`."""

    Options: Any = TrainedModelOptions

    @abstractmethod
    def loss(self, params: Params, hyper: Hyper, rows: Transition, key: Array) -> tuple[Array, Metrics]:
        """The mean loss of observed rows [B, ...], and its terms."""

    def window_loss(
        self, params: Params, hyper: Hyper, windows: Transition, key: Array
    ) -> tuple[Array, tuple[Metrics, Transition]]:
        """The loss of real windows [B, L, ...], its terms, and the windows with the model's state at each row."""
        observed = self.observe_windows(params, windows, key)
        loss, terms = self.loss(params, hyper, as_rows(observed), key)
        return loss, (terms, observed)

    def differentiable_states(self, params: Params, rows: Transition, key: Array) -> tuple[Array, Array, Array]:
        """For extra losses, each [B, F]: an observed row's state, its next one, and the model's guess at that."""
        start_key, next_key, step_key = jax.random.split(key, 3)
        state = self.starts(params, rows, start_key)
        predicted = self.features(self.step(params, state, rows.action, step_key))
        return dense(self.features(state)), dense(self.features_after(params, rows, next_key)), dense(predicted)


def with_rows(statistics: Params, rows: Transition) -> Params:
    """The statistics, once their scales `obs` and `reward` have taken in real rows [E, ...].

    Rows whose observations are None leave the first as it is.
    """
    found = {"reward": update_scale(statistics["reward"], rows.reward[:, None])}
    if rows.obs is not None and "obs" in statistics:
        found["obs"] = update_scale(statistics["obs"], jnp.concatenate([flatten(rows.obs), flatten(rows.next_obs)]))
    return statistics | found


def fading(statistics: Params, hyper: Hyper) -> Array:
    """The share of a bonus that is left: it falls from 1 to 0 over the first `bonus_steps` real rows."""
    return jnp.maximum(1 - statistics["reward"]["count"] / hyper["bonus_steps"], 0)


def _prepended(first: PyTree, rest: PyTree) -> PyTree:
    return jax.tree.map(lambda x, xs: jnp.concatenate([x[None], xs]), first, rest)
