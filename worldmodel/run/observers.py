"""What may follow each evaluation: the user's callback, videos, TensorBoard and Weights & Biases."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from worldmodel.agents.contract import AgentState
from worldmodel.results.folder import RunFolder
from worldmodel.run.experiment import Experiment
from worldmodel.run.playback import Player
from worldmodel.run.policy import Actor, Policy, best_member, of_member
from worldmodel.run.video import save_video
from worldmodel.run.wave import Wave

OnEval = Callable[[int, dict[str, np.ndarray], Policy], Any]


@dataclass
class Evaluation:
    wave: Wave
    columns: list[int]
    steps: int
    metrics: dict[str, np.ndarray]  # each [len(columns)]

    @property
    def position(self) -> int:
        """On an axis that never stands still: the offline updates, then the steps."""
        return self.wave.schedule.work_at(self.wave.iteration)

    def best_members(self) -> dict[int, int]:
        """By column; empty without a population."""
        scores = self.metrics.get("member_score", ())
        return {column: best_member(row) for column, row in zip(self.columns, scores, strict=False)}

    @cached_property
    def agents(self) -> dict[int, AgentState]:
        """By column. They are copies, which later training leaves as they are."""
        states = self.wave.on_host(lambda state: state.agent._replace(training=None))
        return dict(zip(self.columns, states, strict=True))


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
            metrics[name][evaluation.columns] = values
        self._on_eval(evaluation.steps, metrics, Policy(self._actor, evaluation.agents, evaluation.best_members()))


class Videos(Observer):
    """One GIF of the first run of each set-up, at the first evaluation in each period."""

    def __init__(self, experiment: Experiment, folder: RunFolder, columns: list[int]) -> None:
        setup = experiment.group_of(columns[0]).loop.setup
        runs = experiment.runs
        self._runs = {c: runs[c] for c in columns if c == 0 or runs[c].point is not runs[c - 1].point}
        self._player = Player(setup.member, setup.eval_task)
        self._folder = folder

    def evaluated(self, evaluation: Evaluation) -> None:
        setup, steps = self._player.setup, evaluation.steps
        period, every = setup.config.eval.video_every or 1, setup.config.eval.every
        last_due = (steps - setup.schedule.iteration_steps) // every * every
        previous = setup.schedule.steps_at(setup.schedule.iterations_for(last_due))
        if steps == 0 or steps // period > previous // period:
            for column, run in self._runs.items():
                key = self._player.key(run.point.config.seed, run.index)
                agent = of_member(evaluation.agents[column], evaluation.best_members().get(column))
                save_video(self._player, agent, key, self._folder.video(column, steps))
