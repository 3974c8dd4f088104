"""The host's side of training one wave: it wakes between blocks to evaluate, save and show progress."""

import signal
import time
from dataclasses import dataclass, field

import numpy as np

from worldmodel.results.record import Record
from worldmodel.run.checkpoints import Checkpoints
from worldmodel.run.hosts import from_every_host, refusing_together
from worldmodel.run.observers import Evaluation, Observer
from worldmodel.run.output import Output
from worldmodel.run.progress import Progress
from worldmodel.run.signals import StopRequest
from worldmodel.run.wave import Wave

BLOCK_SECONDS = 1.0  # long enough to hide the host's work, short enough to answer a signal
CHECKPOINT_SECONDS = 600


@dataclass
class Driver:
    wave: Wave
    columns: list[int]
    record: Record
    progress: Progress
    stop: StopRequest
    observers: list[Observer]
    output: Output | None
    checkpoints: Checkpoints | None
    seconds: float = 0.0  # that the wave has trained, over all its starts
    _block: int = field(default=1, init=False)

    def run(self) -> bool:
        """Train until the end or a request to stop, and say whether the end was reached."""
        wave, schedule = self.wave, self.wave.schedule
        self._config = wave.program.loop.setup.config
        self._counted_at = self._saved_at = time.monotonic()
        self._saved_iteration = wave.iteration
        if wave.iteration == 0:
            self._evaluate()
        stopping, _ = self._agree()
        while not self._finished() and not stopping:
            self._train_block()
            if wave.iteration == schedule.iterations or schedule.evaluation_is_due(wave.iteration):
                self._evaluate()
            if self.output and schedule.is_due(wave.iteration, self.output.paper_params_every):
                self.output.take_params(wave, self.columns)
                self.output.write_paper_params()
            stopping, saving = self._agree()
            if saving:
                self._save()
        self._save()
        if self.output:
            self.output.take_params(wave, self.columns)
        return self._finished()

    def _agree(self) -> tuple[bool, bool]:
        """Whether to stop, and whether to save. Where processes train together, all follow any one of them."""
        stops, saves, blocks = from_every_host(bool(self.stop), self._checkpoint_is_due(), self._block).T
        self._block = int(blocks.min())
        return stops.any(), saves.any()

    def _finished(self) -> bool:
        return self.wave.iteration >= self.wave.schedule.iterations or bool(self.record.diverged[self.columns].all())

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
        record.diverged[self.columns] |= ~metrics.pop("finite") | ~np.isfinite(metrics.get("score", 0))
        metrics.setdefault("score", np.full(wave.size, np.nan))  # there is none without an environment
        metrics["replay_rows"] = np.full(wave.size, schedule.rows_at(wave.iteration))
        if self._config.population:
            metrics["steps_per_member"] = np.full(
                wave.size, schedule.steps_at(wave.iteration) / self._config.population.size
            )
        diverged, steps = record.diverged[self.columns], schedule.steps_at(wave.iteration)
        metrics = {name: np.where(diverged, np.nan, values.astype(float).T).T for name, values in metrics.items()}
        clocks = {"steps": steps, "updates": schedule.updates_at(wave.iteration), "seconds": self._count_seconds()}
        metrics = {name: np.full(wave.size, float(value)) for name, value in clocks.items()} | metrics
        row = {name: values[None] for name, values in metrics.items()}
        record.append(self.columns, row)

        self.progress.scored(np.nan if diverged.all() else metrics["score"][~diverged].mean())
        if self.output:
            self.output.evaluated(wave, self.columns, row)
        evaluation = Evaluation(wave, self.columns, steps, metrics)
        for observer in self.observers:
            try:
                observer.evaluated(evaluation)
            except KeyboardInterrupt:  # raised by a callback, to stop early
                self.stop.signal = signal.SIGINT

    def _count_seconds(self) -> float:
        now = time.monotonic()
        self.seconds += now - self._counted_at
        self.record.meta["training_seconds"] += now - self._counted_at
        self._counted_at = now
        return self.seconds

    def _checkpoint_is_due(self) -> bool:
        every = self._config.checkpoint.every
        if every is None:
            return time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
        return self.wave.schedule.is_due(self.wave.iteration, every)

    def _save(self) -> None:
        if self.checkpoints and self.wave.iteration > self._saved_iteration:
            table, diverged = self.record.table(self.columns), self.record.diverged[self.columns]
            with refusing_together():
                self.checkpoints.save(self.wave, table, diverged, self._count_seconds())
            self._saved_at, self._saved_iteration = time.monotonic(), self.wave.iteration
