"""How much memory each group of runs takes, how much they may, and what to lower when they do not fit."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from worldmodel.config.loading.plan import MAX_RUNS
from worldmodel.errors import InputError
from worldmodel.loop.drivers import CompiledLoop
from worldmodel.loop.evaluation import check_evaluation_fits
from worldmodel.loop.loop import RunState
from worldmodel.runtime.devices import copy_bytes, free_device_memory, tree_bytes
from worldmodel.runtime.host_memory import free_host_memory, in_words


class Footprint(NamedTuple):
    """Bytes of one run."""

    replay: int
    agent: int  # parameters, optimiser state and target networks
    environments: int

    @staticmethod
    def of(state: RunState) -> "Footprint":
        return Footprint(tree_bytes(state.replay), tree_bytes(state.agent), tree_bytes((state.episodes, state.carry)))

    def advice(self) -> str:
        options = ("loop.buffer_size", "the networks' hidden_units or the latents' size", "loop.num_envs")
        return f"lower {options[self.index(max(self))]}"


@dataclass
class Group:
    loop: CompiledLoop
    run_ids: list[int]  # their places in the results
    most_at_once: int = 2 * MAX_RUNS  # lowered where their working memory does not fit

    @property
    def devices_per_run(self) -> int:
        return self.loop.setup.config.loop.devices_per_run

    @property
    def footprint(self) -> Footprint:
        """The memory that one run takes in this process."""
        replicas = self.devices_per_run // jax.process_count()
        replica = Footprint.of(self.loop.state_spec)
        replica = replica._replace(
            environments=replica.environments + self.loop.envs.size * copy_bytes(self.loop.setup.task)
        )
        return Footprint(*(replicas * size for size in replica))


# The share of free memory for the runs' states. On an accelerator, working memory grows with the runs too.
CPU_SHARE, ACCELERATOR_SHARE = 0.8, 0.5
COMPILER_BYTES = 1_500_000_000  # the most that any of our agents takes to compile
WAVE_SHARE = 0.9  # for states and working memory together; the allocator loses some between arrays
BYTES_PER_EVALUATION = 16 * 8 * 3  # about 16 metrics in float64, with room to grow


def for_states(groups: list[Group], devices: list[jax.Device]) -> float:
    """The bytes that the runs' states may take at once."""
    evaluating = max(check_evaluation_fits(group.loop.setup, devices, len(group.run_ids)) for group in groups)
    kept, free = sum(map(_kept_on_the_host, groups)), free_host_memory() - evaluating
    if kept > CPU_SHARE * free:
        _check_single_runs(groups, free)
        raise InputError(
            f"the results and parameters of {sum(len(group.run_ids) for group in groups):,} runs need "
            f"{in_words(kept)} of memory, and {in_words(free)} is free; "
            "lower num_seeds, raise eval.every, or use --shard"
        )
    on_cpu, free = devices[0].platform == "cpu", free_device_memory(devices)
    room = CPU_SHARE * free - kept - evaluating if on_cpu else ACCELERATOR_SHARE * free
    _check_single_runs(groups, room if on_cpu else room / len(devices))
    return room


def check_wave_fits(needed: int, devices: list[jax.Device]) -> None:
    if needed > (free := free_device_memory(devices)):
        raise InputError(f"resuming needs {in_words(needed)} of memory at once, and {in_words(free)} is free")


def check_compiling_fits(needed: int) -> None:
    if needed > (free := free_host_memory()):
        raise InputError(
            f"compiling needs at least {in_words(needed)} of memory, and {in_words(free)} is free; "
            "allow more, or choose an agent with fewer networks"
        )


def check_training_fits(states: int, scratch: int, devices: list[jax.Device]) -> None:
    if states + scratch > (free := free_device_memory(devices)):
        raise InputError(
            f"training needs {in_words(states + scratch)} of memory, {in_words(scratch)} of it for one update or "
            f"evaluation, and {in_words(free)} is free; lower agent.batch_size, agent.horizon or eval.episodes"
        )


def _kept_on_the_host(group: Group) -> int:
    """Every run's metrics, and its latest parameters."""
    config, schedule = group.loop.setup.config, group.loop.setup.schedule
    offline = config.offline_updates // (config.eval.every_updates or config.eval.every)
    evaluations = min(config.steps // config.eval.every + offline, schedule.iterations) + 2
    return len(group.run_ids) * (tree_bytes(group.loop.state_spec.agent.params) + evaluations * BYTES_PER_EVALUATION)


def _check_single_runs(groups: list[Group], room: float) -> None:
    for footprint in (group.footprint for group in groups):
        if sum(footprint) > room:
            raise InputError(
                f"one run needs {in_words(sum(footprint))} of memory (replay {in_words(footprint.replay)}, agent "
                f"{in_words(footprint.agent)}), and {in_words(max(room, 0))} can be used; {footprint.advice()}"
            )
