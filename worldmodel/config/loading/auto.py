"""Writes out `auto`'s choices in a plan: for each variant, and for each point of a sweep that changes them."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import product
from typing import Any

from worldmodel.config import trees
from worldmodel.config.loading.choice import TaskFacts, choose
from worldmodel.config.loading.layers import Variant, at_sweep_point, expanded, is_auto
from worldmodel.config.options.agents import AutoOptions
from worldmodel.config.options.parsing import Parsed, idle_paths, parse
from worldmodel.config.options.plug_ins import stored_name
from worldmodel.config.options.schema import Config
from worldmodel.config.tasks import is_of_the_task
from worldmodel.config.trees import Tree
from worldmodel.errors import InputError

# The options that a choice depends on, besides `steps`.
_READ = (
    *("env", "dataset", "offline_updates", "agent.memory", "agent.effort", "agent.model.kind", "agent.learner.kind"),
    *("agent.window_length", "agent.learner.real_n_step"),
    *("loop.num_envs", "loop.steps_per_iter", "loop.learning_starts", "loop.devices_per_run", "machine"),
)
_OWN = {"agent.memory", "agent.effort"}  # which the agent that is written out does not have
OFFLINE_UPDATES = 4000
_NORMALIZE = "agent.model.normalize_data"


@dataclass
class Auto:
    """Makes the choices of one plan. Each is {"options": ..., "why": ...}, under a text that names what it read."""

    facts_of: Callable[[Config], TaskFacts]
    earlier: dict[str, Tree] = field(default_factory=dict)  # a resumed run keeps its own, whatever its steps are now
    choices: dict[str, Tree] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)  # for the user
    needs_scaling: Callable[[Config], bool] | None = None  # only a new training asks a task

    def resolved(self, variant: Variant) -> list[Variant]:
        """The variant with its agent written out. Points of its sweep that get different agents become variants."""
        if not is_auto(variant.raw) or any(key in variant.sweep for key in ("agent", "agent.kind")):
            return self._by_kind(variant)
        deciding = {key: values for key, values in variant.sweep.items() if _is_read(key)}
        settings = [dict(zip(deciding, values, strict=True)) for values in product(*deciding.values())]
        if any(_parsed(at_sweep_point(variant.raw, setting)).invalid for setting in settings):
            return [_unchosen(variant)]
        choices = [self._choice(variant, setting) for setting in settings]
        if not deciding.keys() & _OWN and all(each["options"] == choices[0]["options"] for each in choices):
            return [self._written_out(variant, choices[0])]
        return [self._written_out(_at(variant, x), choice) for x, choice in zip(settings, choices, strict=True)]

    def scaled(self, variant: Variant) -> Variant:
        """The variant with `normalize_data` written in, if its model would otherwise learn in the task's raw units."""
        if self.needs_scaling is None or not _would_learn_raw_units(variant, self.needs_scaling):
            return variant
        return replace(variant, raw=trees.merge(trees.nest(_NORMALIZE, True), variant.raw))

    def _by_kind(self, variant: Variant) -> list[Variant]:
        """A sweep over kinds of agent is left alone, unless `auto` is among them."""
        for key in filter(variant.sweep.__contains__, ("agent", "agent.kind")):
            if any(is_auto(at_sweep_point(variant.raw, {key: value})) for value in variant.sweep[key]):
                return [each for value in variant.sweep[key] for each in self.resolved(_at(variant, {key: value}))]
        return [variant]

    def _choice(self, variant: Variant, setting: Tree) -> Tree:
        raw = at_sweep_point(trees.without(variant.raw, *_swept_switch(variant)), setting)
        read = {path: trees.get(raw, path) for path in (*_READ, "agent.imagine")}
        # A stored run's keys must stay as they are.
        read = {path: x for path, x in read.items() if x is not None or path not in ("agent.effort", "machine")}
        key = json.dumps([variant.label, setting, read], default=stored_name, sort_keys=True)
        self.choices[key] = self.earlier.get(key) or choose(_parsed(raw).config, raw, self.facts_of)
        return self.choices[key]

    def _written_out(self, variant: Variant, choice: Tree) -> Variant:
        self.lines.append("auto" + f" ({variant.label})" * bool(variant.label) + f": {choice['why']}")
        own = trees.without(variant.raw, "agent.kind", *_OWN, *_swept_switch(variant))
        raw = trees.merge(choice["options"], own)
        return replace(variant, raw=trees.without(raw, *(path for path in idle_paths(raw) if not trees.has(own, path))))


def _would_learn_raw_units(variant: Variant, needs_scaling: Callable[[Config], bool]) -> bool:
    """Pixels, and what has a Bernoulli or a symlog loss by name, need no scales."""
    if trees.has(variant.raw, _NORMALIZE) or _NORMALIZE in variant.sweep:
        return False
    sweep = {key: x for key, x in variant.sweep.items() if _is_read(key) or key.endswith(("encoder", "obs_loss"))}
    drafts = expanded([replace(variant, raw=trees.merge(variant.raw, trees.nest(_NORMALIZE, True)), sweep=sweep)])
    points = [parse(draft.raw) for draft in drafts]
    if any(point.invalid for point in points):
        return False
    for config in (point.config for point in points if _NORMALIZE not in point.idle):
        model = getattr(config.agent, "used_model", None) or getattr(config.agent, "model", None)
        if not (model and getattr(model, "is_scalable", False)) or getattr(model, "encoder", None) == "image":
            continue
        if model.value_at("obs_loss") in (None, "gaussian"):
            with contextlib.suppress(InputError):  # which is reported later, with all other problems
                if needs_scaling(config):
                    return True
    return False


def _swept_switch(variant: Variant) -> list[str]:
    """A sweep overrules `imagine`, so the value beside it must not take the model away from every point."""
    return ["agent.imagine"] * ("agent.imagine" in variant.sweep)


def _is_read(key: str) -> bool:
    return any(f"{key}.".startswith(f"{path}.") or path.startswith(f"{key}.") for path in (*_READ, "steps"))


def _at(variant: Variant, setting: Tree) -> Variant:
    """One point of some of the sweep's keys, as a variant. Reports still tell its method from its task."""
    parts = {
        key: f"{key.rpartition('.')[2]}={x if isinstance(x, str) else json.dumps(x, default=stored_name)}"
        for key, x in setting.items()
    }
    raw, sweep = at_sweep_point(variant.raw, setting), {k: x for k, x in variant.sweep.items() if k not in setting}
    method = [
        trees.get(raw, "report.method", variant.label),
        *(x for k, x in parts.items() if not is_of_the_task(k, raw)),
    ]
    report = {"method": ", ".join(filter(None, method)) or None}
    if of_task := [part for key, part in parts.items() if is_of_the_task(key, raw)]:
        report["task"] = ", ".join(filter(None, [trees.get(raw, "report.task"), *of_task]))
    label = ", ".join(filter(None, [variant.label, *parts.values()]))
    return Variant(label, trees.merge(raw, {"report": report}), variant.own, sweep)


def _parsed(raw: Tree) -> Parsed:
    """What the choice reads, checked. The rest is checked once the choice has been made."""
    typed = trees.get(raw, "agent")
    misspelt = [f"agent.{key}" for key in typed or () if key not in AutoOptions.model_fields]
    read = [trees.nest(path, trees.get(raw, path)) for path in (*_READ, "steps", *misspelt) if trees.has(raw, path)]
    return parse(trees.without(reduce(trees.merge, read, _lengths(raw)), "loop.learning_starts"))


def _lengths(raw: Tree) -> Tree:
    is_machine = trees.get(raw, "machine") is not None
    lengths: Tree = {"num_seeds": 1} if is_machine else {}
    if trees.get(raw, "dataset") is None:
        return lengths
    return (
        lengths | {"offline_updates": OFFLINE_UPDATES} | ({} if is_machine or trees.get(raw, "env") else {"steps": 0})
    )


def _unchosen(variant: Variant) -> Variant:
    """It will be refused, with all its problems but those of the parts whose kind was still to be chosen."""
    parts = [part for part in ("agent.model", "agent.learner") if not trees.has(variant.raw, f"{part}.kind")]
    sweep = {key: x for key, x in variant.sweep.items() if _is_read(key) or not key.startswith(tuple(parts))}
    base = _lengths(variant.raw) | {"agent": {"kind": "auto"}}
    return replace(variant, raw=trees.merge(base, trees.without(variant.raw, *parts)), sweep=sweep)


def without_a_task(_: Any) -> TaskFacts:
    raise InputError("agent.kind: auto chooses when training starts; a run's config.json holds what it chose")
