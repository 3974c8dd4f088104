"""Choosing the best point of a sweep without flattering it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from worldmodel.analysis.curves import Curve, group_by_options

SEEDS_TO_HOLD_OUT = 4  # the fewest that leave two to choose with and two to score with


@dataclass(frozen=True)
class Choice:
    curves: list[Curve]  # of the best setting, to be scored
    settings: int
    chosen_on: int  # other seeds that made the choice; 0 if there were too few, or nothing to choose

    def method(self) -> str:
        if self.settings == 1:
            return "one setting, so no choice"
        best = f"best of {self.settings} settings"
        if self.chosen_on:
            return f"{best}, chosen on {self.chosen_on} seeds and scored on {len(self.curves)} others"
        return f"{best}, chosen and scored on the same seeds, which is optimistic"


def choose_best(curves: Sequence[Curve], keys: Sequence[str], final: float) -> Choice:
    """The setting of `keys` with the best mean final score.

    The best of several noisy means is partly luck. So every other seed chooses, and the rest are scored.
    """
    settings = group_by_options(curves, keys)
    if len(settings) == 1:
        return Choice(settings[0], 1, 0)
    in_all = set.intersection(*({curve.identity for curve in setting} for setting in settings))
    choosing = set(sorted(in_all)[::2]) if len(in_all) >= SEEDS_TO_HOLD_OUT else set()

    def merit(setting: list[Curve]) -> float:
        score = np.mean([curve.final(final) for curve in setting if not choosing or curve.identity in choosing])
        return float(np.nan_to_num(score, nan=-np.inf))

    best = max(settings, key=merit)
    return Choice([curve for curve in best if curve.identity not in choosing], len(settings), len(choosing))
