"""What an environment must offer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from jax import Array

# The entries of Gymnasium-Robotics' dict observations, in the order in which they are joined.
GOAL_KEYS = ("observation", "achieved_goal", "desired_goal")
# The names that libraries give to a step's flag of success, in order of preference.
SUCCESS_FLAGS = ("is_success", "success", "goal_achieved")
# Young et al. score each of their tasks over this many steps, and so do we every continuing task.
WINDOW_STEPS = 100


class EnvError(ValueError):
    """An environment cannot be made, or breaks the contract. Holds one sentence per problem."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


@dataclass(frozen=True)
class Discrete:
    """The integers 0 to n − 1."""

    n: int


@dataclass(frozen=True, eq=False)
class Box:
    """Arrays of one shape. The bounds are scalars, or arrays of that shape."""

    low: Any
    high: Any
    shape: tuple[int, ...]
    dtype: Any = "float32"


Space = Discrete | Box


class Step(NamedTuple):
    """The result of one action. `terminated` is a true ending, never a time limit."""

    state: Any
    obs: Any
    reward: Any
    terminated: Any
    metrics: dict[str, Any] | None = None


class Environment(Protocol):
    """One copy of a task. Its state is any pytree of arrays, and it never resets itself.

    Optional attributes:
        time_limit: steps after which an episode is truncated.
        continuing: True if episodes never end, so that the score is the reward per step.
        evaluation_steps: if there is no time limit, the score is of this many steps, not of a whole episode.
        one_hot_places: slices of the flat observation in each of which exactly one entry is set.
        grid_shape: (rows, columns, channels), if the observation is such a grid kept flat, in that order.
        goal: a `Goal`, if observations end in one.
        is_truncated(state): a further reason to cut an episode short.
        render(state), render_observation(obs): a uint8 picture [height, width, 3].
    """

    @property
    def observation_space(self) -> Space: ...

    @property
    def action_space(self) -> Space: ...

    def reset(self, key: Array) -> tuple[Any, Array]:
        """The first (state, observation) of an episode."""

    def step(self, key: Array, state: Any, action: Array) -> Step: ...


def as_space(space: Any) -> Space:
    """Ours for a space of ours, gymnax's or Gymnasium's."""
    if hasattr(space, "n") and not getattr(space, "shape", ()):
        return Discrete(int(space.n))
    if all(hasattr(space, name) for name in ("low", "high", "shape")):
        shape = (space.shape,) if isinstance(space.shape, int) else tuple(space.shape)
        return Box(space.low, space.high, shape, getattr(space, "dtype", "float32"))
    raise EnvError(f"spaces must be Discrete or Box, not {space!r}")
