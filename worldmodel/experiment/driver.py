"""The host's side of training one wave: it wakes between blocks to evaluate, save and show progress."""

import signal
import time
from dataclasses import dataclass, field
from typing import ClassVar

import jax
import numpy as np

from worldmodel.experiment.checkpoints import Checkpoints
from worldmodel.experiment.observers import Evaluation, Observer, Progress
from worldmodel.experiment.output import Output
from worldmodel.experiment.wave import Wave
from worldmodel.loop.evaluation import cut_warning
from worldmodel.loop.metrics import FAULTS
from worldmodel.results.record import Record
from worldmodel.runtime.hosts import from_every_host, refusing_together
from worldmodel.runtime.signals import StopRequest

BLOCK_SECONDS = 1.0  # long enough to hide the host's work, short enough to answer a signal


@dataclass
class Driver:
    wave: Wave
    run_ids: list[int]
    record: Record
    progress: Progress
    stop: StopRequest
    observers: list[Observer]
    output: Output | None
    checkpoints: Checkpoints | None
    seconds: float = 0.0  # that the wave has trained, over all its starts
    _block: int = field(default=1, init=False)
    checkpoint_seconds: ClassVar[float] = 600

    def __post_init__(self) -> None:
        self._config = self.wave.setup.config
        self._counted_at = self._saved_at = time.monotonic()
        self._saved_position = self._position()

    def run(self) -> bool:
        """Train until the end or a request to stop, and say whether the end was reached.

        When an environment, a callback or a write fails, the work so far is saved before the error goes on.
        """
        try:
            self._train()
        except BaseException as error:
            if self._saves_after(error):
                self._keep()
            raise
        self._keep()
        return self._finished()

    def _train(self) -> None:
        wave, schedule = self.wave, self.wave.schedule
        if self._evaluation_is_owed():
            self._evaluate()
        stopping, _ = self._agree()
        while not self._finished() and not stopping:
            self._train_block()
            if self._evaluation_is_owed():
                self._evaluate()
            if self.output and schedule.is_due(wave.iteration, self.output.paper_params_every):
                self.output.take_params(wave, self.run_ids)
                self.output.write_paper_params()
            stopping, saving = self._agree()
            if saving:
                self._save()

    def _keep(self) -> None:
        if self.output:
            self.output.take_params(self.wave, self.run_ids)
        self._save()

    def _evaluation_is_owed(self) -> bool:
        """Whether one is due and not yet recorded, as after resuming from an environment that failed in it."""
        schedule, now = self.wave.schedule, self.wave.iteration
        if not (now == schedule.iterations or schedule.evaluation_is_due(now)):
            return False
        return self.record.last_evaluation(self.run_ids[0]) != (schedule.steps_at(now), schedule.updates_at(now))

    def _saves_after(self, error: BaseException) -> bool:
        """A second Ctrl-C does not wait for a save, unless it may be the answer to a hung Python environment.

        Several processes can only save together, and the others may not have met the error.
        """
        in_a_hurry = isinstance(error, KeyboardInterrupt) and not self.wave.setup.uses_host
        return self.wave.is_whole and jax.process_count() == 1 and not in_a_hurry

    def _agree(self) -> tuple[bool, bool]:
        """Whether to stop, and whether to save. Where processes train together, all follow any one of them."""
        stops, saves, blocks = from_every_host(bool(self.stop), self._checkpoint_is_due(), self._block).T
        self._block = int(blocks.min())
        return stops.any(), saves.any()

    def _finished(self) -> bool:
        return self.wave.iteration >= self.wave.schedule.iterations or bool(self.record.diverged[self.run_ids].all())

    def _train_block(self) -> None:
        wave, schedule, start, started = self.wave, self.wave.schedule, self.wave.iteration, time.monotonic()
        periods = self._config.checkpoint.every, self.output and self.output.paper_params_every
        phase_end, stops = schedule.phase_at(start)[1], [schedule.next_due(start, every) for every in periods if every]
        wave.advance(min(start + self._block, schedule.next_evaluation(start), *stops))
        done = wave.iteration - start
        pace = done / max(time.monotonic() - started, 1e-6)
        # The next phase may be far slower, so its pace is found afresh.
        self._block = 1 if wave.iteration == phase_end else max(int(min(pace * BLOCK_SECONDS, 8 * self._block, 1e9)), 1)
        self.progress.advance(schedule.work_at(wave.iteration) - schedule.work_at(start))

    def _evaluate(self) -> None:
        wave, schedule, record = self.wave, self.wave.schedule, self.record
        # An extra evaluation at the end leaves the averages alone, in case the run is extended later.
        metrics = wave.measure(clear=schedule.evaluation_is_due(wave.iteration))
        metrics = wave.setup.without_unflagged(metrics)
        self._note_problems(metrics.pop("finite"), metrics.pop("fault"), metrics)
        metrics["score"] = self._score(metrics)
        metrics["replay_rows"] = np.full(wave.size, schedule.rows_at(wave.iteration))
        if self._config.population:
            metrics["steps_per_member"] = np.full(
                wave.size, schedule.steps_at(wave.iteration) / self._config.population.size
            )
        diverged, steps = record.diverged[self.run_ids], schedule.steps_at(wave.iteration)
        metrics = {name: np.where(diverged, np.nan, values.astype(float).T).T for name, values in metrics.items()}
        clocks = {"steps": steps, "updates": wave.updates, "seconds": self._count_seconds()}
        metrics = {name: np.full(wave.size, float(value)) for name, value in clocks.items()} | metrics
        row = {name: values[None] for name, values in metrics.items()}
        record.append(self.run_ids, row)

        if wave.setup.has_environment or np.isfinite(metrics["score"]).any():
            self.progress.scored(np.nan if diverged.all() else metrics["score"][~diverged].mean())
        if self.output:
            self.output.evaluated(wave, self.run_ids, row)
        evaluation = Evaluation(wave, self.run_ids, steps, metrics)
        for observer in self.observers:
            try:
                observer.evaluated(evaluation)
            except KeyboardInterrupt:  # raised by a callback, to stop early
                self.stop.signal = signal.SIGINT

    def _score(self, metrics: dict[str, np.ndarray]) -> np.ndarray:
        return metrics.get("score", np.full(self.wave.size, np.nan))  # there is none without an environment

    def _position(self) -> tuple[int, ...]:
        return (self.wave.iteration,)

    def _note_problems(self, finite: np.ndarray, fault: np.ndarray, metrics: dict[str, np.ndarray]) -> None:
        """Mark the runs that have diverged, and say so where the environment is the cause or episodes were cut."""
        setup, record = self.wave.setup, self.record
        healthy, unscored = ~record.diverged[self.run_ids], ~np.isfinite(metrics.get("score", 0))
        causes = [(setup.task, FAULTS[code - 1]) for code in np.unique(fault[healthy & (fault > 0)])]
        if not causes and not self._config.population and (healthy & finite & unscored).any():
            causes = [(setup.eval_task, "a reward or an observation")]
        for task, what in causes:
            record.warn("env_failures", f"the environment {task.name} returned {what} that is NaN or infinite")
        if (healthy & (metrics.get("cut_episodes", 0) > 0)).any():
            record.warn("warnings", cut_warning(setup))
        record.diverged[self.run_ids] |= ~finite | unscored

    def _count_seconds(self) -> float:
        now = time.monotonic()
        self.seconds += now - self._counted_at
        self.record.meta["training_seconds"] += now - self._counted_at
        self._counted_at = now
        return self.seconds

    def _checkpoint_is_due(self) -> bool:
        every = self._config.checkpoint.every
        if every is None:
            return time.monotonic() - self._saved_at > self.checkpoint_seconds
        return self.wave.schedule.is_due(self.wave.iteration, every)

    def _save(self) -> None:
        if self.checkpoints and self._position() > self._saved_position:
            table, diverged = self.record.table(self.run_ids), self.record.diverged[self.run_ids]
            with refusing_together():
                self.checkpoints.save(self.wave, table, diverged, self._count_seconds())
            if self.checkpoints.keep:
                self.record.meta["checkpointed"] = sorted({*self.record.meta["checkpointed"], self.checkpoints.number})
            self._saved_at, self._saved_position = time.monotonic(), self._position()
