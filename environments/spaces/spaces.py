"""`Spaces`, the one description of what an agent sees and does, and how it is stored."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from environments.contract import AnySpace, Box, BoxWithSwitches, Discrete, MultiBinary, MultiDiscrete, Other
from environments.spaces.actions import Actions
from environments.spaces.frames import Frames
from environments.spaces.masks import Masks, find_masks
from environments.spaces.nesting import as_box, nested
from environments.spaces.observations import Observations


@dataclass(frozen=True, eq=False)
class Spaces:
    """A task has one, and so has a dataset. Each part translates between the source's values and the agent's."""

    observations: Observations  # of one frame
    actions: Actions
    masks: Masks | None = None
    frames: Frames | None = None

    @staticmethod
    def of(observations: AnySpace, actions: AnySpace, discrete: bool | None = None) -> "Spaces":
        """For spaces as an environment declares them. `discrete` is what the agent needs, if it cares."""
        return Spaces(Observations(observations), Actions(actions, discrete))

    @property
    def obs_shape(self) -> tuple[int, ...]:
        """Of what the agent sees, with all its frames."""
        return (self.frames or self.observations).shape

    def newest_frame(self, obs: Any) -> Any:
        """The last of each of the agent's observations [..., *obs_shape], which may be a stack."""
        return self.frames.newest(obs) if self.frames else obs

    def to_json(self) -> str:
        """Equal spaces give equal texts. Unlike in strict JSON, a bound may be `Infinity`."""
        masks, frames = self.masks, self.frames
        return json.dumps(
            {
                "observations": stored_observations(self.observations),
                "dtype": self.observations.dtype.name,
                "actions": stored_space(self.actions.own),
                "discrete": isinstance(self.actions.space, Discrete),
                "mask": masks and {"shape": masks.example.shape, "dtype": masks.example.dtype.name},
                "frames": frames and {"count": frames.count, "channels": frames.depth},
            }
        )

    @staticmethod
    def from_json(text: str) -> "Spaces":
        stored = json.loads(text)
        observations = Observations(space_from(stored["observations"]), stored["dtype"])
        actions = Actions(space_from(stored["actions"]), stored["discrete"])
        masks = stored["mask"] and find_masks(actions, observations, np.ones(**stored["mask"]))
        frames = stored["frames"] and Frames(single=observations.shape, **stored["frames"])
        return Spaces(observations, actions, masks, frames)


def stored_space(space: AnySpace) -> dict[str, Any]:
    """In built-in types, as Minari stores it; but a bound that is the same for all entries is one number."""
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
