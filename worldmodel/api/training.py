"""Training from Python, and checking an environment beforehand."""

import os
import signal
import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from environments.checker import CheckReport, check_behaviour
from worldmodel.config.loading.plan import is_of_a_machine, make_plan
from worldmodel.config.loading.sources import ConfigLike, replacing_environment
from worldmodel.errors import InputError, as_input_errors
from worldmodel.experiment.experiment import Experiment
from worldmodel.experiment.observers import OnEval
from worldmodel.experiment.training import Training, as_begun
from worldmodel.loop.tasks import build_task
from worldmodel.results.fitted import policy_config
from worldmodel.results.folder import RunFolder
from worldmodel.results.record import Results
from worldmodel.runtime.devices import set_up_devices
from worldmodel.runtime.signals import EXIT_STOPPED, StopRequest, catching_stop_signals, impatiently


def train(
    config: ConfigLike | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    env: Any = None,
    model: str | os.PathLike[str] | None = None,
    cost: Callable[..., Any] | None = None,
    limits: Mapping[str, Any] | None = None,
    max_change: Mapping[str, float] | None = None,
    levels: Mapping[str, Any] | None = None,
    preview: int | None = None,
    one_machine: bool = False,
    on_eval: OnEval | None = None,
    resume: bool = False,
    overwrite: bool = False,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    only: Iterable[int] | None = None,
    shard: tuple[int, int] | None = None,
    devices: int | None = None,
    progress: bool = True,
) -> Results:
    """Train a config's runs, and return their results.

    Args:
        config: A dict, a path or a preset's name.
        output: The run folder. Without one, nothing is written.
        env: An environment or its factory, in place of the config's. Given alone, it is learned by `auto`.
        model: In place of a config, a run that `fit` made, in which a policy is to be learned.
        cost: With `model`, what the policy is to keep low: `cost(now, after)`, as `load_controller` takes it.
        limits: With `model`, as there.
        max_change: Likewise.
        levels: Likewise.
        preview: With `model`, how many coming rows of the inputs the policy sees. By default, none.
        one_machine: The Gymnasium environment stands for a real machine, so it is never copied or evaluated.
            With both `model` and `env`, it always does.
        on_eval: Called as `on_eval(steps, metrics, policy)` after each evaluation.
        resume: Go on from the checkpoints in `output`.
        overwrite: Replace the run in `output`, once the new one has finished.
        seed: In place of the config's.
        overrides: Options to change, by dotted path, as `--set` takes them.
        only: Train only the runs with these numbers.
        shard: (I, N), to train share I of N, counted from 0.
        devices: How many devices to use. By default, all.
        progress: Whether to show it.

    Ctrl-C returns the results so far, with `meta["finished"]` false. SIGTERM and SIGUSR1 ask the process
    to end, so after the checkpoint they exit with status 75.
    """
    if model is not None and config is not None:
        raise InputError("model takes the place of a config; change its options with overrides")
    is_online = model is not None and env is not None
    config = policy_config(model) if model is not None and not is_online else {} if config is None else config
    problem = {"cost": cost, "limits": limits, "max_change": max_change, "levels": levels, "preview": preview}
    changes = dict(overrides or {}) | ({} if seed is None else {"seed": seed})
    changes |= {f"dataset.{name}": value for name, value in problem.items() if value is not None}
    if env is not None:
        changes = replacing_environment(config, env) | changes
    changes = {"machine": {}} | changes if one_machine or is_online else changes
    with catching_stop_signals() as stop:
        folder = None if output is None else RunFolder(output)
        if is_of_a_machine(config, changes):
            from worldmodel.machine.training import train_on_machine  # SciPy and pandas are slow to import

            results = train_on_machine(config, changes, folder, stop, model, resume, (only, shard), on_eval, progress)
        else:
            with impatiently():
                begun = as_begun(folder, resume, config, changes)
                experiment = Experiment(config, changes, only, shard, devices, begun=begun)
            results = Training(experiment, folder, stop, on_eval).run(resume, overwrite, progress)
    _exit_if_asked(stop)
    return results


def train_side_by_side(jobs: list[tuple[ConfigLike, RunFolder]], progress: bool) -> list[Results]:
    """Configs of one run each, into new folders, on a device each as far as there are any."""
    devices = set_up_devices()
    with catching_stop_signals() as stop, ThreadPoolExecutor(len(devices)) as threads:
        pending = []
        try:
            for number, (config, folder) in enumerate(jobs):
                with impatiently():
                    experiment = Experiment(config, devices=[devices[number % len(devices)]])
                is_shown = progress and number % len(devices) == 0  # two bars would overwrite each other
                pending.append(threads.submit(Training(experiment, folder, stop).run, progress=is_shown))
            for each in as_completed(pending):
                each.result()  # which raises the first failure at once
        except BaseException:
            stop.signal = stop.signal or signal.SIGINT  # so that the others end too
            raise
    _exit_if_asked(stop)
    return [each.result() for each in pending]


def _exit_if_asked(stop: StopRequest) -> None:
    if stop.signal not in (None, signal.SIGINT):
        sys.exit(EXIT_STOPPED)


def check_env(env: Any, options: Mapping[str, Any] | None = None) -> CheckReport:
    """Play an environment at random, and describe it; or raise `InputError` if it breaks the contract.

    Args:
        env: Its name, its factory, or the object.
        options: Those of a config's `env`.
    """
    section = {**(options or {}), "name": env}
    config = make_plan({"env": section, "agent": {"kind": "model_based"}}).points[0].config
    set_up_devices()
    checked: Any = config.env
    with as_input_errors():
        return check_behaviour(lambda: build_task(checked))
