"""Using a stored run: its policies, and playing them again."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from worldmodel.agents.contract import AgentState
from worldmodel.config import trees
from worldmodel.config.layers import without_idle
from worldmodel.config.plan import make_plan
from worldmodel.config.schema import Config
from worldmodel.config.trees import Tree
from worldmodel.errors import InputError
from worldmodel.results.files import check_output_file
from worldmodel.results.folder import RunFolder
from worldmodel.results.loading import load, load_params
from worldmodel.results.record import run_options
from worldmodel.run.build import build, hyper_of, program_key
from worldmodel.run.devices import set_up_devices
from worldmodel.run.evaluation import evaluate
from worldmodel.run.playback import Player
from worldmodel.run.policy import Actor, Policy
from worldmodel.run.video import save_video

PathLike = str | os.PathLike[str]


class StoredRun:
    def __init__(
        self,
        path: PathLike,
        overrides: Mapping[str, Any] | None = None,
        trust_code: bool = False,
        at: int | None = None,
    ) -> None:
        path = Path(path)
        self.folder = RunFolder(path.parent if path.name in ("results.pkl", "params.pkl") else path)
        self.results = load(self.folder.path)
        if not self.folder.params.is_file():
            raise InputError(f"{path} has no params.pkl; give a run folder (after `merge`, for shards)")
        self._overrides = dict(overrides or {})
        self._trust_code = trust_code
        self._at = at
        self._params = load_params(self.folder.params) if at is None else []
        self._actors: dict[str, Actor] = {}
        self._configs: dict[str, Config] = {}
        set_up_devices()

    def policy(self, run: int) -> Policy:
        runs = self.results["runs"]
        if not 0 <= run < len(runs):
            raise InputError(f"--run {run}: the runs of {self.folder.path} are numbered 0 to {len(runs) - 1}")
        config, params = self._config(runs[run]), self._params_of(run)
        key = program_key(config)
        if key not in self._actors:
            self._actors[key] = Actor(build(config))
        actor, hyper = self._actors[key], hyper_of(config)
        expected = jax.eval_shape(actor.setup.agent.init, jax.random.key(0), hyper).params
        if changed := trees.changed_paths(*(jax.tree.map(np.shape, tree) for tree in (expected, params))):
            raise InputError(f"the stored parameters do not fit this set-up, first at {changed[0]}")
        return Policy(actor, {run: AgentState(params, hyper, None)})

    def _config(self, run: Tree) -> Config:
        identity = json.dumps([run["variant"], run["sweep"]])
        if identity not in self._configs:
            options = trees.without(run_options(self.results["config"], run), "extends", "variants")
            options = without_idle(options)  # those of other points of its sweep
            config = make_plan(options, self._overrides).points[0].config
            self._refuse_untrusted_code(config)
            self._configs[identity] = config
        return self._configs[identity]

    def _refuse_untrusted_code(self, config: Config) -> None:
        """What the caller names is trusted; what comes from the file, by whatever key, is not."""
        for path in (f"{section}.{key}" for section in ("env", "eval.env") for key in ("name", "randomize")):
            name = trees.get(config.as_dict(), path)
            if isinstance(name, str) and ":" in name and name != self._overrides.get(path) and not self._trust_code:
                raise InputError(f"this run would import {name}; pass --trust-code (trust_code=True) to allow it")

    def _params_of(self, run: int) -> Any:
        if self._at is None:
            params = self._params[run] if run < len(self._params) else None
            if params is None:
                raise InputError(f"run {run} of {self.folder.path} has not started yet")
            return params
        snapshot = self.folder.snapshot(run, self._at)
        if not snapshot.is_file():
            kept = sorted(int(path.stem) for path in snapshot.parent.glob("[0-9]*.pkl"))
            hint = f"there are some from {kept[0]} to {kept[-1]}" if kept else "train with eval.keep_params"
            raise InputError(f"run {run} has no snapshot at {self._at} steps; {hint}")
        return load_params(snapshot)[0]


def load_policy(
    path: PathLike, run: int = 0, *, env: Any = None, at: int | None = None, trust_code: bool = False
) -> Policy:
    """The policy of one column of the results; `at` takes the snapshot made at that many steps."""
    return StoredRun(path, {} if env is None else {"env.name": env}, trust_code, at).policy(run)


def evaluate_run(
    path: PathLike,
    *,
    run: int | None = None,
    episodes: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    seed: int | None = None,
    at: int | None = None,
    video: PathLike | None = None,
    trust_code: bool = False,
) -> dict[str, list[Any]]:
    """Play stored parameters on fresh episodes. Each entry has a value per run played, all by default."""
    if video is not None:
        check_output_file(Path(video), (".gif",))
    given = {"eval.episodes": episodes, "seed": seed}
    stored = StoredRun(path, {**(overrides or {}), **{k: v for k, v in given.items() if v is not None}}, trust_code, at)
    columns = range(len(stored.results["runs"])) if run is None else [run]
    compiled: dict[int, Any] = {}
    rows = []
    for column in columns:
        policy, description = stored.policy(column), stored.results["runs"][column]
        setup = policy.setup
        if id(setup) not in compiled:
            compiled[id(setup)] = jax.jit(lambda agent, key, setup=setup: evaluate(setup, agent, key))
        key = Player.key(description["seed"] if seed is None else seed, description["index"])
        scores = {name: float(value) for name, value in compiled[id(setup)](policy.state(), key).items()}
        if description["status"] == "diverged" and at is None:
            scores = dict.fromkeys(scores, float("nan"))
        rows.append({"run": column, "episodes": setup.config.eval.episodes} | scores)
        if video is not None and column == columns[0]:
            save_video(Player(setup, setup.eval_task), policy.state(), key, Path(video))
    return {name: [row.get(name, float("nan")) for row in rows] for name in dict.fromkeys(k for r in rows for k in r)}
