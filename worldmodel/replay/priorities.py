"""Drawing windows by their last loss, with weights that undo the bias (Schaul et al., 2016, prioritised replay).

A priority belongs to the window that ends at a row. The rows of the ring come first, and then those of any dataset.
"""

import jax
import jax.numpy as jnp
from jax import Array

from environments.batch import select
from worldmodel.replay.offline import Offline
from worldmodel.replay.ring import Cursor, Transition
from worldmodel.replay.samplers import gather

HIGHEST = 5.0  # a new row's priority; no loss counts for more, so that chance cannot take over


def draw(
    key: Array,
    priorities: Array,
    ring: Transition,
    cursor: Cursor,
    offline: Offline | None,
    count: int,
    length: int,
    share: float,
) -> tuple[Transition, Array, Array]:
    """Windows [count, length, ...] without extras; their weights; and their places among the priorities.

    A `share` of the draws go by priority, and the rest are uniform, which bounds the weights. With those weights,
    a mean over the windows estimates the mean over all windows.
    """
    slots, num_envs = ring.reward.shape
    age = (cursor.head - 1 - jnp.arange(slots)) % slots
    in_dataset = jnp.arange(len(priorities) - slots * num_envs) >= length - 1
    whole = jnp.concatenate([jnp.repeat(age <= cursor.filled - length, num_envs), in_dataset])
    uniform, preferred = (x / x.sum() for x in (1.0 * whole, whole * (priorities + 1e-9)))
    chances = (1 - share) * uniform + share * preferred
    ends = jax.random.choice(key, len(chances), (count,), p=chances)

    steps = jnp.arange(1 - length, 1)[None]
    slot, env = jnp.divmod(ends[:, None], num_envs)
    windows = gather(ring._replace(extras=None), (slot + steps) % slots, env)
    if offline:
        rows = jnp.maximum(ends[:, None] - slots * num_envs + steps, 0)
        recorded = gather(offline.ring._replace(extras=None), rows, jnp.zeros_like(env))
        windows = select(ends < slots * num_envs, windows, recorded)
    return windows, uniform[ends] / jnp.maximum(chances[ends], 1e-30), ends
