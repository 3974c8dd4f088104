"""Between what a user says to a `Trainer`, by its spaces or by a log's columns, and the numbers that it keeps."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from environments.contract import Box
from environments.spaces.actions import Actions
from environments.spaces.nesting import Misfit, name_of, value_at
from environments.spaces.spaces import Spaces
from worldmodel.agents.dpc import DPC
from worldmodel.config.options.plug_ins import ANY_CODE
from worldmodel.errors import InputError, brief
from worldmodel.loop.build import Setup
from worldmodel.machine.acting import Reading
from worldmodel.trained.control.readings import named_numbers, rows_of_inputs
from worldmodel.trained.inputs import LARGEST, batch_of, masks_of, observations_of

NO_MASK, NO_INPUTS = np.zeros(0, bool), np.zeros((1, 0), np.float32)


class BySpaces:
    """Values are as a Gymnasium environment has them. `own` are the spaces that the user gave, if any."""

    def __init__(self, setup: Setup, own: Spaces | None) -> None:
        self._setup, self._task, self._own = setup, setup.task, own
        self._actions = self._task.actions

    def blank(self) -> Reading:
        spec, masks = self._task.obs_spec, self._task.masks
        return Reading(np.zeros(spec.shape, spec.dtype), np.ones(masks.width, bool) if masks else NO_MASK, NO_INPUTS)

    def reading(self, who: str, obs: Any, ahead: Any, action_mask: Any) -> Reading:
        if ahead is not None:
            raise InputError("ahead: is for a plant that was fitted with inputs; put what is known in the observation")
        batch, single = observations_of(self._setup, self._encoded(who, obs), who, in_numpy=True)
        if not single:
            raise InputError(f"{who} takes one observation, not a batch of {len(batch)}")
        given = batch[0]
        if ((flat := given.astype(self._task.obs_spec.dtype)) != given).any() and flat.dtype.kind != "f":
            raise InputError(f"{who} was given an observation that its space's dtype {flat.dtype} cannot hold")
        if action_mask is not None and not self._task.masks:
            raise InputError("action_mask: to be given masks, a Trainer needs the option machine.masks")
        mask = masks_of(self._task, action_mask, 1, True)
        mask = self._task.mask_in(flat[None]) if mask is None else mask
        return Reading(flat, NO_MASK if mask is None else np.asarray(mask)[0], NO_INPUTS)

    def numbers(self, what: str, action: Any, reading: Reading, chosen: np.ndarray | None = None) -> np.ndarray:
        """An action's. `chosen` stands in for any part that a plant's may leave out."""
        return numbers_of(self._own.actions if self._own else self._actions, what, action)

    def spoken(self, numbers: np.ndarray) -> Any:
        return _in_own_form(self._own.actions if self._own else self._actions, numbers)

    def outcome(self, before: Reading, numbers: np.ndarray, after: Reading, reward: Any) -> tuple[np.ndarray, float]:
        """A step's action and reward, as they are kept."""
        if reward is None and not self._task.goal:
            raise InputError("observe needs the step's reward")
        return numbers, _one_number("reward", 0 if reward is None else reward)

    def _encoded(self, who: str, obs: Any) -> Any:
        try:
            with np.errstate(over="ignore"):  # what overflows is refused later
                return self._own.observations.encode(obs) if self._own else obs
        except Misfit as misfit:
            raise InputError(f"{who} was given an observation {misfit}") from None


class ByColumns(BySpaces):
    """A fitted plant's values are by name. With spaces, they may be arrays, in the order of its columns."""

    def __init__(self, setup: Setup, own: Spaces | None) -> None:
        super().__init__(setup, own)
        agent = setup.agent
        assert isinstance(agent, DPC)
        self._problem, self._preview = agent.problem, agent.preview
        self._names, self._has_warned = [*agent.problem.observations, *agent.problem.inputs], False
        for kind, names, size in (
            ("observation", self._names, own and own.observations.size),
            ("action", self._problem.actions, own and own.actions.low.size),
        ):
            if own and size != len(names):
                raise InputError(f"the {kind}s have {size} numbers, but the fitted model has {', '.join(names)}")
        self._cost = None
        if cost := agent.cost_under(ANY_CODE):
            row, actions = (np.zeros((1, len(x)), np.float32) for x in (self._names, self._problem.actions))
            self._cost = jax.jit(cost).lower(row, actions, row).compile()

    def blank(self) -> Reading:
        return super().blank()._replace(inputs=np.zeros((1 + self._preview, len(self._problem.inputs)), np.float32))

    def reading(self, who: str, obs: Any, ahead: Any, action_mask: Any) -> Reading:
        if action_mask is not None:
            raise InputError("action_mask: is not for a fitted plant; give limits or levels")
        if self._own and isinstance(self._own.observations.space, Box) and not isinstance(obs, Mapping):
            flat, _ = batch_of(self._encoded(who, obs).ravel(), (len(self._names),), f"{who} takes observations")
            obs = dict(zip(self._names, np.asarray(flat)[0], strict=True))
        numbers = _whole(named_numbers(obs, self._names, "reading"), self._names, "reading")
        observed, present = np.split(numbers, [len(self._problem.observations)])
        if who == "act" and ahead is None and self._preview and not self._has_warned:
            self._has_warned = True
            warnings.warn("the policy learns to rely on `ahead`; if you never know it, give preview=0", stacklevel=3)
        return Reading(observed, NO_MASK, rows_of_inputs(self._problem.inputs, present, ahead, self._preview))

    def numbers(self, what: str, action: Any, reading: Reading, chosen: np.ndarray | None = None) -> np.ndarray:
        """With the present inputs after them."""
        names = self._problem.actions
        if not (isinstance(action, Mapping) or hasattr(action, "iloc")):
            values = np.ravel(np.asarray(action, object))
            action = dict(zip(names, values, strict=True)) if len(values) == len(names) else action
        found = named_numbers(action, names, what, partly=chosen is not None)
        if chosen is not None and isinstance(action, Mapping):
            found = np.where([name in action for name in names] | ~np.isnan(found), found, chosen.ravel()[: len(names)])
        numbers = np.append(_whole(found, names, what), reading.inputs[0])
        return _checked(self._actions, what, numbers)

    def spoken(self, numbers: np.ndarray) -> Any:
        names = self._problem.actions
        named = dict(zip(names, self._problem.exactly(numbers.ravel()[: len(names)]), strict=True))
        if self._own is None:
            return named
        order = [name_of(part.path) for part in self._own.actions.parts]
        order = order if set(order) == set(names) else names
        return _in_own_form(self._own.actions, np.array([named[name] for name in order]))

    def outcome(self, before: Reading, numbers: np.ndarray, after: Reading, reward: Any) -> tuple[np.ndarray, float]:
        """Only now are the immediate inputs known."""
        actions = numbers.ravel()[: len(self._problem.actions)]
        inputs = np.where(self._problem.are_immediate, after.inputs[0], before.inputs[0])
        if reward is None and self._cost:
            now, following = (np.append(x.obs, x.inputs[0])[None] for x in (before, after))
            reward = -_one_number("the cost of this step", np.asarray(self._cost(now, actions[None], following)))
        return super().outcome(before, np.append(actions, inputs).reshape(numbers.shape), after, reward)


def speaker_for(setup: Setup, own: Spaces | None) -> BySpaces:
    return (ByColumns if isinstance(setup.agent, DPC) else BySpaces)(setup, own)


def flag(name: str, value: Any) -> bool:
    if (number := _one_number(name, value)) not in (0, 1):
        raise InputError(f"{name} must be true or false, not {brief(value)}")
    return bool(number)


def _one_number(name: str, value: Any) -> float:
    """An array that holds just one does as well."""
    array = np.asarray(value) if isinstance(value, int | float | list) or hasattr(value, "dtype") else np.zeros(0)
    if array.size != 1 or array.dtype.kind not in "biuf" or not abs(float(array.item())) < LARGEST:
        raise InputError(f"{name} must be one finite number, not {brief(value)}")
    return float(array.item())


def _whole(numbers: np.ndarray, names: list[str], what: str) -> np.ndarray:
    if np.isnan(numbers).any():
        raise InputError(f"{what}: {names[np.isnan(numbers).argmax()]} is not a finite number")
    return numbers


def numbers_of(actions: Actions, what: str, action: Any) -> np.ndarray:
    try:
        parts = [np.asarray(value_at(action, part.path), float).ravel() for part in actions.parts]
    except (TypeError, ValueError):
        parts = []
    if [len(values) for values in parts] != [part.size for part in actions.parts]:
        raise InputError(f"{what} must be one action of the space ({actions.in_words()}), not {brief(action)}")
    return _checked(actions, what, np.concatenate(parts))


def _checked(actions: Actions, what: str, numbers: np.ndarray) -> np.ndarray:
    """Reals may lie beyond their bounds, as an operator or an interlock need not keep those."""
    if not (np.abs(numbers) < LARGEST).all():
        raise InputError(f"{what} must be finite, not {brief(numbers.tolist())}")
    if (actions.are_outside(numbers[None])[0] & actions.whole).any():
        raise InputError(f"{what} must be of the space ({actions.in_words()}), not {brief(numbers.tolist())}")
    return numbers.astype(np.float32).reshape(actions.shape)


def _in_own_form(actions: Actions, numbers: np.ndarray) -> Any:
    numbers = np.clip(np.where(actions.whole, numbers.ravel().round(), numbers.ravel()), actions.low, actions.high)
    return actions.to_env(np.asarray(actions.from_numbers(numbers.reshape(1, *actions.shape))[0]))
