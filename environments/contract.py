"""What an environment must offer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from jax import Array

# The entries of Gymnasium-Robotics' dict observations, in the order in which they are joined.
GOAL_KEYS = ("observation", "achieved_goal", "desired_goal")
# The names that libraries give to a step's flag of success, in order of preference.
SUCCESS_FLAGS = ("is_success", "success", "goal_achieved")
# The entry of an observation, or of a step's info, that says which actions are legal.
MASK_KEY = "action_mask"
# Young et al. score each of their tasks over this many steps, and so do we every continuing task.
WINDOW_STEPS = 100


class EnvError(ValueError):
    """An environment cannot be made, or breaks the contract. Holds one sentence per problem."""

    def __init__(self, *problems: str, unknown: Iterable[str] = ()) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems
        self.unknown = set(unknown)  # the options that were refused by name


@dataclass(frozen=True)
class Discrete:
    """The n integers from `start` on."""

    n: int
    start: int = 0


@dataclass(frozen=True, eq=False)
class Box:
    """Arrays of one shape. The bounds are scalars, or arrays of that shape."""

    low: Any
    high: Any
    shape: tuple[int, ...]
    dtype: Any = "float32"


@dataclass(frozen=True, eq=False)
class BoxWithSwitches(Box):
    """A log's actions, of which some can only be set to 0 or 1. In its rows, those may be shares of a step."""

    switches: tuple[bool, ...] = ()


@dataclass(frozen=True, eq=False)
class MultiDiscrete:
    """Arrays of integers, in which entry i takes the `nvec[i]` values from `start` (or `start[i]`) on."""

    nvec: Any
    start: Any = 0
    dtype: Any = "int64"


@dataclass(frozen=True)
class MultiBinary:
    """Arrays of zeros and ones, of length or shape `n`."""

    n: int | tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Other:
    """A space that is none of ours, such as text."""

    own: Any


class Flattened(Other):
    """One that Gymnasium flattens to numbers even if it is text, which is otherwise left out."""


Space = Discrete | Box  # what agents choose from
Leaf = Discrete | Box | MultiDiscrete | MultiBinary | Other
AnySpace = Leaf | dict[Any, "AnySpace"] | tuple["AnySpace", ...]  # what environments declare


class Step(NamedTuple):
    """The result of one action. `terminated` is a true ending, never a time limit."""

    state: Any
    obs: Any
    reward: Any
    terminated: Any
    metrics: dict[str, Any] | None = None
    action_mask: Any = None  # which actions are legal next
    truncated: Any = None  # whether the environment itself cuts the episode short


def as_step(result: Any) -> Step:
    """A plain tuple does as well."""
    return result if isinstance(result, Step) else Step(*result)


class Environment(Protocol):
    """One copy of a task. Its state is any pytree of arrays, and it never resets itself.

    Optional attributes:
        time_limit: steps after which an episode is truncated.
        continuing: True if episodes never end, so that the score is the reward per step.
        evaluation_steps: if there is no time limit, the score is of this many steps, not of a whole episode.
        one_hot_places: slices of the flat observation in each of which exactly one entry is set.
        grid_shape: (rows, columns, channels), if the observation is such a grid kept flat, in that order.
        slow_reset: True if a reset costs many steps, so that an accelerator should skip those that it does not need.
        goal: a `Goal`, if observations end in one.
        is_truncated(state): a further reason to cut an episode short.
        action_masks(state): which actions are legal there.
        has_masks: False if what it calls `action_mask` is only data, and rules nothing out.
        done_includes_limit: True if `terminated` is also set by the time limit, and so means nothing at that step.
        default_frames: how many observations are stacked, unless the config says.
        summarised(means): further scores of an evaluation, from the means of the steps' metrics.
        draw(state, size): a uint8 picture [size, size, 3], in JAX, for `env.pixels`.
        render(state), render_observation(obs): a uint8 picture [height, width, 3].
    """

    @property
    def observation_space(self) -> Any: ...

    @property
    def action_space(self) -> Any: ...

    def reset(self, key: Array) -> tuple[Any, ...]:
        """The first (state, observation) of an episode; and, as a third value, any mask of the first action."""

    def step(self, key: Array, state: Any, action: Any) -> Step: ...


def as_space(space: Any) -> AnySpace:
    """Ours for a space of ours, gymnax's or Gymnasium's, or for a dict or tuple of them."""
    if isinstance(space, Other | MultiDiscrete | MultiBinary | BoxWithSwitches):
        return space
    kinds = {base.__name__ for base in type(space).__mro__}
    inner = space.spaces if kinds & {"Dict", "Tuple"} else space
    if isinstance(inner, Mapping):
        return {key: as_space(each) for key, each in inner.items()}
    if isinstance(inner, tuple | list):
        return tuple(map(as_space, inner))
    if hasattr(space, "nvec"):
        return MultiDiscrete(space.nvec, getattr(space, "start", 0), getattr(space, "dtype", "int64"))
    if "MultiBinary" in kinds:
        return MultiBinary(tuple(space.shape))
    if hasattr(space, "n") and not getattr(space, "shape", ()):
        return Discrete(int(space.n), int(getattr(space, "start", 0)))
    if all(hasattr(space, name) for name in ("low", "high", "shape")):
        shape = space.shape if hasattr(space.shape, "__len__") else (space.shape,)
        return Box(space.low, space.high, tuple(map(int, shape)), getattr(space, "dtype", "float32"))
    return Other(space)
