"""Predictive control by a plant's true equations and state, and by a linear model of its log.

Both have the same horizon and preview as ours. They search for much longer, so that only their models limit them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from control.plants import Control, KnownPlant, Plant, Row
from worldmodel.planners.gradient import descended, moved_up

STEPS, STEP_SIZE, LIMIT_WEIGHT = 400, 0.05, 300.0
QUANTILES = -1.6, -0.65, 0, 0.65, 1.6  # of the noise, over which a cost is averaged, as ours does
LAGS = 6


def oracle(plant: KnownPlant) -> Control:
    """It keeps three deviations of a sensor's noise away from a limit."""
    margins = 3 * np.array(list(plant.observations.values()))
    return _planning(plant, plant.true_cost, plant.step, plant.read, lambda *_: plant.state, margins)


def linear_mpc(plant: Plant, log: pd.DataFrame) -> Control:
    """Least squares on the last rows, without the inputs that only enter the cost, and with a correction for offsets.

    It keeps three deviations of its error in one step away from a limit.
    """
    observed, driven = list(plant.observations), [*plant.actions, *plant.disturbances]
    rows = log[observed + driven].to_numpy()
    inputs = np.array([np.append(rows[end - LAGS : end], 1) for end in range(LAGS, len(rows))])
    weights = np.linalg.lstsq(inputs, rows[LAGS:, : len(observed)])[0]
    errors = (inputs @ weights - rows[LAGS:, : len(observed)]).std(axis=0)
    state: dict[str, Any] = {}

    def step(before: tuple[Array, Array], row: Row) -> tuple[Array, Array]:
        past, offset = before
        past = past.at[-1, len(observed) :].set(jnp.stack([row[name] for name in driven]))
        obs = past.ravel() @ weights[:-1] + weights[-1] + offset
        return jnp.concatenate([past[1:], jnp.pad(obs, (0, len(driven)))[None]]), offset

    def estimate(reading: Row, last: Row | None) -> tuple[np.ndarray, np.ndarray]:
        row = np.array([reading.get(name, log[name].mean()) for name in observed + driven])
        if last is None:
            state.update(past=np.tile(row, (LAGS, 1)), offset=np.zeros(len(observed)), age=0)
        else:
            state["past"][-1] = [last[name] for name in observed + driven]
            miss = row[: len(observed)] - np.append(state["past"], 1) @ weights - state["offset"]
            offset = state["offset"] + plant.offset_rate * miss * (state["age"] > LAGS)
            state.update(past=np.vstack([state["past"][1:], row]), offset=offset, age=state["age"] + 1)
        return state["past"], state["offset"]

    return _planning(plant, plant.cost, step, lambda now: now[0][-1, : len(observed)], estimate, 3 * errors)


def _planning(
    plant: Plant,
    step_cost: Callable[[Row, Row], Array],
    step: Callable[..., Any],
    read: Callable[..., Array],
    estimate: Any,
    margins: Any,
) -> Control:
    low, high = np.array(list(plant.actions.values())).T
    kept: dict[str, Any] = {"plan": np.zeros((plant.horizon, len(low)), np.float32), "last": None}

    def cost(plan: Array, state: Any, inputs: dict[str, Array]) -> Array:
        def advance(state: Any, row: Row) -> tuple[Any, Array]:
            return (state := step(state, row)), read(state)

        actions = dict(zip(plant.actions, (low + (plan + 1) * (high - low) / 2).T, strict=True))
        rows = actions | {name: x[:-1] for name, x in inputs.items()}
        obs = jnp.concatenate([read(state)[None], jax.lax.scan(advance, state, rows)[1]])
        now, after = (dict(zip(plant.observations, x.T, strict=True)) for x in (obs[:-1], obs[1:]))
        coming, total = {name: x[1:] for name, x in inputs.items()}, jnp.zeros(())
        for quantile in QUANTILES:
            read_as = {name: after[name] + quantile * margin / 3 for name, margin in zip(after, margins, strict=True)}
            total += step_cost(now | rows, read_as | coming).sum() / len(QUANTILES)
        for name, margin in zip(plant.observations, margins, strict=True):
            for limit, sign in zip(plant.limits.get(name, (None, None)), (-1, 1), strict=True):
                if limit is not None:
                    excess = jnp.maximum(sign * (after[name] - limit) + margin, 0) / plant.units[name]
                    total += LIMIT_WEIGHT * jnp.square(excess).sum() * plant.units["cost"]
        return total

    @jax.jit
    def improved(plan: Array, state: Any, inputs: dict[str, Array]) -> Array:
        return descended(lambda x: cost(x, state, inputs), moved_up(plan), STEPS, STEP_SIZE)

    def control(reading: Row, ahead: pd.DataFrame) -> Row:
        inputs = {name: np.append(reading[name], ahead[name][: plant.horizon]) for name in plant.inputs}
        kept["plan"] = improved(kept["plan"], estimate(reading, kept["last"]), inputs)
        actions = low + (np.asarray(kept["plan"][0]) + 1) * (high - low) / 2
        chosen = dict(zip(plant.actions, actions.round() if plant.has_whole_actions else actions, strict=True))
        kept["last"] = {**reading, **chosen}
        return chosen

    return control
