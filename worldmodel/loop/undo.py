"""Taking back a block of training in which a Python environment failed, without a second copy of the replay."""

import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.loop.loop import Loop, RunState
from worldmodel.maths.pytrees import indexed
from worldmodel.runtime.memory import tree_bytes

REPLAY_BYTES = 8_000_000  # of each run, kept aside for the length of a block


def undoable_iterations(loop: Loop) -> int:
    """The longest block that `remember` covers."""
    schedule, slots = loop.setup.schedule, _slots_kept(loop)
    return schedule.iterations if slots == schedule.slots else slots // loop.setup.config.loop.steps_per_iter


def remember(loop: Loop, state: RunState, head: Array) -> RunState:
    """A copy of the state, with only those slots of the ring that are written next."""
    film = state.film
    if loop.frames and film:
        film = film._replace(parts=indexed(film.parts, loop.frames.next_places(film, _slots_kept(loop))))
    return state._replace(ring=jax.tree.map(lambda x: x[_slots_from(loop, head)], state.ring), film=film)


def restored(loop: Loop, state: RunState, before: RunState, head: Array) -> RunState:
    if loop.frames and before.film and state.film:
        places = loop.frames.next_places(before.film, _slots_kept(loop))
        parts = jax.tree.map(lambda x, kept: x.at[places].set(kept), state.film.parts, before.film.parts)
        before = before._replace(film=before.film._replace(parts=parts))
    return before._replace(
        ring=jax.tree.map(lambda x, rows: x.at[_slots_from(loop, head)].set(rows), state.ring, before.ring)
    )


def _slots_from(loop: Loop, head: Array) -> Array:
    return (head + jnp.arange(_slots_kept(loop))) % loop.setup.schedule.slots


def _slots_kept(loop: Loop) -> int:
    slots = loop.setup.schedule.slots
    fitting = REPLAY_BYTES * slots // tree_bytes((loop.state_spec.ring, loop.state_spec.film))
    return min(max(fitting, loop.setup.config.loop.steps_per_iter), slots)
