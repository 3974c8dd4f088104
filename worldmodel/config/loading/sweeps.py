"""Expanding: from each variant to one set of options for every point of its sweep."""

import math
from itertools import product
from typing import Any, NamedTuple

from worldmodel.config import trees
from worldmodel.config.loading.layers import MAX_POINTS, Variant, overlay
from worldmodel.config.trees import Tree
from worldmodel.errors import InputError


class Draft(NamedTuple):
    """One set-up, not yet checked."""

    variant: Variant
    setting: dict[str, Any]  # each swept key's value here
    raw: Tree


def check_size(variants: list[Variant]) -> None:
    if sum(math.prod(map(len, variant.sweep.values())) for variant in variants) > MAX_POINTS:
        raise InputError(f"sweep: more than {MAX_POINTS} points, the limit; split it into several configs")


def expanded(variants: list[Variant]) -> list[Draft]:
    settings = (
        (each, dict(zip(each.sweep, x, strict=True))) for each in variants for x in product(*each.sweep.values())
    )
    return [Draft(variant, setting, at_sweep_point(variant.raw, setting)) for variant, setting in settings]


def at_sweep_point(options: Tree, setting: dict[str, Any]) -> Tree:
    """Swept names share the `env` options written beside them, so none is dropped unseen."""
    for key, value in setting.items():
        options = (trees.merge if key.endswith("env.name") else overlay)(options, trees.nest(key, value))
    return options
