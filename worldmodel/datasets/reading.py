"""Finding a dataset, reading it whatever its format, and saying what is in it."""

import os
import zipfile
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from environments.names import import_object, raised
from worldmodel.config.data_frames import as_path, data_frame_at
from worldmodel.config.options.plug_ins import OBJECT_PREFIX, is_users, shown_name
from worldmodel.config.options.replay import DatasetOptions, parse_dataset
from worldmodel.datasets.columns import read_columns
from worldmodel.datasets.hdf5 import open_hdf5
from worldmodel.datasets.journal import FILE_NAME, SQLITE_MARK, open_journal
from worldmodel.datasets.minari import read_arrow
from worldmodel.datasets.npz import open_npz, read_npz_folder
from worldmodel.datasets.recording import Recording, split_into_episodes
from worldmodel.datasets.source import Source, Step
from worldmodel.errors import InputError, as_input_errors, blaming_file
from worldmodel.migrations.spaces import migrated_source

HDF5_MARK = b"\x89HDF\r\n\x1a\n"
PICKLE_MARK, ZIP_MARK = b"\x80", b"PK"
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".xls", ".mat")


def read_recording(
    path: Any,
    max_episode_steps: int | None = None,
    like: Step | None = None,
    migrated: str | None = None,
    **options: Any,
) -> Recording:
    """From tables, an NPZ or HDF5 file, a folder of NPZ episodes, a Minari dataset, or a machine's run.

    The `options` are those of a config's `dataset`, and `migrated` is the config's own. With `like`, a table is
    read in those steps.
    """
    chosen = parse_dataset({"path": as_path(path), **options})
    with blaming_file(chosen.name if not chosen.paths[1:] else None):
        with _opened(chosen, like) as source:
            source = migrated_source(source, migrated)
            columns, names = read_columns(source)
        return split_into_episodes(source, columns, names, max_episode_steps)


def _opened(options: DatasetOptions, like: Step | None) -> AbstractContextManager[Source]:
    are_tables = [_is_table(source, options) for source in options.paths]
    if all(are_tables):
        from worldmodel.datasets.tables.logs import read_transitions  # pandas is slow to import

        return nullcontext(read_transitions(options, like))
    if options.paths[1:]:
        raise InputError("only tables can be read several at once")
    names_reward = isinstance(options.reward, str) and not is_users(options.reward)
    if options.observations or options.drives or options.episode or options.step or names_reward:
        raise InputError("it is no table, so its columns cannot be chosen; leave their names out")
    path = _located(options.paths[0])
    if path.is_dir():
        return nullcontext(read_arrow(path) if _is_arrow(path) else read_npz_folder(_episode_files(path)))
    return {HDF5_MARK: open_hdf5, SQLITE_MARK: open_journal}.get(_mark(path), open_npz)(path)


def _is_table(source: str, options: DatasetOptions) -> bool:
    """A file's content decides, not its name; but text counts as a table only by its name, or by naming columns."""
    with blaming_file(source) if options.paths[1:] else nullcontext():
        if data_frame_at(source) is not None:
            return True
        path = _located(source)
        if path.is_dir() or (mark := _mark(path)) in (HDF5_MARK, SQLITE_MARK):
            return False
        if mark.startswith(ZIP_MARK):
            return zipfile.is_zipfile(path) and _is_workbook(path)
        kind = {b"": "it is empty", PICKLE_MARK: "it is a pickle, which is never loaded"}.get(mark[:1])
        if kind or not (options.observations or options.actions or path.suffix.lower() in TABLE_SUFFIXES):
            raise InputError(f"a dataset must be a table, or an NPZ or HDF5 file, and {kind or 'it is neither'}")
        return True


def _mark(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(HDF5_MARK))


def _is_workbook(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(".xml") for name in archive.namelist())


def _episode_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.suffix.lower() == ".npz" and not path.name.startswith(".")]


def _is_arrow(folder: Path) -> bool:
    return os.path.isfile(folder / "metadata.json") and not _episode_files(folder)  # noqa: PTH113


def _located(path: str | os.PathLike[str]) -> Path:
    minari = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
    given = Path(path).expanduser()
    if os.path.isfile(given):  # noqa: PTH113 (never raises)
        return given
    if os.path.isfile(given / FILE_NAME):  # noqa: PTH113
        return given / FILE_NAME
    for folder in (given, given / "data", minari / given / "data"):
        if os.path.isfile(folder / "main_data.hdf5"):  # noqa: PTH113
            return folder / "main_data.hdf5"
        if _is_arrow(folder):
            return folder
    if os.path.isdir(given):  # noqa: PTH112
        if not _episode_files(given):
            raise InputError("is a folder with no .npz files, and not a Minari dataset: it has no data/metadata.json")
        return given
    raise InputError(f"no such file, and no Minari dataset of that id in {minari} (nothing is downloaded)")


def with_rewards(recording: Recording, reward: Any) -> Recording:
    """If `reward` is such a function, or names one, its rewards take the place of any that were stored."""
    if not is_users(reward) or (recording.table and recording.has_rewards):  # a column's name may hold a colon
        return recording
    name = shown_name(reward)
    if isinstance(reward, str) and reward.startswith(OBJECT_PREFIX):
        raise InputError(f"dataset.reward: was a Python object ({name}); pass it again, or name it as module:name")
    with as_input_errors("dataset.reward: "):
        function = import_object(reward) if isinstance(reward, str) else reward
    obs, following, rows = recording.observations, recording.next_observations, np.arange(len(recording.ends))
    following = obs[rows + ~recording.ends] if following is None else following
    obs, following = (obs, following) if recording.exact is None else recording.exact.swapaxes(0, 1)
    actions = recording.actions
    if recording.table and recording.table.are_immediate:  # it has inputs, which follow the observations here
        actions, inputs = np.split(actions, [len(recording.table.levels)], axis=1)
        earlier, later = inputs[rows - ~np.roll(recording.ends, 1)], inputs[rows + ~recording.ends]
        obs = np.hstack([obs, np.where(recording.table.are_immediate, earlier, inputs)])
        following = np.hstack([following, np.where(recording.table.are_immediate, inputs, later)])
    try:
        rewards = np.asarray(function(obs.copy(), actions.copy(), following.copy()), np.float32)
    except Exception as error:
        raise InputError(
            f"dataset.reward: {name}(observations, actions, next_observations) raised {raised(error)}"
        ) from error
    if rewards.shape not in (rows.shape, (len(rows), 1)):
        raise InputError(
            f"dataset.reward: {name} must give one number for each of {len(rows):,} rows, not {list(rewards.shape)}"
        )
    if not np.isfinite(rewards).all():
        raise InputError(f"dataset.reward: {name} gave NaN or an infinity for step {np.isfinite(rewards).argmin()}")
    return replace(recording, rewards=rewards.ravel(), names=recording.names | {"rewards": name})


def describe_dataset(
    path: str | os.PathLike[str] | Any, max_episode_steps: int | None = None, **columns: Any
) -> dict[str, Any]:
    """Check a dataset, and summarise it in built-in types.

    Args:
        path: Any dataset. A table may also be a DataFrame, or a list of tables.
        max_episode_steps: Splits episodes where the file marks no timeouts.
        **columns: For a table, the options of a config's `dataset`, such as `observations` and `actions`.

    Returns:
        The summary, in which `transitions` counts the stored rows. A table's also has `time`, `step`, `rows`,
        `rows_used`, and `rows_left_out`, a count for each reason.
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
        "terminated_episodes": terminated,
        "truncated_episodes": len(returns) - terminated,
    }
    for name, values in (("return", returns), ("length", lengths)):
        for statistic in ("mean", "std", "min", "max"):
            summary[f"{statistic}_{name}"] = getattr(np, statistic)(values).item()
    for name in ("observations", "actions", "rewards"):
        values = getattr(recording, name)
        summary[name] = {"shape": list(values.shape[1:]), "dtype": values.dtype.name}
        summary[name] |= {"min": float(values.min()), "max": float(values.max())}
    scores = recording.reference_scores
    summary |= recording.table.account.as_dict() if recording.table else {}
    return summary | {"reference_scores": scores and list(scores), "warnings": notes}
