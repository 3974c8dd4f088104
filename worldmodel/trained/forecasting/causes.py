"""What a fitted model says that each action and input does, and how far its log can tell."""

from typing import Any, NamedTuple

import jax
import numpy as np

from environments.contract import Discrete
from worldmodel.config.options.replay import DatasetOptions
from worldmodel.datasets.recording import steps_into_episode
from worldmodel.datasets.source import label_of
from worldmodel.models.state_space import StateSpace
from worldmodel.models.statistics import STATISTICS
from worldmodel.replay.offline import windows_around
from worldmodel.replay.ring import Transition
from worldmodel.trained.forecasting.blending import PARTS
from worldmodel.trained.forecasting.excitation import POOR_SHARE, seeming_immediate, unexplained_shares
from worldmodel.trained.forecasting.forecaster import Forecaster
from worldmodel.trained.forecasting.linear import Lagged, in_numbers

STARTS, MOST_STEPS = 16, 200
MOST_RESPONSES, MOST_ADVISED = 6, 24  # that are drawn; and actions for which a test signal is advised
STEP_SIZE, TEST_SIZE = 0.25, 0.15  # of a column's range
TEST_MOVES = 100


class Response(NamedTuple):
    """The mean difference that it makes to add `size` to one of the log's own actions or inputs, from some row on."""

    name: str
    size: float
    changes: np.ndarray  # [T, O]
    half_widths: np.ndarray  # [T, O], of the forecasts with the step


class Causes(NamedTuple):
    summary: dict[str, Any]
    lines: list[str]
    responses: list[Response]


def causes_of(forecaster: Forecaster, rows: Transition, options: DatasetOptions, horizon: int) -> Causes:
    """For the rows of a table that the model was fitted on."""
    names, actions = [label_of(name) for name in options.drives], len(options.actions or ())
    log, lines = Lagged.of(in_numbers(rows, forecaster.task.actions)), []
    ignored = getattr(forecaster.model.options, "ignored", [])
    shares, varies = unexplained_shares(log, actions), np.isfinite(log.units[len(forecaster.columns) :])
    acting = [place for place in range(len(names)) if varies[place] and place not in ignored]
    poor = [place for place in acting if place < actions and shares[place] < POOR_SHARE]
    responses = {
        place: step_response(forecaster, rows, place, names[place], min(horizon, MOST_STEPS))
        for place in sorted({*acting[:MOST_RESPONSES], *poor[:MOST_ADVISED]})
    }

    listed = ", ".join(f"{share:.0%} for {name}" for name, share in zip(names, shares, strict=False))
    lines.append(f"The share of an action's moves that readings and inputs do not explain is {listed}.")
    advice = [_test_signal(responses[x]) for x in poor[:MOST_ADVISED]]
    advice += [
        _immediate(names[x], options.drives[x], x < actions)
        for x in seeming_immediate(log)
        if not options.are_immediate[x]
    ]
    if ignored:
        lines.append(f"The model does not read {', '.join(names[x] for x in ignored)}, which showed no effect.")
    summary = {"unexplained": dict(zip(options.drives, shares.tolist(), strict=False)), "advice": advice}
    summary["ignored"] = [options.drives[x] for x in ignored]
    if isinstance(forecaster.model, StateSpace):
        blends = dict(zip(forecaster.columns, forecaster.params[STATISTICS]["blend"]["shares"].T, strict=True))
        lines += _blends_in_words(blends)
    return Causes(summary, lines, list(responses.values()))


def step_response(forecaster: Forecaster, rows: Transition, place: int, name: str, steps: int) -> Response:
    """A switch is held on, beside being held off."""
    space, context = forecaster.task.actions, forecaster.model.context_rows
    ages = steps_into_episode(rows.terminated | rows.truncated)
    steps = int(min(steps, ages.max() + 1))
    starts = np.flatnonzero(ages >= steps - 1) - steps + 1
    starts = starts[np.linspace(0, len(starts) - 1, STARTS + 1).astype(int)[1:]]
    windows = windows_around(rows, starts, context, steps)
    windows = windows._replace(truncated=windows.truncated | (np.arange(context + steps) == context + steps - 1))
    numbers = np.array(in_numbers(windows, space).action, np.float32)
    is_switch = isinstance(space.space, Discrete) or space.switches[place]
    size = 1.0 if is_switch else float(f"{STEP_SIZE * (space.high - space.low)[place]:.1g}")
    numbers[:, context:, place] *= not is_switch

    def forecasts(added: float) -> tuple[np.ndarray, np.ndarray]:
        stepped = numbers.copy()
        stepped[:, context:, place] += added
        plans = jax.tree.map(np.concatenate, windows._replace(action=stepped))
        plans = plans._replace(action=space.from_numbers(np.reshape(plans.action, (-1, *space.shape))))
        return forecaster(plans, np.arange(STARTS) * (context + steps) + context, steps)

    (usual, _), (changed, half_widths) = forecasts(0), forecasts(size)
    return Response(name, size, (changed - usual).mean(axis=0), half_widths.mean(axis=0))


def _test_signal(response: Response) -> str:
    """Each move lasts until the clearest response is a third of the way."""
    clearest = np.abs(response.changes)[
        :, (np.abs(response.changes) / (response.half_widths + 1e-30)).max(axis=0).argmax()
    ]
    steps = int((clearest >= clearest.max() / 3).argmax()) + 1
    return (
        f"{response.name} seems to be set mostly by feedback, so the log says little of other plans. "
        f"To learn that, add ±{response.size * TEST_SIZE / STEP_SIZE:.2g} to it, with the sign drawn at random "
        f"every {steps} steps, for {TEST_MOVES * steps:,} steps or more."
    )


def _immediate(name: str, column: str, is_action: bool) -> str:
    unless = ", and not a controller reacting to them" if is_action else ""
    seen = f"{name} changes together with its own row's observations."
    return f"{seen} If that is its effect{unless}, give --immediate {column}."


def _blends_in_words(blends: dict[str, np.ndarray]) -> list[str]:
    columns: dict[str, list[str]] = {}
    for column, shares in blends.items():
        parts = [
            part if share == 1 else f"{share:.0%} {part}" for part, share in zip(PARTS, shares, strict=True) if share
        ]
        columns.setdefault(" and ".join(parts), []).append(column)
    return [f"For {', '.join(own)}, the forecast is from {blend}." for blend, own in columns.items()]
