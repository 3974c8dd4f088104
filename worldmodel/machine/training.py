"""`train` with a Gymnasium environment that stands for one machine: a loop around a `Trainer`."""

import signal
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from environments.host.task import HostTask, only_one_copy
from worldmodel.config import trees
from worldmodel.config.loading.plan import storable
from worldmodel.config.loading.sources import ConfigLike
from worldmodel.config.options.parsing import parse
from worldmodel.errors import InputError
from worldmodel.experiment.observers import OnEval
from worldmodel.loop.tasks import build_task
from worldmodel.machine.configs import options_of
from worldmodel.machine.speaking import numbers_of
from worldmodel.machine.trainer import Trainer
from worldmodel.results.folder import RunFolder
from worldmodel.results.record import Results
from worldmodel.runtime.signals import EnvironmentAbandoned, EnvironmentFailure, StopRequest, guarded, impatiently


def train_on_machine(
    config: ConfigLike,
    overrides: Mapping[str, Any],
    folder: RunFolder | None,
    stop: StopRequest,
    start_from: Any,
    resume: bool,
    share: tuple[Any, ...],
    on_eval: OnEval | None = None,
    progress: bool = True,
) -> Results:
    """The environment is made once, and is reset only when an episode must begin."""
    options = options_of(config, overrides)
    if any(share):
        raise InputError("a machine has one run, which cannot be shared out; leave out --only, --shard and the like")
    if folder is None:
        raise InputError("a machine's steps are too dear to lose; give an output folder")
    if not resume and (folder.steps.exists() or folder.contents()):
        raise InputError(
            f"{folder.path} has a run, and a machine's is never replaced; pass --resume, or another --output"
        )
    env = trees.get(options, "env") or trees.get(options, "machine.env")
    with impatiently():
        task = _only_task(env)
    known = {"env": storable(env), "episode_steps": task.decisions_per_episode}
    known |= {"masks": True} if task.copy().env.has_wrapper_attr("action_masks") else {}
    options = trees.merge({"machine": known}, trees.without(options, "machine.env"))

    spaces = task.env.observation_space, task.env.action_space
    given = {"config": options, "start_from": start_from, "on_eval": on_eval, "progress": progress}
    with Trainer(folder.path, *spaces, **given) as trainer:
        try:
            _drive(trainer, task, stop)
        except KeyboardInterrupt:
            stop.signal = signal.SIGINT
        except EnvironmentAbandoned as error:
            warnings.warn(str(error), stacklevel=2)
        except EnvironmentFailure as error:
            raise EnvironmentFailure(f"{error}. Every step so far is saved, and --resume goes on") from error
    return trainer.close()


def _only_task(env: Any) -> HostTask:
    if env is None:
        raise InputError("machine: `train` needs an env that stands for it; for a loop of your own, use a Trainer")
    if (parsed := parse({"env": env})).problems():
        raise InputError(*parsed.problems())
    with only_one_copy():
        task = build_task(parsed.config.env, tries=False)
    if not isinstance(task, HostTask):
        raise InputError(f"machine: needs a Gymnasium environment, and {task.name} is a simulator in JAX")
    if task.frames or task.wrap.workers:
        raise InputError("machine: takes neither env.workers nor env.frame_stack")
    return task


def _drive(trainer: Trainer, task: HostTask, stop: StopRequest) -> None:
    copy, config, is_first = task.copy(), trainer.config, True
    assert config.machine

    def mask() -> Any:
        if (offered := copy.offered_mask()) is None or task.masks:  # the latter, in its observations
            return None
        if not config.machine.masks:
            raise InputError("the environment gives an action_mask; set machine.masks, and another --output")
        return offered

    while trainer.steps < config.steps and not stop:
        if is_first:
            with guarded(task):
                copy.reset(int(np.random.SeedSequence([config.seed, trainer.steps]).generate_state(1)[0]))
        ahead = copy.info.get("ahead") if config.dataset and config.dataset.preview else None
        numbers = numbers_of(task.actions, "the action", trainer.act(copy.given, ahead, action_mask=mask()))
        with guarded(task):
            seen = copy.step(np.asarray(task.actions.from_numbers(numbers[None])[0]))
        trainer.observe(copy.given, seen.reward, seen.terminated, seen.truncated, action_mask=mask())
        is_first = seen.terminated or seen.truncated
