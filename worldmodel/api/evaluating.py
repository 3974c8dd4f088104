"""`eval`: a stored run on fresh episodes; or if it has no environment, its model on a file."""

import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from worldmodel.agents.contract import AgentState
from worldmodel.errors import InputError
from worldmodel.loop.acting import Player
from worldmodel.loop.build import Setup
from worldmodel.loop.evaluation import check_evaluation_fits, cut_warning, evaluate
from worldmodel.models.contract import is_learned
from worldmodel.results.outputs import check_output
from worldmodel.runtime.cache import keep_compilations
from worldmodel.runtime.devices import free_device_memory
from worldmodel.runtime.host_memory import in_words
from worldmodel.runtime.signals import guarded
from worldmodel.trained.forecasting.held_out import errors_on_file
from worldmodel.trained.overrides import Use
from worldmodel.trained.policy import Policy
from worldmodel.trained.stored import PathLike, StoredRun, require_environment
from worldmodel.trained.video import save_video

_OF_SCORES = ("eval.episodes", "eval.max_steps", "eval.step_cap", "eval.reference_scores", "dataset.sparse_reward")
_EVAL = Use("this evaluation", plays="eval.env", reads=_OF_SCORES)


def evaluate_run(
    path: PathLike,
    *,
    run: int | None = None,
    member: int | None = None,
    episodes: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    seed: int | None = None,
    at: int | None = None,
    video: PathLike | None = None,
    plug_ins: Iterable[Any] = (),
    trust_code: bool = False,
    overwrite: bool = False,
) -> dict[str, list[Any]]:
    """Play stored parameters on fresh episodes, as in `evaluate_run("runs/quickstart", episodes=100)["score"]`.

    Args:
        path: The run folder.
        run: The number of the one run to play. By default all are.
        member: One member of a population. By default, their mean is given, and each one's `member_score`.
        episodes: How many each run plays, in place of `eval.episodes`.
        overrides: Options to change, by dotted name, such as `{"env.sticky_actions": 0.1}`.
        seed: Draws other episodes.
        at: Takes the snapshot that `eval.keep_params` made at that many steps.
        video: A GIF file to write, of the first run.
        plug_ins: The classes that training was given as objects.
        trust_code: Allows importing the modules that the stored config names.
        overwrite: Allows replacing another program's file at `video`.

    Returns:
        Each metric, with a value for each run. A run with no environment gives its forecasts' errors, as `fit` does.
    """
    if video is not None:
        check_output(Path(video).expanduser(), (".gif",), "eval", overwrite)
    changes = dict(overrides or {}) | ({} if episodes is None else {"eval.episodes": episodes})
    keep_compilations()
    stored = StoredRun(path, changes, trust_code, at, plug_ins, _EVAL, {} if seed is None else {"seed": seed})
    run_ids = range(len(stored.results["runs"])) if run is None else [run]
    policies = {run_id: stored.policy(run_id, member) for run_id in run_ids}  # any refusal precedes the first step
    compiled: dict[int, Any] = {}
    rows = []
    for run_id, policy in policies.items():
        setup, description = policy.setup, stored.results["runs"][run_id]
        if not setup.has_environment and is_learned(setup.agent.model) and video is None:
            rows.append({"run": run_id} | errors_on_file(stored, policy))
            continue
        require_environment(setup)
        check_evaluation_fits(setup, jax.local_devices()[:1])
        policy = stored.tried(run_id, member)
        setup = policy.setup
        key = Player.key(description["seed"] if seed is None else seed, description["index"])
        if id(setup) not in compiled:
            compiled[id(setup)] = _compiled_evaluation(setup, policy.state(), key)
        with guarded(setup.eval_task):
            scores = _scores(compiled[id(setup)], policy, key, member is None)
        scores = setup.without_unflagged(scores)
        if scores.get("cut_episodes", 0) > 0:
            warnings.warn(cut_warning(setup), stacklevel=2)
        if description["status"] == "diverged" and at is None:
            scores = dict.fromkeys(scores, float("nan"))
        rows.append({"run": run_id, "episodes": setup.config.eval.episodes} | scores)
        if video is not None and run_id == run_ids[0]:
            save_video(Player(setup, setup.eval_task), policy.state(), key, Path(video).expanduser(), "eval")
    return {name: [row.get(name, float("nan")) for row in rows] for name in dict.fromkeys(k for r in rows for k in r)}


def _compiled_evaluation(setup: Setup, agent: AgentState, key: jax.Array) -> Any:
    devices = jax.local_devices()[:1]
    check_evaluation_fits(setup, devices)
    if setup.eval_task.on_host:
        return lambda agent, key: evaluate(setup, jax.device_put(agent), key)
    compiled = jax.jit(partial(evaluate, setup)).lower(agent, key).compile()
    usage: Any = compiled.memory_analysis()
    if (needed := usage.temp_size_in_bytes) > (free := free_device_memory(devices)):
        raise InputError(
            f"this evaluation needs {in_words(needed)} of memory, and {in_words(free)} is free; lower --episodes"
        )
    return compiled


def _scores(play: Any, policy: Policy, key: jax.Array, all_members: bool) -> dict[str, Any]:
    population = policy.setup.config.population
    if not (population and all_members):
        return {name: float(value) for name, value in play(policy.state(), key).items()}
    played = [play(policy.state(member=member), key) for member in range(population.size)]
    scores = {name: np.ma.masked_invalid([float(each[name]) for each in played]) for name in played[0]}
    means = {name: float(np.ma.filled(values.mean(), np.nan)) for name, values in scores.items()}
    return means | {"member_score": scores["score"].tolist()}
