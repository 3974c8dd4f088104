"""The arrays of checkpoints in format 1, under today's names."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Arrays = dict[str, Any]  # by name, each [runs, ...]

MANIFEST = {"processes": 1}  # what the first release left out

# Tried in order. A name takes the first replacement that today's state has.
_RENAMED = (
    (r"^episodes\.percept\.", "episodes.timestep."),
    (r"^episodes\.carry", "carry"),
    (r"^film\.", "replay.frames."),
    (r"^(ring|episode_index)\.", r"replay.\1."),
    (r"^agent\.training\.(priorities|states)$", r"replay.annotations.\1"),
    (r"^tally\.", "metrics."),
    (r"^(returns|successes|fault)\b", r"metrics.\1"),
    (r"^agent\.training\.legality\.0\.", "agent.training.legality.network."),
    (r"^agent\.training\.optimiser\.", "agent.training.trainer.model."),
    (r"^agent\.training\.(actor|critic|alpha)\.", r"agent.training.optimisers.\1."),
    (r"\.optimiser\.(mu|nu)\.q\.", r".optimisers.q.\1."),
    (r"\.optimiser\.", ".optimisers.q."),
)
_MAY_BE_ABSENT = ("metrics.updates.values.", "metrics.successes.", "metrics.fault", "agent.training.extra_losses.")


class _Row(NamedTuple):
    """What a frame store reads of a row. Every package calls the migrations, so they import none of them."""

    obs: Any
    next_obs: Any


def read_part(path: Path, wanted: Arrays, frame_store: Any, cursor: Any) -> Arrays:
    """`wanted` holds the shapes of one run's state. Its replay has the `frame_store`, if it keeps images once."""
    if path.is_dir():
        import orbax.checkpoint as orbax

        stored = orbax.Checkpointer(orbax.PyTreeCheckpointHandler()).restore(path.absolute())
    else:
        with np.load(path.with_suffix(".npz")) as file:
            stored = dict(file)
    arrays = {_renamed(name, wanted): values for name, values in stored.items()}
    for name, like in wanted.items():
        if name.startswith(_MAY_BE_ABSENT):
            arrays.setdefault(name, np.zeros((len(arrays["key"]), *like.shape), like.dtype))
    if frame_store and "replay.frames.latest" not in arrays:
        return _with_frames_apart(arrays, frame_store, cursor)
    return arrays


def _with_frames_apart(arrays: Arrays, frame_store: Any, cursor: Any) -> Arrays:
    """The first release kept an image in every row of the ring, twice."""

    def write(buffer: Any, step: Any) -> Any:
        obs, next_obs, first = step
        buffer, row = frame_store.write(buffer, _Row(obs, next_obs), first)
        return buffer, (row.obs, row.next_obs)

    def numbered(obs: Any, next_obs: Any, ends: Any) -> Any:
        order = (cursor.head - cursor.filled + np.arange(cursor.filled)) % len(obs)
        firsts = jnp.roll(ends[order], 1, axis=0).at[:1].set(True)
        buffer, rows = jax.lax.scan(write, frame_store.empty(ends.shape[1]), (obs[order], next_obs[order], firsts))
        return buffer, [jnp.zeros((len(obs), *x.shape[1:]), x.dtype).at[order].set(x) for x in rows]

    obs, next_obs = "replay.ring.obs", "replay.ring.next_obs"
    ends = arrays["replay.ring.terminated"] | arrays["replay.ring.truncated"]
    buffer, rows = jax.device_get(jax.vmap(numbered)(arrays[obs], arrays[next_obs], ends))
    frames = {f"replay.frames.parts.{number}": part for number, part in enumerate(buffer.parts)}
    return arrays | frames | {"replay.frames.latest": buffer.latest, obs: rows[0], next_obs: rows[1]}


def _renamed(name: str, wanted: Arrays) -> str:
    candidates = (name, *(re.sub(old, new, name) for old, new in _RENAMED))
    return next((each for each in candidates if each in wanted), name)
