"""Choosing the best point of a sweep without flattering it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from worldmodel.analysis.curves import Curve, furthest, group_by_options


@dataclass(frozen=True)
class Choice:
    curves: list[Curve]  # of the best setting, to be scored
    settings: int
    chosen_on: int  # other seeds that made the choice; 0 if it has only one, or there was nothing to choose

    def method(self) -> str:
        if self.settings == 1:
            return "one setting, so no choice"
        best = f"best of {self.settings} settings"
        if not self.chosen_on:
            return f"{best}, by its only run; a fair score needs a second seed"
        chose, scored = self.chosen_on, len(self.curves)
        return f"{best}, chosen on {chose} seed{'s' * (chose > 1)} and scored on {scored} other{'s' * (scored > 1)}"


def choose_best(curves: Sequence[Curve], keys: Sequence[str], final: float) -> Choice:
    """The setting of `keys` with the best mean final score.

    The best of several noisy means is partly luck. So every other seed chooses, and the rest are scored.
    """
    settings = [furthest(setting) for setting in group_by_options(curves, keys)]
    if len(settings) == 1:
        return Choice(settings[0], 1, 0)

    def merit(setting: list[Curve]) -> float:
        score = np.mean([curve.final(final) for curve in setting[::2]])
        return float(np.nan_to_num(score, nan=-np.inf))

    best = max((sorted(setting, key=lambda curve: curve.identity) for setting in settings), key=merit)
    scored = best[1::2] or best
    return Choice(scored, len(settings), len(best) - len(scored))
