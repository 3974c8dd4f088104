"""Using a stored run: its policies, and playing them again."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from environments.spaces.spaces import Spaces
from worldmodel.agents.building import hyper_of
from worldmodel.agents.contract import AgentState
from worldmodel.config import trees
from worldmodel.config.loading.plan import make_plan
from worldmodel.config.options.parsing import without_idle
from worldmodel.config.options.plug_ins import Trust, untrusted
from worldmodel.config.options.schema import Config
from worldmodel.config.trees import Tree
from worldmodel.errors import InputError, blaming_file
from worldmodel.loop.build import Setup, build, check_order, program_key
from worldmodel.loop.tasks import Tasks
from worldmodel.models.extra_losses import EXTRA
from worldmodel.models.masks import MASK_MODEL
from worldmodel.results.folder import RunFolder
from worldmodel.results.loading import load_beside_params, load_params
from worldmodel.results.record import run_options
from worldmodel.runtime.devices import set_up_devices
from worldmodel.runtime.user_code import code_checksums, edited_code
from worldmodel.trained.overrides import Use, refuse_idle_overrides
from worldmodel.trained.policy import Actor, Policy, best_member

PathLike = str | os.PathLike[str]
_ONLY_FOR_TRAINING = ("init_from", f"agent.model.{EXTRA}", "dataset.action_low", "dataset.action_high")


class StoredRun:
    def __init__(
        self,
        path: PathLike,
        overrides: Mapping[str, Any] | None = None,
        trust_code: bool = False,
        at: int | None = None,
        plug_ins: Iterable[Any] = (),
        use: Use | None = None,
        own_changes: Mapping[str, Any] | None = None,
    ) -> None:
        """The user's `overrides` must each have an effect on the `use`. `own_changes` are a command's, and need not."""
        self.folder = RunFolder.holding(path)
        self.results = load_beside_params(self.folder)
        if not self.folder.params.is_file():
            raise InputError(f"{path} has no params.pkl; give a run folder (after `merge`, for shards)")
        self._overrides, self._own_changes, self._use = dict(overrides or {}), dict(own_changes or {}), use
        self._trust_code, self._plug_ins = trust_code, list(plug_ins)
        self.trust = Trust(trust_code, [*self._plug_ins, *(value for _, value in trees.leaves(self._overrides))])
        self._at = at
        self._params = load_params(self.folder.params) if at is None else []
        self._actors: dict[str, Actor] = {}
        self._tasks: dict[str, Tasks] = {}  # each actor's
        self._configs: dict[str, Config] = {}
        self._checked: set[int] = set()  # the ids of the configs on which the overrides are known to have an effect
        set_up_devices()

    @property
    def has_new_dataset(self) -> bool:
        """Whether the caller named a file, which is then one to test on."""
        return any(trees.has(trees.nest(*item), "dataset.path") for item in self._overrides.items())

    @property
    def begun_from(self) -> RunFolder | None:
        """The run whose parameters this one began with, such as the fit that a policy was learned in."""
        path = trees.get(self.results["config"], "init_from.run")
        return RunFolder.holding(path) if path else None

    def of_folder(self, folder: RunFolder) -> "StoredRun":
        """Another run, opened as this one was."""
        plug_ins, use = self._plug_ins, self._use
        return StoredRun(folder.path, self._overrides, self._trust_code, self._at, plug_ins, use, self._own_changes)

    def policy(self, run: int, member: int | None = None) -> Policy:
        """One run's policy. Of a population it is `member`, or else the one with the best last score.

        Its Python environment is neither reset nor stepped.
        """
        runs = self.results["runs"]
        if not 0 <= run < len(runs):
            raise InputError(f"--run {run}: the runs of {self.folder.path} are numbered 0 to {len(runs) - 1}")
        config, params = self._config(runs[run]), self._params_of(run)
        params = trees.without(params, EXTRA)  # only training needs them
        swapped = trees.get(run_options(self.results["config"], runs[run]), "agent.model.kind") == "observation"
        if swapped and config.value_at("agent.model.kind") in ("perfect", "replay"):
            params["model"] = {}  # the learner read plain observations, as it will now
        key = program_key(config)
        if key not in self._actors:
            self._actors[key] = Actor(self._built(runs[run], config, key).member)
            if edited := edited_code(self.results["meta"], code_checksums([config])):
                warnings.warn(f"the code of {', '.join(edited)} was edited since this run began", stacklevel=2)
        actor, hyper, size = self._actors[key], hyper_of(config), config.population and config.population.size
        if member is not None and not 0 <= member < (size or 0):
            raise InputError(
                f"--member {member}: " + (f"the members are 0 to {size - 1}" if size else "this run has no population")
            )
        members = (size,) if size else ()
        expected = jax.eval_shape(actor.setup.agent.init, jax.random.key(0), hyper).params
        params = params if MASK_MODEL in expected else trees.without(params, MASK_MODEL)
        shapes = jax.tree.map(lambda x: members + x.shape, expected), jax.tree.map(np.shape, params)
        if changed := trees.changed_paths(*shapes):
            raise InputError(f"the stored parameters do not fit this set-up, first at {changed[0]}")
        if self._use and id(config) not in self._checked:
            setup = replace(actor.setup, config=config)  # an actor is shared by configs that differ in traced options
            refuse_idle_overrides(self._use, self._overrides, setup, partial(self._config_under, runs[run]))
            self._checked.add(id(config))
        hyper = jax.tree.map(lambda x: np.broadcast_to(x, members), hyper)
        chosen = {run: self._best_member(run) if member is None else member} if size else {}
        return Policy(actor, {run: AgentState(params, hyper, None)}, chosen)

    def tried(self, run: int, member: int | None = None) -> Policy:
        """The policy, for playing. Call it when nothing else can be refused, as it steps a Python environment."""
        self.policy(run, member)
        key = program_key(self._config(self.results["runs"][run]))
        if self._tasks[key].try_out():
            del self._actors[key]
        return self.policy(run, member)

    def _built(self, run: Tree, config: Config, key: str) -> Setup:
        meta, options = self.results["meta"], run_options(self.results["config"], run)
        dataset = meta.get("datasets", {}).get(str(trees.get(options, "dataset.path")), {})
        task: Tree = next((each for each in meta.get("tasks", []) if each["env"] == options.get("env")), {})
        with blaming_file(self.folder.results):
            of_data, of_task = (Spaces.from_json(x["spaces"]) if x.get("spaces") else None for x in (dataset, task))
        if key not in self._tasks:
            known = of_task if options.get("env") else of_data
            # Without a record of the masks that it was given, only a step would show them.
            mask = known.masks.example if known and known.masks and not known.masks.place else None
            self._tasks[key] = Tasks(holding_back=known is not None, known_mask=mask)
        setup = build(config, self._tasks[key], reads_data=False, data_spaces=of_data)
        if of_task:
            _check_frames(setup.task.spaces, of_task)
            check_order("env", setup.task.spaces, of_task)
        return setup

    def _best_member(self, run: int) -> int:
        metrics = self.results["metrics"]
        steps = metrics["steps"][:, run]
        rows = np.flatnonzero(np.isfinite(steps) if self._at is None else steps == self._at)
        return best_member(metrics["member_score"][rows[-1], run]) if "member_score" in metrics and len(rows) else 0

    def _config(self, run: Tree) -> Config:
        identity = json.dumps([run["variant"], run["sweep"]])
        if identity not in self._configs:
            config = self._config_under(run, self._overrides)
            self._refuse_untrusted_code(config)
            self._configs[identity] = config
        return self._configs[identity]

    def _config_under(self, run: Tree, overrides: Mapping[str, Any]) -> Config:
        options = trees.without(run_options(self.results["config"], run), "extends", "variants", *_ONLY_FOR_TRAINING)
        with self.trust.applied():
            options = without_idle(options)  # those of other points of its sweep
        return make_plan(options, {**overrides, **self._own_changes}, trust=self.trust).points[0].config

    def _refuse_untrusted_code(self, config: Config) -> None:
        """What the caller names is trusted; what comes from the file, by whatever key, is not."""
        for path in (f"{section}.{key}" for section in ("env", "eval.env") for key in ("name", "randomize")):
            name = trees.get(config.as_dict(), path)
            if isinstance(name, str) and ":" in name and name != self._overrides.get(path) and not self._trust_code:
                raise InputError(untrusted(name))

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


def _check_frames(spaces: Spaces, learned: Spaces) -> None:
    found, known = (each.frames.count if each.frames else 1 for each in (spaces, learned))
    if found != known:
        raise InputError(
            f"env: it stacks {found} frames, but the agent learned on {known}; set env.wrap.frame_stack to that"
        )


def require_policy(setup: Setup, path: PathLike) -> None:
    if not setup.config.agent.has_policy:
        raise InputError(f"{path} holds a model, and no policy; `worldmodel train --model {path}` learns one in it")


def require_finite(policy: Policy, run: int) -> None:
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(policy.params)):
        raise InputError(f"run {run} diverged; choose another with --run")


def require_environment(setup: Setup) -> None:
    if not setup.has_environment:
        raise InputError("this run learned from a dataset alone; name an environment with --set env.name=...")
