"""Laying an experiment out: runs that share a program form a group, and a group goes in waves that fit."""

import json
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import jax

from worldmodel.config import trees
from worldmodel.config.loading.auto import Auto
from worldmodel.config.loading.plan import Plan, Point, make_plan, storable
from worldmodel.config.loading.sources import ConfigLike
from worldmodel.errors import InputError
from worldmodel.experiment import budget
from worldmodel.experiment.budget import Group
from worldmodel.experiment.program import Program
from worldmodel.experiment.resume import Begun
from worldmodel.experiment.suitability import (
    unsuitable,
    warn_of_large_layers,
    warn_of_other_benchmarks,
    warn_of_raw_units,
)
from worldmodel.loop.build import Setup, build, program_key, with_trace_caches
from worldmodel.loop.drivers import CompiledLoop, PythonLoop, SplitLoop
from worldmodel.loop.machine import MachineLoop
from worldmodel.loop.reuse import stored_parts
from worldmodel.loop.tasks import Tasks
from worldmodel.runtime.cache import TraceCache
from worldmodel.runtime.devices import free_device_memory, set_up_devices, tree_bytes
from worldmodel.runtime.host_memory import free_host_memory, in_words
from worldmodel.runtime.hosts import check_all_agree, from_every_host, refusing_together
from worldmodel.runtime.signals import impatiently


def loop_for(setup: Setup) -> CompiledLoop:
    if setup.config.machine:
        return MachineLoop(setup)
    if setup.task.on_host:
        return PythonLoop(setup)
    return SplitLoop(setup) if SplitLoop.suits(setup) else CompiledLoop(setup)


class Experiment:
    """A config, checked against its environments and this machine. Nothing is compiled, written or stepped yet."""

    def __init__(
        self,
        config: ConfigLike,
        overrides: Mapping[str, Any] | None = None,
        only: Iterable[int] | None = None,
        shard: tuple[int, int] | None = None,
        devices: int | list[jax.Device] | None = None,
        runs_here: bool = True,
        is_a_command: bool = False,
        begun: Begun | None = None,
    ) -> None:
        """Where it `is_a_command`, no other code has run, so more of earlier launches' traces can be reused.

        A run that is resumed says how it has `begun`.
        """
        self._runs_here = runs_here  # false where it is only checked, for a cluster's nodes
        self.devices = devices if isinstance(devices, list) else set_up_devices(devices)
        self.shard = shard
        self._begun = begun
        self._make_plan = partial(
            make_plan, config, overrides, self._build_all, defaults=begun.defaults if begun else None
        )
        self._only = None if only is None else list(only)
        self._is_a_command = is_a_command
        self._programs: dict[int, Program] = {}
        self._tasks = Tasks(holding_back=True)
        self._lay_out()

    def try_environments(self) -> bool:
        """Reset and step each Python environment, once nothing else can be refused. True if the plan was made anew."""
        if not self._tasks.holding_back or not any(setup.uses_host for setup in self.setups):
            return False
        with refusing_together(), impatiently():
            is_news = self._tasks.try_out()
        if is_news := bool(from_every_host(is_news).any()):
            self._lay_out()
        else:
            with refusing_together():
                if problems := [problem for setup in self.setups for problem in self._unsuitable(setup)]:
                    raise InputError(*problems)
        return is_news

    def _planned(self) -> Plan:
        self._setups: dict[str, Setup] = {}
        self._keys: dict[int, str] = {}
        if self._begun:
            self.auto = Auto(self._tasks.facts_of, self._begun.choices)
        else:
            self.auto = Auto(self._tasks.facts_of, needs_scaling=self._tasks.needs_scaling)
        try:
            return self._make_plan(auto=self.auto)
        except InputError:
            if not self._tasks.has_guessed or self._tasks.guesses_otherwise:
                raise
        self._tasks.guesses_otherwise = True  # the config may suit what the observations turn out to be
        self._tasks.start_again()
        return self._planned()

    def _lay_out(self) -> None:
        with refusing_together():
            self.plan = self._planned()
            self.runs = self.plan.runs(self._only, self.shard)
        for warning in self.plan.warnings:
            warnings.warn(warning, stacklevel=2)
        check_all_agree(json.dumps([self.plan.resolved, [run.index for run in self.runs]]), "their configs")
        run_ids: dict[str, list[int]] = {}
        for run_id, run in enumerate(self.runs):
            run_ids.setdefault(self._keys[id(run.point)], []).append(run_id)
        cache = TraceCache.of_this_installation()
        setups = {key: with_trace_caches(self._setups[key], cache, self._is_a_command) for key in run_ids}
        self.groups = [Group(loop_for(setups[key]), members) for key, members in run_ids.items()]
        for group in self.groups:
            warn_of_large_layers(group.loop.setup, group.loop.state_spec.agent.params)
        self._groups = {run_id: group for group in self.groups for run_id in group.run_ids}
        with refusing_together():
            specs = [self.group_of(run_id).loop.setup.loaded_spec for run_id in range(len(self.runs))]
            self.stored_parts = stored_parts(self.runs, specs)

    @property
    def setups(self) -> list[Setup]:
        """Every set-up of the config, including those whose runs another shard trains."""
        return list(self._setups.values())

    def group_of(self, run_id: int) -> Group:
        return self._groups[run_id]

    def waves(self) -> list[list[int]]:
        """The ids of the runs that train together, in order; or an error that says what to lower."""
        with refusing_together():
            room = budget.for_states(self.groups, self.devices)
        waves = []
        for group in self.groups:
            fitting = int(from_every_host(int(min(room // sum(group.footprint), group.most_at_once))).min())
            at_once = max(len(self.devices) // group.devices_per_run, 1)
            turn = min(at_once, fitting)  # a wave is padded to a multiple of the runs that its devices take at once
            count = math.ceil(len(group.run_ids) / (fitting // turn * turn))
            size = math.ceil(len(group.run_ids) / count / turn) * turn
            waves += [group.run_ids[start : start + size] for start in range(0, len(group.run_ids), size)]
        return waves

    def fitted_waves(self, compiling: Callable[[], None]) -> list[list[int]]:
        """As `waves`; but vmapped runs each need working memory too, which is known only after compiling."""
        waves = self.waves()
        for group in self.groups:
            while (program := self._first_program(group, waves)).width > 1:
                compiling()
                needed = program.size * sum(group.footprint) + program.scratch_bytes() * len(program.devices)
                if (share := budget.WAVE_SHARE * free_device_memory(program.devices) / needed) >= 1:
                    break
                group.most_at_once = max(int(share * program.width), 1) * len(program.devices)
                waves = self.waves()
            self._programs[id(group)] = program
        return waves

    def _first_program(self, group: Group, waves: list[list[int]]) -> Program:
        return self.program(group, next(len(wave) for wave in waves if self.group_of(wave[0]) is group))

    def program_for_wave(self, group: Group, runs: int) -> Program:
        """The one that `fitted_waves` or `compile_ahead` made, if either did."""
        return self._programs.pop(id(group), None) or self.program(group, runs)

    def compile_ahead(self, run_ids: list[int]) -> None:
        """Begin on a later wave's program while another wave trains, if there is room for both."""
        group = self.group_of(run_ids[0])
        is_dear = group.loop.offline and self.devices[0].platform != "cpu"  # as its dataset would be copied there now
        largest = max(len(each.run_ids) * sum(each.footprint) for each in self.groups)
        if not is_dear and jax.process_count() == 1 and largest + 2 * budget.COMPILER_BYTES < free_host_memory():
            self._programs.setdefault(id(group), self.program(group, len(run_ids))).begin_compiling()

    def check_waves(self, waves: list[list[int]]) -> None:
        """Refuse waves that were laid out with more memory than there is now."""
        budget.check_wave_fits(max(len(wave) * sum(self.group_of(wave[0]).footprint) for wave in waves), self.devices)

    def program(self, group: Group, runs: int) -> Program:
        """A CPU core takes its runs one at a time, which keeps them in its cache; an accelerator all at once."""
        if (split := group.devices_per_run) > 1:
            devices = jax.devices() if jax.process_count() > 1 else self.devices
            return Program(group.loop, devices[: split * min(runs, len(devices) // split)], 1)
        devices = self.devices[:runs]
        if devices[0].platform != "cpu":
            return Program(group.loop, devices, math.ceil(runs / len(devices)))
        # XLA rounds differently on a single device, so a lone run is padded with a copy.
        from_a_batch = len(group.run_ids) == 1 < len(self.plan.runs())
        if from_a_batch and 2 * sum(group.footprint) < budget.CPU_SHARE * free_host_memory():
            devices = self.devices[:2]
        return Program(group.loop, devices, 1)

    def check_fits(self, program: Program, runs: int) -> None:
        """Refuse runs that do not fit with their working memory, which is known only after compiling."""
        states = runs * program.replicas_per_run * tree_bytes(program.loop.state_spec)
        budget.check_training_fits(states, program.scratch_bytes() * len(program.devices), program.devices)

    def describe(self) -> str:
        """Parameter counts and expected memory."""
        waves, lines = self.waves(), []
        for group in self.groups:
            params, footprint = group.loop.state_spec.agent.params, group.footprint
            counts = {name: sum(math.prod(x.shape) for x in jax.tree.leaves(part)) for name, part in params.items()}
            sizes = [len(wave) for wave in waves if self.group_of(wave[0]) is group]
            lines += [
                f"{self._name_of(group)}: {len(group.run_ids)} runs",
                "  parameters: " + ", ".join(f"{name} {count:,}" for name, count in counts.items()),
                f"  memory per run: {in_words(sum(footprint))} "
                f"(replay {in_words(footprint.replay)}, agent {in_words(footprint.agent)})",
                f"  memory at once: {in_words(sum(footprint) * sizes[0])}"
                + (f", in each of {len(sizes)} waves" if len(sizes) > 1 else ""),
            ]
            if group.loop.offline:
                lines.append(f"  dataset: {in_words(tree_bytes(group.loop.offline))}, held once for all runs")
        if any(setup.task.is_untried for setup in self.setups):
            lines.append("no Python environment was reset or stepped, so this rests on their spaces alone")
        free = in_words(free_device_memory(self.devices))
        return "\n".join([*lines, f"{len(self.devices)} {self.devices[0].platform} devices, {free} free"])

    def _name_of(self, group: Group) -> str:
        """The group's variants, and the swept values that all of its runs share."""
        points = [self.runs[run_id].point for run_id in group.run_ids]
        shared = trees.common([storable(point.sweep) for point in points])
        variants = " + ".join(dict.fromkeys(point.variant or self.plan.name for point in points))
        return ", ".join([variants, *(f"{key}={value}" for key, value in shared.items())])

    def _build_all(self, points: list[Point]) -> list[str]:
        problems: dict[str, tuple[str, ...]] = {}
        for point in points:
            key = self._keys[id(point)] = program_key(point.config)
            if point.config.machine and (point.config.env or not self._runs_here):
                problems[key] = ("machine: learns in one run, on this computer; use `worldmodel train`, or a Trainer",)
            elif key not in self._setups and key not in problems:
                try:
                    setup = self._setups[key] = build(point.config, tasks=self._tasks)
                    warn_of_other_benchmarks(setup)
                    warn_of_raw_units(setup)
                    problems[key] = self._unsuitable(setup)
                except InputError as error:
                    problems[key] = error.problems
        splits = sorted({point.config.loop.devices_per_run for point in points if self._runs_here})
        return [problem for found in (*problems.values(), *map(self._split_problems, splits)) for problem in found]

    def _unsuitable(self, setup: Setup) -> tuple[str, ...]:
        """Only a new run is checked, as that takes steps of its environment."""
        return () if self._begun else unsuitable(setup)

    def _split_problems(self, split: int) -> list[str]:
        if jax.process_count() > 1 and (
            split != jax.device_count() or split != len(self.devices) * jax.process_count()
        ):
            return [
                f"loop.devices_per_run: the {jax.process_count()} processes share every run, so it must be all their "
                f"{jax.device_count()} devices, equally many in each, not {split}; "
                "to share runs out instead, use --shard"
            ]
        if jax.process_count() == 1 and split > len(self.devices):
            return [f"loop.devices_per_run: is {split}, but there are only {len(self.devices)} devices; see --devices"]
        return []
