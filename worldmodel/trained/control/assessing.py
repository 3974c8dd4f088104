"""What a controller will cost, by playing it against a log in members of the model that it did not plan with."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from scipy.special import stdtrit

from worldmodel.datasets.recording import steps_into_episode
from worldmodel.errors import InputError
from worldmodel.maths.pytrees import Params, PyTree
from worldmodel.models.state_space import StateSpace
from worldmodel.planners.closed_loop import Decide, Past, Stretch, planners_and_judges, played
from worldmodel.planners.problem import Cost, Problem
from worldmodel.replay.offline import windows_around
from worldmodel.replay.ring import Transition

SCORED_HORIZONS, SHORTEST_HORIZON = 3, 32
FEWEST_STRETCHES, MOST_STRETCHES = 10, 30
MOST_LOGGED = 20_000  # rows
SHARED_ERROR = 0.1  # of the saving or the cost, whichever is less: what all members may be wrong by alike


class Control(NamedTuple):
    """A way to choose the actions of B plants, as pure functions."""

    model: StateSpace
    params: Params  # the model's
    problem: Problem
    preview: int  # N, the coming rows of the inputs that it reads
    horizon: int  # about how many steps its choices matter for
    cost: Callable[[], Cost]  # which only assessing asks for
    decide: Decide
    initial_memory: Callable[[Past], PyTree]


class Assessment(NamedTuple):
    summary: dict[str, float]
    logged: Stretch
    own: Stretch  # the same, under the controller


def assessed(control: Control, rows: Transition, preview: int | None = None) -> Assessment:
    """Stretches are spread over the log's rows [N, ...]. The first horizon of each is not scored.

    Otherwise a controller would be credited with using up what the logged one had stored, such as a tank's water.
    """
    model, problem, cost = control.model, control.problem, control.cost()
    judges, ages = planners_and_judges(model, control.params)[1], steps_into_episode(rows.terminated | rows.truncated)
    settling, count = max(control.horizon, SHORTEST_HORIZON), model.num_members - model.num_members // 2
    steps = int(min((1 + SCORED_HORIZONS) * settling, ages.max() + 1))
    stretches = np.clip(len(ages) / (SCORED_HORIZONS * settling), FEWEST_STRETCHES, MOST_STRETCHES)
    scored_from = np.linspace(0, len(ages), math.ceil(stretches / count) * count, endpoint=False).astype(int)
    scored_from = scored_from.reshape(-1, count).T.ravel()  # so that each judge has some from all over the log
    starts = scored_from - np.minimum(ages[scored_from], settling)

    def stretch(rows: Transition, starts: np.ndarray, steps: int) -> Stretch:
        return Stretch.of(
            model, problem, windows_around(rows, starts, model.context_rows, steps + 1 + control.preview), steps
        )

    def decide(memory: PyTree, past: Past, inputs: Array) -> tuple[PyTree, Array]:
        """Inputs beyond the `preview` are held."""
        return control.decide(
            memory, past, inputs[:, np.arange(inputs.shape[1]).clip(0, control.preview if preview is None else preview)]
        )

    def play(rows: Transition) -> Any:
        logged = stretch(rows, starts, steps)
        _, own = played(model, judges, problem, logged, decide, control.initial_memory(logged.past))
        single_steps = stretch(rows, np.arange(len(ages))[:: math.ceil(len(ages) / MOST_LOGGED)], 1)
        return logged, own, cost(*own.rows), problem.excess(own.obs[:, 1:], 0), cost(*single_steps.rows).mean()

    logged, own, costs, excess, logged_cost = jax.device_get(jax.jit(play)(rows))
    counted = logged.running & (starts[:, None] + np.arange(steps) >= scored_from[:, None])
    if not np.isfinite(mean := float(costs.mean(where=counted, dtype=float))):
        raise InputError("the cost is not finite on some of the rows that were played")
    deviations = np.where(counted, costs - mean, 0).sum(axis=1) / counted.sum(axis=1).mean()
    sampling = stdtrit(len(starts) - 1, 0.95) * deviations.std(ddof=1) / math.sqrt(len(starts))
    half_width = math.hypot(sampling, SHARED_ERROR * min(abs(mean - logged_cost), abs(mean)))
    summary = {
        "cost": mean,
        "cost_low": mean - half_width,
        "cost_high": mean + half_width,
        "logged_cost": float(logged_cost),
    }
    return Assessment(summary | {"over_limits": float((excess > 0).any(axis=2).mean(where=counted))}, logged, own)


def in_words(summary: dict[str, float]) -> str:
    return (
        "estimated cost {cost:.3g} a step ({cost_low:.3g} to {cost_high:.3g}), where the log's is {logged_cost:.3g}; "
        "{over_limits:.1%} of steps over a limit"
    ).format(**summary)
