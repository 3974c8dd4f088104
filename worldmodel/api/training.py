"""Training from Python."""

import os
import signal
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from worldmodel.config.loading.sources import ConfigLike, replacing_environment
from worldmodel.errors import InputError
from worldmodel.experiment.experiment import Experiment
from worldmodel.experiment.observers import OnEval
from worldmodel.experiment.training import Training, as_begun
from worldmodel.results.fitted import policy_config
from worldmodel.results.folder import RunFolder
from worldmodel.results.record import Results
from worldmodel.runtime.signals import EXIT_STOPPED, catching_stop_signals, impatiently


def train(
    config: ConfigLike | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    env: Any = None,
    model: str | os.PathLike[str] | None = None,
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
    config's; given alone, it is learned by the `auto` agent. `on_eval(steps, metrics, policy)` follows each
    evaluation. `overrides` are `--set`'s dotted keys. `model`, in place of a config, is a run that `fit` made, in
    which a policy is to be learned.

    Ctrl-C returns the results so far, with `meta["finished"]` false. SIGTERM and SIGUSR1 ask the process
    to end, so after the checkpoint they exit with status 75.
    """
    if model is not None and config is not None:
        raise InputError("model takes the place of a config; change its options with overrides")
    config = policy_config(model) if model is not None else {} if config is None else config
    changes = dict(overrides or {}) | ({} if seed is None else {"seed": seed})
    if env is not None:
        changes = replacing_environment(config, env) | changes
    with catching_stop_signals() as stop:
        folder = None if output is None else RunFolder(output)
        with impatiently():
            begun = as_begun(folder, resume, config, changes)
            experiment = Experiment(config, changes, only, shard, devices, begun=begun)
        results = Training(experiment, folder, stop, on_eval).run(resume, overwrite, progress)
    if stop.signal not in (None, signal.SIGINT):
        sys.exit(EXIT_STOPPED)
    return results
