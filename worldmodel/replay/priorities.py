"""Drawing windows by their last loss, with weights that undo the bias (Schaul et al., 2016, prioritised replay).

A priority belongs to the window that ends at a row. N counts the rows of the ring, and then those of any dataset.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from environments.batch import select
from worldmodel.replay.offline import Offline
from worldmodel.replay.ring import Cursor, Transition
from worldmodel.replay.samplers import gather

PRIORITIES = "priorities"  # their entry in an agent's training state
HIGHEST = 5.0  # a new row's priority; no loss counts for more, so that chance cannot take over


class Drawn(NamedTuple):
    windows: Transition  # [B, L, ...], without extras
    weights: Array  # [B], with which a mean over them estimates the mean over all windows
    ends: Array  # [B], their places among the priorities


@dataclass(frozen=True)
class PrioritisedWindows:
    """A `share` of the draws go by priority, and the rest are uniform, which bounds the weights."""

    batch_size: int
    length: int
    share: float

    def init(self, ring: Transition, offline: Offline | None) -> Array:
        """[N]."""
        return jnp.full(ring.reward.size + (offline.ring.reward.size if offline else 0), HIGHEST, jnp.float32)

    def written(self, priorities: Array, ring: Transition, cursor: Cursor) -> Array:
        """The priorities, once the slot at the cursor holds new rows."""
        num_envs = ring.reward.shape[1]
        return jax.lax.dynamic_update_slice(priorities, jnp.full(num_envs, HIGHEST), [cursor.head * num_envs])

    def draw(self, key: Array, priorities: Array, ring: Transition, cursor: Cursor, offline: Offline | None) -> Drawn:
        slots, num_envs = ring.reward.shape
        age = (cursor.head - 1 - jnp.arange(slots)) % slots
        in_dataset = jnp.arange(len(priorities) - slots * num_envs) >= self.length - 1
        whole = jnp.concatenate([jnp.repeat(age <= cursor.filled - self.length, num_envs), in_dataset])
        uniform, preferred = (x / x.sum() for x in (1.0 * whole, whole * (priorities + 1e-9)))
        chances = (1 - self.share) * uniform + self.share * preferred
        ends = jax.random.choice(key, len(chances), (self.batch_size,), p=chances)

        steps, (slot, env) = jnp.arange(1 - self.length, 1)[None], jnp.divmod(ends[:, None], num_envs)
        windows = gather(ring._replace(extras=None), (slot + steps) % slots, env)
        if offline:
            rows = jnp.maximum(ends[:, None] - slots * num_envs + steps, 0)
            recorded = gather(offline.ring._replace(extras=None), rows, jnp.zeros_like(env))
            windows = select(ends < slots * num_envs, windows, recorded)
        return Drawn(windows, uniform[ends] / jnp.maximum(chances[ends], 1e-30), ends)

    def updated(self, priorities: Array, drawn: Drawn, losses: Array) -> Array:
        """`losses` [B] are those of the drawn windows."""
        return priorities.at[drawn.ends].set(jnp.clip(losses, 0, HIGHEST))
