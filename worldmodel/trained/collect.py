"""Recording transitions as a dataset."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from environments.task import Task
from worldmodel.config.loading.auto import Auto
from worldmodel.config.loading.plan import make_plan
from worldmodel.config.loading.sources import ConfigLike
from worldmodel.datasets.npz import write_npz
from worldmodel.errors import InputError
from worldmodel.loop.acting import BLOCK_STEPS, Player
from worldmodel.loop.tasks import Tasks
from worldmodel.results.folder import RunFolder
from worldmodel.results.outputs import check_output, is_empty
from worldmodel.runtime.devices import set_up_devices, tree_bytes
from worldmodel.runtime.files import check_output_file, replacing
from worldmodel.runtime.host_memory import free_host_memory, in_words
from worldmodel.trained.overrides import Use, refuse_beside_random_play
from worldmodel.trained.stored import PathLike, StoredRun, require_environment

# D4RL's names for a row's fields.
COLUMNS = {
    "observations": "obs",
    "actions": "action",
    "rewards": "reward",
    "next_observations": "next_obs",
    "terminals": "terminated",
    "timeouts": "truncated",
}


def collect(
    source: ConfigLike,
    steps: int,
    output: PathLike | None = None,
    *,
    random: bool = False,
    explore: bool = False,
    run: int = 0,
    seed: int = 0,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    plug_ins: Iterable[Any] = (),
    trust_code: bool = False,
) -> dict[str, np.ndarray]:
    """Record transitions in time order. If the last episode is unfinished, its last row has neither flag.

    Args:
        source: A run folder; or with `random`, also a config or a preset.
        steps: How many rows to record.
        output: An `.npz` file to write them to.
        random: Take uniform actions, not the policy's.
        explore: Let the policy act as in training, not as in evaluation.
        run: The id of the stored run that acts.
        seed: Fixes the episodes and all draws.
        overrides: Options to change, by dotted path. One that has no effect is refused.
        overwrite: Whether `output` may replace a file.
        plug_ins: The classes again, if the run was given them as Python objects.
        trust_code: Whether to import the modules that the stored config names.

    Returns:
        The columns under D4RL's names, each [steps, ...].
    """
    if steps < 1 or not 0 <= seed < 2**32:
        raise InputError(f"--steps must be at least 1 and --seed from 0 to 2**32 - 1, not {steps} and {seed}")
    if random and explore:
        raise InputError("choose one of --random and --explore")
    if output is not None:
        path = Path(output).expanduser()  # recorded steps may be dear, so even a dataset of ours needs --overwrite
        check_output_file(path, (".npz",), overwrite or is_empty(path))
    if not isinstance(source, dict) and os.path.isfile(RunFolder.holding(source).results):  # noqa: PTH113 (never raises)
        use = Use("what is collected", explores=() if random else (explore,), plays="env")
        stored = StoredRun(source, overrides, trust_code, None, plug_ins, use)
        policy = stored.policy(run)
        require_environment(policy.setup)
        if output is not None and (dataset := policy.setup.config.dataset):
            check_output(path, (), "collect", True, [Path(each).expanduser() for each in dataset.paths])
        _check_memory(policy.setup.task, steps)
        policy = stored.tried(run)
        player, agent = Player(None if random else policy.setup, policy.setup.task, explore), policy.state()
    else:
        player, agent = _random_player(source, overrides, random, steps), None

    data: dict[str, np.ndarray] = {}
    for start, block in zip(range(0, steps, BLOCK_STEPS), player.play(agent, Player.key(seed, run)), strict=False):
        for column, values in _columns(player.task, *block).items():
            values = values[: steps - start]
            if column not in data:
                data[column] = np.empty((steps, *values.shape[1:]), values.dtype)
            data[column][start : start + len(values)] = values
    data["timeouts"] &= ~data["terminals"]  # in a dataset, an episode ends for one reason
    if output is not None:
        with replacing(Path(output).expanduser()) as file:
            write_npz(file, data, player.task.spaces)
    return data


def _check_memory(task: Task, steps: int) -> None:
    needed = steps * (2 * tree_bytes(task.obs_spec) + 10)
    if needed > free_host_memory():
        raise InputError(f"{steps:,} rows need {in_words(needed)} of memory, more than is free; lower --steps")


def _columns(task: Task, rows: Any, before: Any, after: Any) -> dict[str, np.ndarray]:
    """As the environment showed and took them: single frames, and actions in its own units."""
    columns = {column: getattr(rows, field) for column, field in COLUMNS.items()}
    columns |= {name: task.spaces.newest_frame(columns[name]) for name in ("observations", "next_observations")}
    if task.masks:
        columns["actions"] = task.masks.enforced(rows.action, before.action_mask)
        masks = {"action_masks": before.action_mask, "next_action_masks": after.action_mask}
        columns |= {name: mask.reshape(len(mask), *task.masks.shape) for name, mask in masks.items()}
    if not task.actions.are_plain:
        numbers = task.actions.numbers(columns["actions"])
        # In a file that has lost its spaces, int32 would be taken for the agent's indices, which count from 0.
        columns["actions"] = numbers.astype(np.int64) if task.actions.whole.all() else numbers
    return columns


def _random_player(config: ConfigLike, overrides: Mapping[str, Any] | None, random: bool, steps: int) -> Player:
    set_up_devices()
    tasks = Tasks(holding_back=True)
    points = make_plan(config, overrides, auto=Auto(tasks.facts_of)).points
    if not random:
        raise InputError("a config has no trained policy; pass --random, or give a run folder")
    refuse_beside_random_play(overrides or {})
    if any(point.config.env != points[0].config.env for point in points):
        raise InputError("the config has several environments; pick one with --set")
    if points[0].config.env is None:
        raise InputError("env: required, to record from it")
    task = tasks.take(points[0].config)
    _check_memory(task, steps)
    return Player(None, tasks.take(points[0].config) if tasks.try_out() else task)
