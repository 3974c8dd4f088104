"""Predictive control of one plant in its fitted model (Rawlings, Mayne and Diehl, 2017).

Each decision linearises the members' forecasts about the last plan, and descends the true cost on those, which is
cheap. It then goes as far towards that plan as the model itself bears out, and repeats.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri

from worldmodel.maths.distributions import DEVIATIONS
from worldmodel.maths.pytrees import Params, indexed
from worldmodel.models.recent_rows import scale_of
from worldmodel.models.state_space import Forecast, StateSpace
from worldmodel.planners.closed_loop import Past
from worldmodel.planners.gradient import descended, moved_up
from worldmodel.planners.problem import LIMIT_WEIGHT, Cost, Problem

ROUNDS, STEPS, STEP_SIZE = 2, 150, 0.05
FRACTIONS = np.asarray([1, 0.5, 0.2, 0.05, 0], np.float32)  # of the way to a new plan
THRESHOLDS = np.asarray(
    [0.5, 0.3, 0.7, 0.1, 0.9], np.float32
)  # of the way to an action's next level, from which it is taken
FEEDBACK_STEPS = 3  # an error that takes longer to build up is corrected by later decisions
NEAR_SAFETY = 2.0  # times the interval that far ahead: a limit that is ridden all day is otherwise passed every hour
SLACK = 0.01  # deviations, by which a penalty lets a plan pass its margin
LEARNING_RATE = 0.02  # of the running mean and square of the errors
BY_CHANCE = 0.7  # deviations of the errors: so much of their mean is not corrected


class Plan(NamedTuple):
    """Each row has an action, and the observations that it leads to."""

    actions: Array  # [H, A]
    obs: Array  # [H, O]
    half_widths: Array  # [H, O], of the 90% intervals
    excess: Array  # [O]: the farthest that those pass a limit


class Memory(NamedTuple):
    unit_plan: Array  # [H, A], before it is rounded to any levels
    under_way: Forecast  # [M, H, ...]: those that began 1 to H steps ago, and have followed the real drives since
    age: Array  # decisions so far
    offsets: Array  # [H, O]: their mean errors
    variances: Array  # [H, O], about those
    plan: Plan


class PredictiveControl:
    def __init__(self, model: StateSpace, params: Params, problem: Problem, cost: Cost, widths: np.ndarray) -> None:
        """`widths` [H, O] are half those of the forecasts' 90% intervals on the log."""
        self.model, self.params, self.problem, self.cost = model, params, problem, cost
        self.horizon, self.widths = len(widths), np.asarray(widths, np.float32)
        self._spread = jax.jit(lambda: problem.spread(cost, params))()
        self._members = len(params["members"]["delays"])

    def initial_memory(self, past: Past) -> Memory:
        """For one plant's past [K, ...]."""
        actions = jnp.stack([past.drives[-1, : len(self.problem.actions)]] * self.horizon)
        under_way = jax.tree.map(lambda x: jnp.repeat(x, self.horizon, axis=1), self._begun(past))
        zeros = jnp.zeros_like(self.widths)
        plan = Plan(actions, zeros, zeros, zeros[0])
        return Memory(jnp.clip(self.problem.to_unit(actions), -1, 1), under_way, jnp.zeros((), int), zeros, zeros, plan)

    def decide(self, memory: Memory, past: Past, inputs: Array) -> tuple[Memory, Array]:
        """The actions [A], given the inputs [H + 1, G] from the present row on."""
        problem, start = self.problem, self._begun(past)
        memory = self._learned(memory, past, start)
        last, chance = past.drives[-1, : len(problem.actions)], BY_CHANCE * jnp.sqrt(memory.variances)
        offsets = memory.offsets - jnp.clip(memory.offsets, -chance, chance)

        def forecasts(unit_plan: Array) -> Array:
            drives = problem.drives(problem.from_unit(unit_plan), inputs)
            return self.model.continued(self.params, start, drives[None])[1][:, 0] + offsets[None]

        def objective(unit_plan: Array, paths: Array, margins: Array) -> Array:
            return self._objective(unit_plan, paths, margins, past, inputs)

        def best_of(unit_plans: Array, margins: Array) -> Array:
            costs = jax.vmap(lambda x: objective(x, forecasts(x), margins))(unit_plans)
            return unit_plans[jnp.where(jnp.isnan(costs), jnp.inf, costs).argmin()]

        def improve(unit_plan: Array, _: None) -> tuple[Array, Array]:
            slopes, paths = jax.jacfwd(lambda x: (forecasts(x),) * 2, has_aux=True)(unit_plan)
            slopes, margins = slopes.reshape(paths.size, -1), self._margins(self._half_widths(memory, paths))

            def linearised(other: Array) -> Array:
                return objective(other, paths + (slopes @ (other - unit_plan).ravel()).reshape(paths.shape), margins)

            change = descended(linearised, unit_plan, STEPS, STEP_SIZE) - unit_plan
            return best_of(unit_plan[None] + FRACTIONS[:, None, None] * change[None], margins), margins

        unit_plan, margins = jax.lax.scan(improve, moved_up(memory.unit_plan), length=ROUNDS)
        thresholds = THRESHOLDS if any(problem.levels) else THRESHOLDS[:1]
        candidates = jax.vmap(lambda x: self._realised(unit_plan, last, past.has_acted, x))(thresholds)
        chosen = (
            best_of(problem.to_unit(candidates), margins[-1]) if len(thresholds) > 1 else problem.to_unit(candidates[0])
        )
        actions, paths = self._realised(chosen, last, past.has_acted, THRESHOLDS[0]), forecasts(chosen)
        obs, half_widths = paths.mean(axis=0), self._half_widths(memory, paths)
        plan = Plan(actions, obs, half_widths, problem.excess(obs, half_widths).max(axis=0))
        return memory._replace(unit_plan=unit_plan, plan=plan), actions[0]

    def _objective(self, unit_plan: Array, paths: Array, margins: Array, past: Past, inputs: Array) -> Array:
        """The cost is averaged over the members' forecasts [M, H, O], each moved by a quantile of the coming noise."""
        problem, count = self.problem, self._members
        quantiles = np.asarray(ndtri((np.arange(count) + 0.5) / count), np.float32)[:, None, None]
        noisy = paths + quantiles * _capped(self.widths)[None] / DEVIATIONS
        obs = jnp.concatenate([jnp.broadcast_to(past.obs[None, -1:], noisy[:, :1].shape), noisy], axis=1)
        rows = jnp.concatenate([obs, jnp.stack([inputs] * count)], axis=2)
        costs = self.cost(rows[:, :-1], jnp.stack([problem.from_unit(unit_plan)] * count), rows[:, 1:])

        last = jnp.where(past.has_acted, problem.to_unit(past.drives[-1:, : len(problem.actions)]), unit_plan[:1])
        moves = jnp.diff(unit_plan, axis=0, prepend=last)
        too_fast = jnp.maximum(
            jnp.abs(moves) - (2 * problem.max_change / np.maximum(problem.high - problem.low, 1e-30))[None], 0
        )
        penalty = problem.penalty(self.params, paths.mean(axis=0), margins, moves).sum()
        return costs.mean(axis=0).sum() / self._spread + penalty + LIMIT_WEIGHT / 10 * jnp.square(too_fast).sum()

    def _realised(self, unit_plan: Array, last: Array, has_last: Array, threshold: Array) -> Array:
        """Actions [H, A] that are allowed. What rounding to a level leaves out is carried on (Sager et al., 2012)."""
        problem = self.problem
        gaps = np.asarray([np.diff(x).mean() if x and x[1:] else 0 for x in problem.levels], np.float32)

        def take(before: tuple[Array, Array, Array], wanted: Array) -> tuple[tuple[Array, Array, Array], Array]:
            last, has_last, owed = before
            action = problem.allowed(wanted + owed + (0.5 - threshold) * gaps, last, has_last)
            return (action, jnp.ones_like(has_last), jnp.clip(owed + wanted - action, -gaps, gaps)), action

        return jax.lax.scan(take, (last, has_last, jnp.zeros_like(last)), problem.from_unit(unit_plan))[1]

    def _learned(self, memory: Memory, past: Past, start: Forecast) -> Memory:
        """Adding the mean error of each length of forecast removes a steady offset, whatever its cause."""
        drives = jnp.stack([past.drives[-1:]] * self.horizon)
        under_way, expected = self.model.continued(self.params, memory.under_way, drives)
        errors = past.obs[-1:] - expected[:, :, 0].mean(axis=0) - memory.offsets
        began = memory.age - 1 - jnp.arange(self.horizon)
        rates = LEARNING_RATE * (began >= self.model.lags)[:, None]  # before that, its past was partly made up
        return memory._replace(
            under_way=jax.tree.map(lambda new, old: jnp.concatenate([new, old[:, :-1]], axis=1), start, under_way),
            age=memory.age + 1,
            offsets=memory.offsets + rates * errors,
            variances=memory.variances + rates * (jnp.square(errors) - memory.variances),
        )

    def _half_widths(self, memory: Memory, paths: Array) -> Array:
        """From the errors on the log, or from its own recent ones if they are larger; and from the members' spread."""
        known = jnp.maximum(np.square(self.widths), DEVIATIONS**2 * memory.variances)
        return jnp.sqrt(known + DEVIATIONS**2 * paths.var(axis=0))

    def _margins(self, half_widths: Array) -> Array:
        return (
            jnp.maximum(half_widths, NEAR_SAFETY * _capped(half_widths))
            + SLACK * scale_of(self.params, "obs").unit[None]
        )

    def _begun(self, past: Past) -> Forecast:
        return self.model.begun(self.params, *indexed((past.obs, past.drives), None))


def _capped(by_step: Array | np.ndarray) -> Array | np.ndarray:
    return by_step[np.minimum(np.arange(len(by_step)), FEEDBACK_STEPS - 1)]
