"""What is asked of a plant's controller: a cost, limits, and how its actions may move.

O counts the observations, A the actions, and G the inputs. *Drives* [A + G] are a step's actions and then its inputs,
as the model takes them: an immediate input has the value of the row that the step leads to.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from environments.names import raised
from environments.spaces.actions import Actions
from worldmodel.config.options.replay import DatasetOptions
from worldmodel.errors import InputError
from worldmodel.maths.host_functions import differentiable
from worldmodel.maths.pytrees import Params, gradient_only
from worldmodel.maths.scales import along
from worldmodel.models.recent_rows import scale_of
from worldmodel.planners.limits import Limits

# Of readings with their inputs [..., O + G], actions [..., A], and the next readings with their inputs. It gives [...].
Cost = Callable[[Array, Array, Array], Array]

LIMIT_WEIGHT, LINEAR_FROM = 400.0, 0.1  # of a violation's square, and where that turns linear, in deviations
MOVE_WEIGHT = 0.005  # of the square of an action's step, so that plans which cost the same do not jitter
TRIED_ROWS = 256


class Problem(Limits):
    """Its arrays are in the columns' own units. *Unit* actions go from −1 to 1."""

    def __init__(self, options: DatasetOptions, space: Actions) -> None:
        self.options = options
        self.observations, self.actions, self.inputs = (
            options.observations or [],
            options.actions or [],
            options.inputs or [],
        )
        count, limits = len(self.actions), options.limits or {}
        self.are_immediate = np.array(options.are_immediate[count:], bool)
        self.input_low, self.input_high = (
            np.asarray(space.low[count:], np.float32),
            np.asarray(space.high[count:], np.float32),
        )
        observed = _bounds(limits, self.observations, -np.inf, np.inf)
        chosen = _bounds(limits, self.actions, space.low[:count], space.high[:count])
        super().__init__(observed, chosen, np.array([(options.max_change or {}).get(x, np.inf) for x in self.actions]))
        self.levels = [(options.levels or {}).get(name) for name in self.actions]
        for place, name in enumerate(self.actions):
            self._check_action(place, name, *limits.get(name, (None, None)))

    def from_unit(self, unit: Array) -> Array:
        return along(unit, self.low) + (unit + 1) * along(unit, (self.high - self.low) / 2)

    def to_unit(self, actions: Array) -> Array:
        return 2 * (actions - along(actions, self.low)) / along(actions, np.maximum(self.high - self.low, 1e-30)) - 1

    def unit_inputs(self, inputs: Array) -> Array:
        """From −1 to 1 over the log's range. One that never changed there is 0."""
        width = self.input_high - self.input_low
        width = np.where(width > 1e-4 * np.maximum(np.abs(self.input_low), 1e-3), width, 1e30)
        return (2 * inputs - along(inputs, self.input_low + self.input_high)) / along(inputs, width)

    def drives(self, actions: Array, inputs: Array) -> Array:
        """[..., T, A + G], of actions [..., T, A] and the rows of inputs [..., T + 1, G] around them."""
        if not self.inputs:
            return actions
        acting = jnp.where(along(inputs, self.are_immediate), inputs[..., 1:, :], inputs[..., :-1, :])
        return jnp.concatenate([actions, acting], axis=-1)

    def allowed(self, wanted: Array, last: Array, has_last: Array) -> Array:
        """The nearest actions [..., A] that are within the bounds, on their levels, and near enough to the `last`.

        A gradient passes through the choice of a level as if there were none.
        """
        actions, reach = super().allowed(wanted, last, has_last), self._reach(last, has_last)
        columns = list(jnp.split(actions, len(self.actions), axis=-1))
        for place, levels in enumerate(self.levels):
            if levels:
                choices, own = along(actions, np.asarray(levels, np.float32)), np.s_[..., place : place + 1]
                too_far = jnp.maximum(jnp.abs(choices - last[own]) - reach[own] * (1 + 1e-6), 0)
                nearest = jnp.argmin(jnp.abs(choices - columns[place]) + 1e6 * too_far, axis=-1)
                columns[place] = jnp.asarray(levels, jnp.float32)[nearest][..., None] + gradient_only(columns[place])
        return jnp.concatenate(columns, axis=-1)

    def exactly(self, actions: np.ndarray) -> list[float]:
        """Actions [A] in the fewest digits that float32 tells apart, so that a level of 0.1 is 0.1."""
        return [float(str(x)) for x in np.asarray(actions, np.float32)]

    def penalty(self, params: Params, obs: Array, margins: Array, moves: Array) -> Array:
        """[...], in units of the cost's `spread`, for observations [..., O] and the unit actions' `moves` [..., A]."""
        excess = self.excess(obs, margins) / along(obs, scale_of(params, "obs").unit)
        return LIMIT_WEIGHT * optax.huber_loss(excess, delta=LINEAR_FROM).sum(axis=-1) + MOVE_WEIGHT * jnp.square(
            moves
        ).sum(axis=-1)

    def spread(self, cost: Cost, params: Params) -> Array:
        """The cost's deviation over rows that are drawn at random. Dividing by it frees a search from its unit."""
        keys, scale = jax.random.split(jax.random.key(0), 3), scale_of(params, "obs")
        obs = scale.in_own_units(jax.random.normal(keys[0], (TRIED_ROWS, len(self.observations))))
        inputs = jax.random.uniform(
            keys[1], (TRIED_ROWS, len(self.inputs)), minval=self.input_low[None], maxval=self.input_high[None]
        )
        actions = self.from_unit(jax.random.uniform(keys[2], (TRIED_ROWS, len(self.actions)), minval=-1))
        rows = jnp.concatenate([obs, inputs], axis=1)
        spread = jnp.nanstd(cost(rows, actions, jnp.roll(rows, 1, axis=0)))
        return jnp.where(spread > 0, spread, 1)

    def by_name(self, function: Any) -> Cost:
        """From a user's `cost(now, after)` of rows by column name."""
        names = [*self.observations, *self.inputs]

        def cost(before: Any, actions: Any, after: Any) -> Any:
            now = {name: before[..., i] for i, name in enumerate(names)} | {
                name: actions[..., i] for i, name in enumerate(self.actions)
            }
            return function(now, {name: after[..., i] for i, name in enumerate(names)})

        return self._checked(cost, "cost(now, after)")

    def from_reward(self, function: Any) -> Cost:
        """From a dataset's `reward(observations, actions, next_observations)`."""
        return self._checked(lambda *rows: -function(*rows), "dataset.reward")

    def _checked(self, function: Callable[..., Any], name: str) -> Cost:
        row = len(self.observations) + len(self.inputs)
        try:
            return differentiable(function, (row, len(self.actions), row))
        except KeyError as error:
            columns = ", ".join([*self.observations, *self.inputs])
            raise InputError(
                f"{name}: there is no column {error}; both rows have {columns}, and `now` the actions too"
            ) from error
        except Exception as error:
            advice = "it must give one number for each row, and use such as jnp.maximum and jnp.where, not max or if"
            raise InputError(f"{name} raised {raised(error)}; {advice}") from error

    def _check_action(self, place: int, name: str, least: float | None, most: float | None) -> None:
        if self.low[place] > self.high[place]:
            raise InputError(
                f"limits: {name} would go from {self.low[place]:g} to {self.high[place]:g}; give both of its bounds"
            )
        if (levels := self.levels[place]) is None:
            return
        kept = sorted(x for x in levels if (least is None or x >= least) and (most is None or x <= most))
        if not kept:
            raise InputError(
                f"limits: {name} keeps to the levels {levels}, and none is within them; free it with levels"
            )
        if (gap := np.diff(kept).max(initial=0)) > self.max_change[place] * (1 + 1e-6):
            raise InputError(f"max_change: {name} keeps to levels that are up to {gap:g} apart; free it with levels")
        self.levels[place], self.low[place], self.high[place] = kept, kept[0], kept[-1]


def _bounds(limits: dict[str, Any], names: list[str], low: Any, high: Any) -> tuple[np.ndarray, np.ndarray]:
    given = np.array([limits.get(name, (None, None)) for name in names], float)
    return np.asarray(np.where(np.isnan(given[:, 0]), low, given[:, 0]), np.float32), np.asarray(
        np.where(np.isnan(given[:, 1]), high, given[:, 1]), np.float32
    )
