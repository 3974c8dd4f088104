"""What follows training as it goes: its progress on stderr, the user's callback, videos, TensorBoard and wandb."""

import hashlib
import io
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
from tqdm import tqdm

from worldmodel.agents.contract import AgentState
from worldmodel.config.options.schema import Config, LogOptions
from worldmodel.errors import InputError, require_extra
from worldmodel.experiment.experiment import Experiment
from worldmodel.experiment.wave import Wave
from worldmodel.loop.acting import Player
from worldmodel.results.folder import RunFolder
from worldmodel.results.record import Record
from worldmodel.trained.policy import Actor, Policy, best_member, of_member
from worldmodel.trained.video import save_video

LOG_SECONDS = 10
_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} steps, {rate_noinv_fmt}, {remaining} left{postfix}"
OnEval = Callable[[int, dict[str, np.ndarray], Policy], Any]


class Progress:
    """Steps are those of one run, summed over the waves that go one after another."""

    def __init__(self, total: int, done: int, enabled: bool) -> None:
        live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._logs = enabled and not live
        self._logged_at = 0.0
        self._bar = tqdm(
            total=total,
            initial=done,
            file=sys.stderr if enabled and live else _Nowhere(),
            bar_format="{desc}",
            desc="compiling",
            unit=" steps",
            unit_scale=True,
            dynamic_ncols=live,
            mininterval=0.2,
            miniters=1,
        )

    def compiling(self) -> None:
        self._bar.bar_format = "{desc}"
        self._bar.set_description_str("compiling...")
        self._log(force=True)

    def training(self, label: str) -> None:
        self._bar.bar_format = _FORMAT.replace("|{bar}|", "") if self._logs else _FORMAT
        self._logged_at = time.monotonic()
        self._bar.unpause()  # the rate leaves out compiling
        self._bar.set_description_str(label)

    def advance(self, steps: int) -> None:
        self._bar.update(steps)
        self._log()

    def scored(self, score: float) -> None:
        self._bar.set_postfix_str(f"score {score:.4g}", refresh=False)

    def close(self) -> None:
        self._log(force=self._bar.bar_format != "{desc}")
        self._bar.close()

    def _log(self, force: bool = False) -> None:
        if self._logs and (force or time.monotonic() - self._logged_at > LOG_SECONDS):
            self._logged_at = time.monotonic()
            print(self._bar, file=sys.stderr, flush=True)


class _Nowhere(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


@dataclass
class Evaluation:
    wave: Wave
    run_ids: list[int]
    steps: int
    metrics: dict[str, np.ndarray]  # each [len(run_ids)]

    @property
    def position(self) -> int:
        """The offline updates plus the steps, which unlike the steps alone grows in every phase."""
        return self.wave.schedule.work_at(self.wave.iteration)

    def best_members(self) -> dict[int, int]:
        """Each run's best member, by run id; empty without a population."""
        scores = self.metrics.get("member_score", ())
        return {run_id: best_member(row) for run_id, row in zip(self.run_ids, scores, strict=False)}

    @cached_property
    def agents(self) -> dict[int, AgentState]:
        """A copy of each run's agent, by run id. Later training does not change it."""
        states = self.wave.on_host(lambda state: state.agent._replace(training=None))
        return dict(zip(self.run_ids, states, strict=True))


class Observer:
    def evaluated(self, evaluation: Evaluation) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """The wave has ended."""


class Callback(Observer):
    def __init__(self, on_eval: OnEval, actor: Actor, total_runs: int) -> None:
        self._on_eval = on_eval
        self._actor = actor
        self._total_runs = total_runs

    def evaluated(self, evaluation: Evaluation) -> None:
        """A metric is a whole row of the results, [R], with NaN for the runs of other waves."""
        metrics = {name: np.full((self._total_runs, *x.shape[1:]), np.nan) for name, x in evaluation.metrics.items()}
        for name, values in evaluation.metrics.items():
            metrics[name][evaluation.run_ids] = values
        self._on_eval(evaluation.steps, metrics, Policy(self._actor, evaluation.agents, evaluation.best_members()))


class Videos(Observer):
    """One GIF of the first run of each set-up, at the first evaluation in each period."""

    def __init__(self, experiment: Experiment, folder: RunFolder, run_ids: list[int]) -> None:
        setup = experiment.group_of(run_ids[0]).loop.setup
        runs = experiment.runs
        self._runs = {c: runs[c] for c in run_ids if c == 0 or runs[c].point is not runs[c - 1].point}
        self._player = Player(setup.member, setup.eval_task)
        self._folder = folder

    def evaluated(self, evaluation: Evaluation) -> None:
        setup, steps = self._player.setup, evaluation.steps
        period, every = setup.config.eval.video_every or 1, setup.config.eval.every
        last_due = (steps - setup.schedule.iteration_steps) // every * every
        previous = setup.schedule.steps_at(setup.schedule.iterations_for(last_due))
        if steps == 0 or steps // period > previous // period:
            for run_id, run in self._runs.items():
                key = self._player.key(run.point.config.seed, run.index)
                agent = of_member(evaluation.agents[run_id], evaluation.best_members().get(run_id))
                save_video(self._player, agent, key, self._folder.video(run_id, steps))


def check_sinks(options: LogOptions, has_folder: bool) -> None:
    for extra, module in (("tensorboard", "tensorboardX"), ("wandb", "wandb")):
        if getattr(options, extra):
            if not has_folder:
                raise InputError(f"log.{extra}: needs an output folder")
            require_extra(module, extra, f"log.{extra}")


def make_sinks(config: Config, folder: RunFolder, record: Record, home: RunFolder | None = None) -> list[Observer]:
    """`home` is where the run will end up, if it is written as a replacement."""
    sinks: list[Observer] = [_TensorBoard(folder)] if config.log.tensorboard else []
    if config.log.wandb:
        sinks.append(_WeightsAndBiases(config, home or folder, record))
    return sinks


def _finite_values(evaluation: Evaluation) -> Iterator[tuple[int, str, float]]:
    for name, values in evaluation.metrics.items():
        for (run, *member), value in np.ndenumerate(values):
            if name != "steps" and math.isfinite(value):
                yield evaluation.run_ids[run], "/".join(map(str, (name, *member))), float(value)


class _Sink(Observer):
    """A log elsewhere. If it fails, there is one warning, and training goes on."""

    name: str
    _has_failed = False

    def evaluated(self, evaluation: Evaluation) -> None:
        if not self._has_failed:
            with self._surviving():
                self._write(evaluation)

    def _write(self, evaluation: Evaluation) -> None:
        raise NotImplementedError

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._has_failed = True
            warnings.warn(f"{self.name} failed, and training goes on without it: {error}", stacklevel=2)


class _TensorBoard(_Sink):
    """A folder of events per run, so that TensorBoard overlays the runs."""

    name = "TensorBoard"

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def _write(self, evaluation: Evaluation) -> None:
        # Not SummaryWriter: a failed write ends its thread, and its queue then blocks training for ever.
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter, register_writer_factory

        def appending(url: str) -> IO[bytes]:  # for each event, so that thousands of runs hold no descriptors
            return Path(url.removeprefix("append:")).open("ab")

        register_writer_factory("append", SimpleNamespace(open=appending))
        events = {run_id: Event(step=evaluation.position, wall_time=time.time()) for run_id in evaluation.run_ids}
        for run_id, name, value in _finite_values(evaluation):
            events[run_id].summary.value.add(tag=name, simple_value=value)
        for run_id, event in events.items():
            path = self._folder.tensorboard / f"run-{run_id}" / "events.out.tfevents.worldmodel"
            path.parent.mkdir(parents=True, exist_ok=True)
            with closing(RecordWriter(f"append:{path}")) as writer:
                writer.write(event.SerializeToString())


class _WeightsAndBiases(_Sink):
    """One W&B run per wave, with each metric's mean and its value in every run."""

    name = "Weights & Biases"

    def __init__(self, config: Config, folder: RunFolder, record: Record) -> None:
        self._options: Any = config.log.wandb
        self._folder = folder
        self._record = record
        self._run: Any = None

    def _write(self, evaluation: Evaluation) -> None:
        self._run = self._run or self._start(evaluation.run_ids)
        values = {f"run-{run_id}/{name}": value for run_id, name, value in _finite_values(evaluation)}
        means = {name: float(x.mean()) for name, x in evaluation.metrics.items()}
        self._run.log(values | means | {"steps": evaluation.position})

    def close(self) -> None:
        if self._run is not None:
            with self._surviving():
                self._run.finish()

    def _start(self, run_ids: list[int]) -> Any:
        import wandb

        name = self._folder.path.absolute().name
        identity = f"{self._folder.path.absolute()} {self._record.meta['started']} {run_ids[0]}"
        run = wandb.init(
            project=self._options.project,
            entity=self._options.entity,
            group=name,
            name=f"{name} from run {run_ids[0]}" if run_ids[0] else name,
            id=hashlib.sha256(identity.encode()).hexdigest()[:16],  # a resumed run goes on in the same one
            resume="allow",
            dir=self._folder.path,
            config=self._record.config | {"runs": [self._record.runs[run_id] for run_id in run_ids]},
            reinit="create_new",
            settings=wandb.Settings(silent=True, console="off"),
        )
        run.define_metric("*", step_metric="steps")
        return run
