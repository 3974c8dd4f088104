"""Surviving a Python environment that raises or hangs inside a compiled program.

An exception in a callback would destroy the program's state, and no signal is answered while it runs. So the
environment is called in a thread that can be left behind, and after a failure the program runs to its end on
made-up values, which its caller then discards.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from environments.blame import raised
from environments.contract import EnvError

T = TypeVar("T")

GRACE_SECONDS = 5.0  # that a call may go on after a request to stop
_POLL_SECONDS = 0.1
_idle_workers: list[SimpleQueue] = []


class Abandoned(EnvError):
    """A request to stop came, and the environment was left in the middle of its work."""


class Guard:
    """Of one environment and all its copies. It acts only while it is `watched`."""

    def __init__(self) -> None:
        self.watched = False
        self.failure: EnvError | None = None

    def call(self, function: Callable[[], T], made_up: Callable[[], T]) -> T:
        if not self.watched:
            return function()
        answers = None if self.failure else _in_a_thread(function)
        while answers and not isinstance(self.failure, Abandoned):
            with contextlib.suppress(Empty):
                result, error = answers.get(timeout=_POLL_SECONDS)
                if error is None:
                    return result
                self.failure = self.failure or _as_env_error(error)
                break
        return made_up()


def watching(guards: Iterable[Guard], program: Callable[[], T], stopping: Callable[[], bool] = lambda: False) -> T:
    """Run a program that blocks until it is done. Even when this raises, the program has ended.

    A failure of the environment is raised as an `EnvError`, and it also stays in its guard.
    """
    guards = list(guards)
    for guard in guards:
        guard.watched, guard.failure = True, None
    answers, answer, deadline = _in_a_thread(program), None, None
    try:
        while answer is None and time.monotonic() < (deadline or float("inf")):
            deadline = deadline or (time.monotonic() + GRACE_SECONDS if stopping() else None)
            with contextlib.suppress(Empty):
                answer = answers.get(timeout=_POLL_SECONDS)
    finally:
        if answer is None:
            for guard in guards:
                guard.failure = Abandoned(f"it was still busy {GRACE_SECONDS:g} seconds after the request to stop")
            answer = answers.get()
        for guard in guards:
            guard.watched = False
    if error := answer[1] or next((guard.failure for guard in guards if guard.failure), None):
        raise error
    return answer[0]


def _as_env_error(error: BaseException) -> EnvError:
    if isinstance(error, EnvError):
        return error
    named = EnvError(f"it raised {raised(error)}")
    named.__cause__ = error
    return named


def _in_a_thread(function: Callable[[], Any]) -> SimpleQueue:
    """The queue gets (result, error). Unlike an executor's threads, these let the process exit while one hangs."""
    try:
        jobs = _idle_workers.pop()
    except IndexError:
        jobs = SimpleQueue()
        threading.Thread(target=_work, args=(jobs,), daemon=True).start()
    answers: SimpleQueue = SimpleQueue()
    jobs.put((function, answers))
    return answers


def _work(jobs: SimpleQueue) -> None:
    while True:
        function, answers = jobs.get()
        try:
            answer: Any = function(), None
        except BaseException as error:  # sys.exit too
            answer = None, error
        _idle_workers.append(jobs)
        answers.put(answer)
        del function, answers, answer  # or an idle thread would keep them alive
