"""Refusing a plug-in that was written for an earlier contract, where its methods would be miscalled or ignored."""

import inspect
from collections.abc import Iterator
from typing import Any

from worldmodel.errors import InputError

_GONE = {
    "agent": {
        "update_by_priority": "remove it",
        "state_to_keep": "remove it",
    },
    "agent.model": {
        "follow": "rename it to observe_windows",
        "arrivals": "rename it to features_after",
    },
    "agent.learner": {"feature_gradient": "write feature_loss in its place"},
}
_SIGNATURES = {
    "agent.model": {"window_loss": "params, state, hyper, windows, key"},
    "agent.learner": {
        "act": "params, hyper, features, key, explore, action_mask",
        "value": "params, features, action_mask",
        "logits": "params, hyper, features, action_mask",
        "update": "params, state, hyper, experience, updates, key",
    },
}


def refuse_outdated(path: str, plug_in: Any) -> None:
    """`path` is the plug-in's place in a config."""
    if problems := [f"{path} ({type(plug_in).__name__}): {problem}" for problem in _problems(path, plug_in)]:
        raise InputError(*(f"{problem} (see CHANGELOG.md, under 0.2.0)" for problem in problems))


def _problems(path: str, plug_in: Any) -> Iterator[str]:
    for name, remedy in _GONE.get(path, {}).items():
        if hasattr(plug_in, name):
            yield f"its method {name} would never be called; {remedy}"
    for name, arguments in _SIGNATURES.get(path, {}).items():
        if callable(method := getattr(plug_in, name, None)) and not _takes(method, arguments.split(", ")):
            yield f"its method {name} must now take ({arguments})"


def _takes(method: Any, arguments: list[str]) -> bool:
    signature = inspect.signature(method)
    try:
        signature.bind(*arguments)
    except TypeError:
        return False
    return not {"rollout", "real"} & set(signature.parameters)  # the former `update` had as many arguments
