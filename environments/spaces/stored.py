"""Spaces in built-in types, laid out as Minari stores them."""

from typing import Any

import numpy as np

from environments.contract import AnySpace, Box, BoxWithSwitches, Discrete, MultiBinary, MultiDiscrete, Other
from environments.spaces.nesting import as_box, nested
from environments.spaces.observations import Observations


def stored_space(space: AnySpace) -> dict[str, Any]:
    """Unlike in Minari's, a bound that is the same for all entries is one number."""
    if isinstance(space, dict):
        return {"type": "Dict", "subspaces": {str(key): stored_space(inner) for key, inner in space.items()}}
    if isinstance(space, tuple):
        return {"type": "Tuple", "subspaces": list(map(stored_space, space))}
    if isinstance(space, Other):
        return {"type": "Other"}
    box = as_box(space)
    found: dict[str, Any] = {"type": type(space).__name__, "dtype": box.dtype.name}
    if isinstance(space, Discrete):
        return found | {"type": "Discrete", "n": space.n, "start": space.start}
    if isinstance(space, MultiBinary):
        return found | {"n": list(box.shape)}
    if isinstance(space, MultiDiscrete):
        return found | {"nvec": np.asarray(space.nvec).tolist(), "start": box.low.astype(int).tolist()}
    low, high = (x.flat[0].item() if len(np.unique(x)) == 1 else x.tolist() for x in (box.low, box.high))
    found |= {"type": "Box", "switches": list(space.switches)} if isinstance(space, BoxWithSwitches) else {}
    return found | {"shape": list(box.shape), "low": low, "high": high}


def stored_observations(observations: Observations) -> dict[str, Any]:
    """Their layout, with one pair of bounds for each box, which keeps the text short for any image."""
    sizes = {part.path: part.size for part in observations.parts}

    def plain(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, Box) and path in sizes:
            return Box(np.min(leaf.low), np.max(leaf.high), leaf.shape, leaf.dtype)
        return Box(-np.inf, np.inf, (sizes[path],)) if isinstance(leaf, Other) and path in sizes else leaf

    return stored_space(nested(observations.space, plain))


def space_from(stored: dict[str, Any]) -> AnySpace:
    match stored["type"]:
        case "Dict":
            return {key: space_from(inner) for key, inner in stored["subspaces"].items()}
        case "Tuple":
            return tuple(map(space_from, stored["subspaces"]))
        case "Discrete":
            return Discrete(int(stored["n"]), int(stored.get("start", 0)))
        case "MultiDiscrete":
            return MultiDiscrete(np.array(stored["nvec"]), np.array(stored.get("start", 0)), stored["dtype"])
        case "MultiBinary":
            return MultiBinary(tuple(np.atleast_1d(stored["n"]).tolist()))
        case "Box":
            low, high = (np.array(stored[end], np.float64) for end in ("low", "high"))
            if "switches" in stored:
                return BoxWithSwitches(low, high, tuple(stored["shape"]), switches=tuple(stored["switches"]))
            return Box(low, high, tuple(stored["shape"]), stored.get("dtype", "float32"))
    return Other(stored["type"])
