"""Keeping the run folder up to date while an experiment trains."""

import time
from collections.abc import Callable
from typing import Any

from worldmodel.config.plan import Plan
from worldmodel.results.files import write_pickle, write_text, writing
from worldmodel.results.folder import RunFolder
from worldmodel.results.loading import stored_params
from worldmodel.results.paper import to_paper_params, to_paper_results
from worldmodel.results.record import Record, Table, json_lines
from worldmodel.run.wave import Wave

# A file that takes longer than this to write is rewritten only so often that it costs this share of the time.
CHEAP_SECONDS, WRITING_SHARE = 0.05, 0.02


class _Throttle:
    def __init__(self) -> None:
        self._not_before = 0.0

    def __call__(self, write: Callable[[], None]) -> None:
        started = time.monotonic()
        if started >= self._not_before:
            write()
            seconds = time.monotonic() - started
            self._not_before = started + (seconds / WRITING_SHARE if seconds > CHEAP_SECONDS else 0)


class Output:
    def __init__(self, folder: RunFolder, plan: Plan, record: Record) -> None:
        self.folder = folder
        self.plan = plan
        self.record = record
        self.params: list[Any] = [None] * len(record.runs)
        flat = plan.flat or {}
        self._writes_paper_params = bool(flat.get("save_params"))
        self.paper_params_every = int(flat.get("save_frequency", 10_000)) if self._writes_paper_params else None
        self._results_throttle, self._params_throttle = _Throttle(), _Throttle()

    def begin(self, waves: list[list[int]]) -> None:
        """The log of metrics is written afresh, without what a resumed run is about to repeat."""
        write_text(self.folder.metrics, "".join(json_lines(wave, self.record.table(wave)) for wave in waves))

    def evaluated(self, wave: Wave, columns: list[int], row: Table) -> None:
        with writing(self.folder.metrics), self.folder.metrics.open("a", encoding="utf-8") as file:
            file.write(json_lines(columns, row))
        if wave.program.loop.setup.config.eval.keep_params:
            for column, params in zip(columns, wave.params(), strict=True):
                write_pickle(self.folder.snapshot(column, int(row["steps"][0, 0])), stored_params([params]))

        def write_params() -> None:
            self.take_params(wave, columns)
            write_pickle(self.folder.params, stored_params(self.params))

        self._params_throttle(write_params)
        self._results_throttle(self._write_results)

    def take_params(self, wave: Wave, columns: list[int]) -> None:
        for column, params in zip(columns, wave.params(), strict=True):
            self.params[column] = params

    def write_paper_params(self) -> None:
        if self._writes_paper_params:
            write_pickle(self.folder.paper_params, to_paper_params([p for p in self.params if p is not None]))

    def finish(self) -> None:
        from worldmodel.analysis.plots import plot_progress  # slow to import, and not needed until now

        write_pickle(self.folder.params, stored_params(self.params))
        self.write_paper_params()
        try:
            plot_progress(self.record.results(), self.folder.curve)
        finally:
            self._write_results()  # last, as it is what says that the run has finished

    def _write_results(self) -> None:
        results = self.record.results()
        if self.plan.flat is not None:
            write_pickle(self.folder.paper_results, to_paper_results(results))
        write_pickle(self.folder.results, results)
