"""Training an experiment from start to finish: its folder, its waves, and going on where it stopped."""

import contextlib

import jax

from worldmodel.config.plan import upgraded
from worldmodel.errors import InputError
from worldmodel.results.files import write_json
from worldmodel.results.folder import RunFolder
from worldmodel.results.loading import load, load_params
from worldmodel.results.record import Record, Results
from worldmodel.run import resume as resuming
from worldmodel.run.checkpoints import Checkpoint, Checkpoints
from worldmodel.run.driver import Driver
from worldmodel.run.experiment import Experiment
from worldmodel.run.hosts import check_all_agree, from_every_host, is_leader, refusing_together
from worldmodel.run.meta import meta_of
from worldmodel.run.observers import Callback, Observer, OnEval, Videos
from worldmodel.run.output import Output
from worldmodel.run.policy import Actor
from worldmodel.run.program import Program
from worldmodel.run.progress import Progress
from worldmodel.run.signals import StopRequest
from worldmodel.run.sinks import check_sinks, make_sinks
from worldmodel.run.wave import Wave


class Training:
    def __init__(
        self, experiment: Experiment, folder: RunFolder | None, stop: StopRequest, on_eval: OnEval | None = None
    ) -> None:
        self.experiment = experiment
        # Each further process keeps the checkpoints of its own lanes, on whatever disk it has.
        self.folder = folder = folder if is_leader() or not folder else folder.of_process(jax.process_index())
        self.stop = stop
        self.on_eval = on_eval
        plan = experiment.plan
        self.record = Record(plan.resolved, [run.description() for run in experiment.runs], meta_of(experiment))
        self.output = Output(folder, plan, self.record) if folder else None
        self.had_finished = False  # so that resuming found nothing to do
        self._is_flat = plan.flat is not None
        self._extended = False
        self._latest: dict[int, Checkpoint] = {}  # by wave

    def run(self, resume: bool = False, overwrite: bool = False, progress: bool = True) -> Results:
        """Nothing in the folder changes until the first program has compiled and is known to fit."""
        if resume and overwrite:
            raise InputError("choose one of --resume and --overwrite")
        self._check_options_have_a_folder(resume)
        if self.folder is None:
            return self._train(self.experiment.waves(), progress)
        with contextlib.ExitStack() as stack:
            with refusing_together():
                self._check_folder(self.folder, resume, overwrite)  # a refusal leaves not even a lock file
                stack.enter_context(self.folder.locked())
                self._check_folder(self.folder, resume, overwrite)
            check_all_agree(str(resume and self.folder.config.exists()), "whether they have a run to resume")
            if resume and self.folder.config.exists():
                return self._resume(self.folder, progress)
            return self._train(self.experiment.waves(), progress, clear=True)

    def _check_folder(self, folder: RunFolder, resume: bool, overwrite: bool) -> None:
        folder.check_writable(self._is_flat)
        for options in filter(None, (point.config.init_from for point in self.experiment.plan.points)):
            if RunFolder.holding(options.run).path.resolve() == folder.path.resolve():
                raise InputError(f"{folder.path} is what init_from reads; choose another --output")
        found = folder.contents(self._is_flat)
        if found and resume and not folder.config.exists():
            raise InputError(f"cannot resume: {found[0]} exists, but {folder.config} does not")
        if found and not resume and not overwrite:
            raise InputError(f"{found[0]} exists; choose another --output, or pass --resume or --overwrite")

    def _check_options_have_a_folder(self, resume: bool) -> None:
        if resume and self.folder is None:
            raise InputError("resume needs an output folder")
        for config in (group.loop.setup.config for group in self.experiment.groups):
            check_sinks(config.log, self.folder is not None)
            if self.folder is None and (config.eval.keep_params or config.eval.video_every):
                raise InputError("eval.keep_params and eval.video_every need an output folder")

    def _resume(self, folder: RunFolder, progress: bool) -> Results:
        stored: Results = {"meta": {}, "runs": self.record.runs}
        with contextlib.suppress(InputError):  # the checkpoints hold all that is needed
            stored = load(folder.path)
        with refusing_together():
            self._extended = resuming.check_same_experiment(folder, self.experiment.plan)
            waves = resuming.stored_waves(folder, self.record.runs)
            resuming.check_same_runs(folder, stored["runs"], self.record.runs)
            resuming.check_same_datasets(folder, stored["meta"], self.record.meta)
        check_all_agree(str((waves, stored["meta"].get("finished"))), "how far their folders say the run has come")
        keeps_results = waves is not None or stored["meta"].get("finished")
        edited = resuming.warn_of_edits(folder, stored["meta"], self.record.meta) if keeps_results else []
        if stored["meta"].get("finished"):
            if not self._extended and upgraded(stored["config"], self.experiment.plan.trust) == self.record.config:
                self.had_finished = True
                return stored
            if waves is None:
                raise InputError(f"cannot extend {folder.path}: it has no checkpoints; train again with --overwrite")
        if waves is None:
            return self._train(self.experiment.waves(), progress)

        self.experiment.check_waves(waves)
        for number, columns in enumerate(waves):
            checkpoints = self._checkpoints(number, columns)
            if checkpoints and (latest := checkpoints.latest()):
                loop = self.experiment.group_of(columns[0]).loop
                if edited:
                    next(latest.states(loop.state_spec))  # other shapes are refused now, not after compiling
                resuming.take_up(self.record, columns, loop.setup.schedule, latest)
                self._latest[number] = latest
        if 0 < len(self._latest) < len(waves):
            resuming.check_same_origin(folder, stored["meta"], self.record.meta)
        kept = ["started", "compile_seconds"]
        if self._latest:
            kept += ["init_from_checksum", "code"]
            self.record.meta["code_edited"] = sorted({*stored["meta"].get("code_edited", []), *edited})
        self.record.meta |= {key: stored["meta"][key] for key in kept if key in stored["meta"]}
        with contextlib.suppress(InputError):  # so that a stop loses none of the waves not yet reached
            if self.output and len(params := load_params(folder.params)) == len(self.record.runs):
                self.output.params = params
        return self._train(waves, progress)

    def _train(self, waves: list[list[int]], show_progress: bool, clear: bool = False) -> Results:
        schedules = [self.experiment.group_of(columns[0]).loop.setup.schedule for columns in waves]
        total = sum(schedule.work_at(schedule.iterations) for schedule in schedules)
        done = sum(schedules[number].work_at(latest.iteration) for number, latest in self._latest.items())
        program, finished = None, []
        with contextlib.closing(Progress(total, done, show_progress and is_leader())) as progress:
            for number, columns in enumerate(waves):
                group, latest = self.experiment.group_of(columns[0]), self._latest.get(number)
                if program is None or program.loop is not group.loop:
                    program = self.experiment.program(group, len(columns))
                if not self.stop and (latest is None or latest.iteration < schedules[number].iterations):
                    self._compile(program, len(columns), progress)
                if from_every_host(bool(self.stop)).any():
                    break
                if number == 0:
                    self._open_folder(waves, clear)
                progress.training(f"wave {number + 1}/{len(waves)}" if len(waves) > 1 else "training")
                finished.append(self._train_wave(program, number, columns, progress))
        self.record.meta["finished"] = sum(finished) == len(waves)
        if self.output and finished:
            self.output.finish()
        return self.record.results()

    def _compile(self, program: Program, runs: int, progress: Progress) -> None:
        if not program.compile_seconds:
            progress.compiling()
            with refusing_together():
                self.experiment.check_fits(program, runs)
            self.record.meta["compile_seconds"] += program.compile_seconds
            self.record.meta["compilations"] += 1

    def _open_folder(self, waves: list[list[int]], clear: bool) -> None:
        if self.folder and self.output:
            if clear:
                self.folder.clear(self._is_flat)
            if clear or self._extended:  # otherwise it already says the same, perhaps in the user's own words
                write_json(self.folder.config, self.record.config)
            self.output.begin(waves)
            resuming.save_waves(self.folder, waves, self.record.runs)

    def _train_wave(self, program: Program, number: int, columns: list[int], progress: Progress) -> bool:
        if latest := self._latest.get(number):
            wave = Wave.restore(program, latest.states(program.loop.state_spec), len(columns), latest.iteration)
        else:
            runs, stored = self.experiment.runs, self.experiment.stored_parts
            wave = Wave.start(program, [runs[column] for column in columns], [stored[column] for column in columns])
        checkpoints, seconds = self._checkpoints(number, columns), latest.seconds if latest else 0.0
        with contextlib.ExitStack() as stack:
            observers = [stack.enter_context(contextlib.closing(each)) for each in self._observers(program, columns)]
            driver = Driver(
                wave, columns, self.record, progress, self.stop, observers, self.output, checkpoints, seconds
            )
            return driver.run()

    def _checkpoints(self, number: int, columns: list[int]) -> Checkpoints | None:
        keep = self.experiment.runs[columns[0]].point.config.checkpoint.keep
        return Checkpoints(self.folder.checkpoints / f"wave-{number}", keep) if self.folder else None

    def _observers(self, program: Program, columns: list[int]) -> list[Observer]:
        if not is_leader():
            return []
        setup = program.loop.setup
        observers = make_sinks(setup.config, self.folder, self.record) if self.folder else []
        if self.folder and setup.config.eval.video_every:
            observers.append(Videos(self.experiment, self.folder, columns))
        if self.on_eval:
            observers.append(Callback(self.on_eval, Actor(setup.member), len(self.record.runs)))
        return observers
