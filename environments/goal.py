"""What makes a task a goal task. Importing this does not import JAX."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jax import Array


@dataclass(frozen=True)
class Goal:
    """An observation is concat(state, goal), and a state has achieved the goal `state[indices]`.

    The methods take observations [..., state_dim + len(indices)] with any leading axes.
    """

    state_dim: int
    indices: Sequence[int]
    threshold: float  # success is a distance below this
    easy_threshold: float | None = None
    hard_threshold: float | None = None
    dense_reward: bool = False
    shaping: Callable[[Array, Array, Array, Array], Array] | None = None  # one step's dense reward(s, a, s′, g)
    terminate_on_success: bool = False

    def state(self, obs: Array) -> Array:
        return obs[..., : self.state_dim]

    def commanded(self, obs: Array) -> Array:
        return obs[..., self.state_dim :]

    def achieved(self, obs: Array) -> Array:
        return obs[..., list(self.indices)]

    def replaced(self, obs: Array, goal: Array) -> Array:
        return obs.at[..., self.state_dim :].set(goal)

    def distance(self, obs: Array) -> Array:
        return ((1.0 * self.achieved(obs) - self.commanded(obs)) ** 2).sum(axis=-1) ** 0.5

    def metrics(self, next_obs: Array) -> dict[str, Array]:
        distance = self.distance(next_obs)
        limits = {"success": self.threshold, "success_easy": self.easy_threshold, "success_hard": self.hard_threshold}
        return {"distance": distance} | {name: 1.0 * (distance < limit) for name, limit in limits.items() if limit}

    def rewards(self, obs: Array, action: Array, next_obs: Array) -> Array:
        """The reward of each row [B, ...]."""
        if not self.dense_reward:
            return self.metrics(next_obs)["success"]
        if self.shaping is None:
            return -self.distance(next_obs)
        import jax

        return jax.vmap(self.shaping)(self.state(obs), action, self.state(next_obs), self.commanded(next_obs))

    def terminates(self, next_obs: Array) -> Array:
        """Whether reaching the goal ends each of the rows [B, ...]."""
        return (self.distance(next_obs) < self.threshold) & self.terminate_on_success

    def problems(self, obs_shape: tuple[int, ...]) -> Iterator[str]:
        indices: Any = list(self.indices)
        if not indices or not all(index in range(self.state_dim) for index in indices):
            yield f"goal.indices must be entries of the state, 0 to {self.state_dim - 1}, not {indices}"
        elif obs_shape != (self.state_dim + len(indices),):
            yield (
                f"an observation must be {self.state_dim} entries of state and then {len(indices)} of goal, "
                f"one for each of goal.indices, but has shape {obs_shape}"
            )
        if not self.threshold > 0:
            yield f"goal.threshold must be positive, not {self.threshold}"
