"""Training from Python."""

import os
import signal
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from worldmodel.config.loading.flat import is_flat
from worldmodel.config.loading.sources import ConfigLike, find
from worldmodel.experiment.experiment import Experiment
from worldmodel.experiment.observers import OnEval
from worldmodel.experiment.training import Training, edition_for
from worldmodel.results.folder import RunFolder
from worldmodel.results.record import Results
from worldmodel.runtime.signals import EXIT_STOPPED, catching_stop_signals, impatiently


def train(
    config: ConfigLike,
    output: str | os.PathLike[str] | None = None,
    *,
    env: Any = None,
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
    """Train `config` (a dict, a path or a preset's name) and return its results.

    Without `output` nothing is written. `env` is an environment or its factory, and takes the place of the
    config's. `on_eval(steps, metrics, policy)` follows each evaluation. `overrides` are `--set`'s dotted keys.

    Ctrl-C returns the results so far, with `meta["finished"]` false. SIGTERM and SIGUSR1 ask the process
    to end, so after the checkpoint they exit with status 75.
    """
    changes = dict(overrides or {}) | ({} if seed is None else {"seed": seed})
    if env is not None:
        changes = _replacing_environment(config, env) | changes
    with catching_stop_signals() as stop:
        folder = None if output is None else RunFolder(output)
        with impatiently():
            edition = edition_for(folder, resume, config, changes)
            experiment = Experiment(config, changes, only, shard, devices, edition=edition)
        results = Training(experiment, folder, stop, on_eval).run(resume, overwrite, progress)
    if stop.signal not in (None, signal.SIGINT):
        sys.exit(EXIT_STOPPED)
    return results


def _replacing_environment(config: ConfigLike, env: Any) -> dict[str, Any]:
    return {"environment": env, "env_config": None} if is_flat(find(config).raw) else {"env.name": env}
