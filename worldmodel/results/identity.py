"""What makes two runs the same experiment. Resuming, merging and reports all compare this.

An identity is a set-up's options with every default filled in, its task's too, and the checksums of what it read.
"""

import math
from collections import ChainMap
from collections.abc import Iterable
from itertools import product
from typing import Any

from environments.contract import WINDOW_STEPS
from environments.names import match_name
from environments.options import whole_number
from environments.registry import BUILT_IN_DEFAULTS, CONTINUING, FAMILIES, HANDICAPS, OURS
from worldmodel.config import trees
from worldmodel.config.loading.plan import upgraded
from worldmodel.config.options.plug_ins import NO_CODE, Trust
from worldmodel.config.trees import Tree
from worldmodel.results.record import run_options, variant_options

# These say only which runs there are, and how they are stored.
BOOKKEEPING = ("seed", "num_seeds", "checkpoint", "log", "report")
CHECKSUMS = {"dataset.checksum": "dataset.path", "init_from.checksum": "init_from.run"}

_PAPERS_EPISODIC = ("ProcMaze", "OpenGrid")


class Identities:
    """Those of one stored config. Only training can ask a task for its defaults, so `meta["tasks"]` keeps them.

    A `.out` file or a bare config has none; what the `others` that it is compared with know of a task then serves.
    """

    def __init__(self, config: Tree, meta: Tree, others: Iterable[Tree] = (), trust: Trust = NO_CODE) -> None:
        self.config = upgraded(config, trust)
        self._meta = meta
        self._tasks = [task for each in (meta, *others) for task in each.get("tasks", [])]

    def of(self, run: Tree) -> Tree:
        """`run` names a variant and a point of its sweep."""
        options = run_options(self.config, run)
        facts = {}
        for section in ("env", "eval.env"):
            if written := trees.get(options, section):
                facts[section] = self._facts(written)
                filled = _filled(written, facts[section]["defaults"])
                options = trees.merge(trees.without(options, section), trees.nest(section, filled))
        if facts:
            options = _without_idle(options, facts.get("env", {}), facts.get("eval.env") or facts["env"])
        checksums = {
            "dataset.checksum": {path: each.get("checksum") for path, each in self._meta.get("datasets", {}).items()},
            "init_from.checksum": self._meta.get("init_from", {}),
        }
        for key, path in CHECKSUMS.items():
            if (checksum := checksums[key].get(str(trees.get(options, path)))) is not None:
                options = trees.merge(options, trees.nest(key, checksum))
        return options

    def _facts(self, section: Tree) -> Tree:
        name = section.get("name")
        namesakes = [task for task in self._tasks if task["env"].get("name") == name]
        if found := [task for task in namesakes if task["env"] == section] or namesakes[:1]:
            # An option that the task's code has gained since is taken to default to what it did before.
            return dict(ChainMap(*found)) | {"defaults": dict(ChainMap(*(task["defaults"] for task in found)))}
        if not isinstance(name, str) or name not in BUILT_IN_DEFAULTS:
            from_a_library = str(name).partition("/")[0].lower() in FAMILIES
            return {"defaults": {"episodic": True} if from_a_library else {}, "window": None}
        window = WINDOW_STEPS if name in (*CONTINUING, *_PAPERS_EPISODIC) else None
        return {"defaults": BUILT_IN_DEFAULTS[name] | {"episodic": name not in CONTINUING}, "window": window}


def set_ups(config: Tree) -> list[Tree]:
    """The variant and sweep point of each, in the order of their runs."""
    found = []
    for variant in config.get("variants", [None]):
        sweep = variant_options(config, variant).get("sweep", {})
        found += [{"variant": variant, "sweep": dict(zip(sweep, x, strict=True))} for x in product(*sweep.values())]
    return found


def changes(old: Identities, new: Identities) -> dict[str, tuple[Any, Any]]:
    """Both values of each option that differs in any set-up. A checksum that one of them lacks is no difference."""
    labels = [list(each.config.get("variants", [None])) for each in (old, new)]
    if labels[0] != labels[1]:
        return {"variants": (labels[0], labels[1])}
    for label in labels[0]:
        first, second = (list(variant_options(each.config, label).get("sweep", {}).items()) for each in (old, new))
        if first != second:
            return {"sweep": (dict(first), dict(second))}
    found: dict[str, tuple[Any, Any]] = {}
    for run in set_ups(new.config):
        before, after = (dict(trees.leaves(each.of(run))) for each in (old, new))
        for path in before | after:
            pair = before.get(path), after.get(path)
            if pair[0] != pair[1] and not (path in CHECKSUMS and None in pair):
                found.setdefault(path, pair)
    return {path: pair for path, pair in found.items() if CHECKSUMS.get(path) not in found}


def _filled(written: Tree, defaults: Tree) -> Tree:
    given = {match_name(key, defaults) or key: value for key, value in written.items()}
    given = trees.without(given, *(key for key in ("episodic", "max_episode_steps") if given.get(key) is None))
    ours = {key: given.pop(key) for key in OURS if key in given and key not in defaults}
    if "wrap" not in defaults and isinstance(given.get("wrap"), dict):
        ours |= given.pop("wrap")
    ours = {key: value for key, value in ours.items() if value and key != "workers"}  # which change nothing
    for key in filter(ours.__contains__, HANDICAPS):  # these are of the task, and the rest of the method
        given[f"wrap_{key}" if key in defaults | given else key] = ours.pop(key)
    given |= {"wrap": ours} if ours else {}
    return {key: whole_number(value) for key, value in (defaults | given).items()}


def _without_idle(options: Tree, training: Tree, scoring: Tree) -> Tree:
    """The options, less those that have no effect on these tasks."""
    if training.get("defaults", {}).get("episodic") is False:  # no row is ever terminal
        options = trees.without(options, "agent.model.terminal_mask")
    env = trees.get(options, "eval.env") or trees.get(options, "env")
    given = trees.get(options, "eval.max_steps"), env.get("max_episode_steps"), env.get("action_repeat")
    asked, limit, repeat = (x if isinstance(x, int) else None for x in given)  # a damaged file may hold anything
    episodic = env.get("episodic", True)
    decisions = limit and math.ceil(limit / (repeat or 1))
    own = decisions or scoring["window"] or (None if episodic else WINDOW_STEPS)
    if own:
        options = trees.without(options, "eval.step_cap")
    if asked and (asked == own or (episodic and decisions and asked > decisions)):
        options = trees.merge(options, {"eval": {"max_steps": None}})
    return options
