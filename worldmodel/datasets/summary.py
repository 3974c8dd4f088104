"""What is in a dataset."""

import os
from typing import Any

import numpy as np

from worldmodel.datasets.reading import read_recording
from worldmodel.datasets.rewards import with_rewards
from worldmodel.errors import InputError


def describe_dataset(
    path: str | os.PathLike[str] | Any, max_episode_steps: int | None = None, **columns: Any
) -> dict[str, Any]:
    """Check a dataset, and summarise it in built-in types. `transitions` counts the stored rows.

    A table, which may be a DataFrame or a list of tables, needs the `columns` that a config's `dataset` takes.
    Its summary also has `time`, `step`, `rows`, `rows_used`, and `rows_left_out`, a count for each reason.
    """
    if max_episode_steps is not None and not 1 <= max_episode_steps < 2**31:
        raise InputError(f"--max-episode-steps must be from 1 to 2**31 - 1, not {max_episode_steps}")
    recording = with_rewards(read_recording(path, max_episode_steps, **columns), columns.get("reward"))
    notes = recording.notes + ["it has no rewards, so they count as 0"] * (not recording.has_rewards)
    returns, lengths, terminated = recording.returns, recording.lengths, int(recording.terminals.sum())
    summary: dict[str, Any] = {
        "format": recording.format,
        "transitions": len(recording.rewards),
        "episodes": len(returns),
    }
    summary |= {"terminated_episodes": terminated, "truncated_episodes": len(returns) - terminated}
    for name, values in (("return", returns), ("length", lengths)):
        summary |= {
            f"{statistic}_{name}": getattr(np, statistic)(values).item() for statistic in ("mean", "std", "min", "max")
        }
    for name in ("observations", "actions", "rewards"):
        values = getattr(recording, name)
        summary[name] = {"shape": list(values.shape[1:]), "dtype": values.dtype.name}
        summary[name] |= {"min": float(values.min()), "max": float(values.max())}
    scores = recording.reference_scores
    summary |= recording.table.account.as_dict() if recording.table else {}
    return summary | {"reference_scores": scores and list(scores), "warnings": notes}
