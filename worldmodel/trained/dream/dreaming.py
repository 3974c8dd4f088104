"""Playing a stored run, imagining the same steps with its model, and writing down how they differ."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from environments.spaces.observations import labels_of
from environments.task import Task
from worldmodel.analysis.charts import save_figure
from worldmodel.errors import InputError
from worldmodel.loop.acting import Script
from worldmodel.loop.build import Setup
from worldmodel.loop.evaluation import CONTEXT, HORIZON
from worldmodel.loop.schedule import Stream, run_key, stream_key
from worldmodel.models.contract import imagines
from worldmodel.results.outputs import check_output
from worldmodel.runtime.cache import keep_compilations
from worldmodel.runtime.devices import copy_bytes
from worldmodel.runtime.files import check_writable, is_marked, mark_of, replacing, with_nulls, write_json, writing
from worldmodel.runtime.host_memory import free_host_memory, in_words
from worldmodel.trained.dream import figures
from worldmodel.trained.dream.calibration import calibrate
from worldmodel.trained.dream.comparison import SAMPLES, Episode, compare, real_windows
from worldmodel.trained.forecasting.held_out import unseen_rows
from worldmodel.trained.inputs import checked_actions, read_actions
from worldmodel.trained.overrides import Use
from worldmodel.trained.stored import PathLike, StoredRun, require_finite
from worldmodel.trained.video import save_gif

FORMAT = 1
EPISODES_OF_IMAGES = 32
MAX_STEPS = 1000
FIGURES = ("strip.png", "curves.png", "errors.png", "calibration.png", "latents.png")


class _Default(int):
    """To tell it from the same number when that is asked for."""


EPISODES = _Default(128)


def dream_run(
    path: PathLike,
    output: PathLike | None = None,
    *,
    run: int = 0,
    actions: Any = None,
    greedy: bool = False,
    horizon: int | None = None,
    context: int = CONTEXT,
    episodes: int = EPISODES,
    seed: int | None = None,
    at: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    plug_ins: Iterable[Any] = (),
    trust_code: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Let a run's model watch real steps, imagine the following ones, and compare the two.

    A run with no environment dreams of held-out rows, or of those of the file at `dataset.path` in `overrides`.

    Args:
        path: The run folder.
        output: A folder for the pictures and `dream.json`. By default nothing is written.
        run: The run's number.
        actions: Take the policy's place while the model imagines, and are repeated to fill a longer horizon.
        greedy: Plays the policy that is evaluated. By default it explores, as it does in imagination.
        horizon: The steps that are imagined: 15, or as many as there are `actions`.
        context: The steps that are watched first.
        episodes: How many are compared: 128, or 32 of images.
        seed: Draws other episodes.
        at: Takes the snapshot that `eval.keep_params` made at that many steps.
        overrides: Options to change, by dotted name.
        plug_ins: The classes that training was given as objects.
        trust_code: Allows importing the modules that the stored config names.
        overwrite: Allows replacing other programs' files in `output`.

    Returns:
        What `dream.json` holds.
    """
    _check_counts(horizon, context, episodes)
    if output is not None:
        check_writable(Path(output).expanduser())
    # With `model_errors`, a plug-in's decoder is checked.
    own_changes = {"eval.model_errors": True} | ({} if seed is None else {"seed": seed})
    use = Use("this dream", (False, not greedy), "eval.env", ("eval.max_steps", "eval.step_cap"), dreams=True)
    keep_compilations()
    stored = StoredRun(path, overrides, trust_code, at, plug_ins, use, own_changes)
    policy = stored.policy(run)
    setup, agent, description = policy.setup, policy.state(), stored.results["runs"][run]
    if not imagines(setup.agent.model):
        raise InputError(
            f"run {run} has no model that imagines; "
            "a model_based agent has one with model.kind ensemble, grid, latent, rssm or observation"
        )
    if not setup.agent.model.has_decoder:
        raise InputError(f"the model of run {run} has no decoder, so it cannot show what it imagines")
    rows = None
    if not setup.has_environment:
        stored, policy, rows = unseen_rows(stored, policy)
        setup, agent = policy.setup, policy.state()
    if rows is not None and (actions is not None or greedy):
        raise InputError("a file shows what followed its own actions only; for others, use `worldmodel forecast`")
    require_finite(policy, run)
    script = None if actions is None else _script(setup, actions, context, horizon)
    horizon = (horizon or HORIZON) if script is None else len(script.forced) - context
    episodes = EPISODES_OF_IMAGES if episodes is EPISODES and setup.task.images else int(episodes)
    _check_memory(setup, episodes, context + horizon)
    if output is not None:
        _check_outputs(Path(output).expanduser(), setup, overwrite)
    setup = stored.tried(run).setup
    _check_memory(setup, episodes, context + horizon)  # now with the copies of a Python environment

    key = run_key(np.uint32(description["seed"] if seed is None else seed), description["index"])
    play_key, compare_key, calibrate_key = jax.random.split(stream_key(key, Stream.DREAM), 3)
    agent = jax.device_put(agent)
    windows = real_windows(setup, agent, play_key, episodes, context, horizon, rows, not greedy, script)
    table, episode = compare(setup, agent.params["model"], windows, context, compare_key)
    report: dict[str, Any] = {
        "format": FORMAT,
        "run": run,
        "episodes": episodes,
        "samples": SAMPLES,
        "context": context,
        "greedy": greedy,
        "actions": None if script is None else setup.task.actions.numbers(script.actions[context:]).tolist(),
        "open_loop": table,
    }
    report |= calibrate(setup, agent, calibrate_key, rows)
    report = with_nulls(report)
    if output is not None:
        _write(Path(output).expanduser(), report, episode, setup.eval_task)
    return report


def _check_counts(horizon: int | None, context: int, episodes: int) -> None:
    limits = {
        "--horizon": (horizon, 1, MAX_STEPS),
        "--context": (context, 0, MAX_STEPS),
        "--episodes": (episodes, 1, 10**5),
    }
    for flag, (value, low, high) in limits.items():
        if value is not None and not low <= value <= high:
            raise InputError(f"{flag} must be between {low} and {high}, not {value}")


def _check_outputs(folder: Path, setup: Setup, overwrite: bool) -> None:
    unused = {
        "curves.png": not _is_vector(setup.eval_task),
        "latents.png": not setup.agent.model.has_latents,
    }
    for name in (*FIGURES, "dream.gif", "dream.json"):
        if not unused.get(name):
            check_output(folder / name, (), "dream", overwrite)


def _is_vector(task: Task) -> bool:
    return len(task.frame_spec.shape) == 1 and task.frame_spec.dtype != np.bool_ and not task.images


def _check_memory(setup: Setup, episodes: int, steps: int) -> None:
    """A rough bound: a few arrays of observations, and a few layers, for each imagined step."""
    needed = 4 * episodes * steps * SAMPLES * (8 * math.prod(setup.task.obs_spec.shape) + 2048)
    needed += episodes * copy_bytes(setup.eval_task)
    if needed > free_host_memory():
        raise InputError(f"this dream needs about {in_words(needed)} of memory; lower --episodes or --horizon")


def _script(setup: Setup, actions: Any, context: int, horizon: int | None) -> Script:
    given = read_actions(actions) if isinstance(actions, str) else actions
    given = checked_actions(given, setup.task.actions, "--actions")
    if len(given) > (horizon or MAX_STEPS):
        raise InputError(f"--actions: {len(given)} are more than the horizon of {horizon or MAX_STEPS} steps")
    steps = np.arange(-context, horizon or len(given))
    return jax.device_put(Script(given[steps % len(given)], steps >= 0))  # type: ignore[arg-type]


def _labels(task: Task) -> list[str]:
    """Of the newest frame's numbers."""
    return labels_of(task.observations, task.obs_entries, math.prod(task.obs_spec.shape))[-task.observations.size :]


def _write(folder: Path, report: dict[str, Any], episode: Episode, task: Task) -> None:
    pictures = figures.frames_of(task, episode)
    drawn = (
        figures.strip(pictures, episode),
        figures.curves_figure(episode, _labels(task)) if _is_vector(task) else None,
        figures.errors_figure(report["open_loop"]),
        figures.calibration_figure(report["calibration"]),
        figures.latents_figure(report["latents"]) if "latents" in report else None,
    )
    for name, figure in zip(FIGURES, drawn, strict=True):
        if figure is not None:
            with replacing(folder / name, "dream") as file:
                save_figure(figure, file, "png")
        elif is_marked(folder / name, "dream"):
            with writing(folder / name):
                (folder / name).unlink()  # it would be taken for a part of this dream
                mark_of(folder / name).unlink()
    milliseconds = 400 if len(episode.real) <= 50 else 100
    save_gif(figures.animation(pictures, episode), folder / "dream.gif", milliseconds, "dream")
    write_json(folder / "dream.json", report, "dream")
