"""Asking a run to stop at the end of its current block, even if its environment hangs; and naming one that fails."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from environments import EnvError
from worldmodel.errors import InputError

EXIT_STOPPED = 75
GRACE_SECONDS = 5.0  # that an environment may go on after a request to stop
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class EnvironmentFailure(InputError):
    """A Python environment raised, or returned what cannot be learned from."""


class EnvironmentAbandoned(EnvironmentFailure):
    """A Python environment was left in the middle of its work, to answer a request to stop."""


class _GraceIsOver(KeyboardInterrupt):
    """Of that kind, so that an environment's own `except Exception` lets it pass."""


@dataclass
class StopRequest:
    signal: int | None = None
    _impatient: bool = False
    _timer: threading.Timer | None = None
    _is_reminder: bool = False  # the next signal is the timer's

    def __bool__(self) -> bool:
        return self.signal is not None

    def _handle(self, number: int, _frame: Any) -> None:
        is_reminder, self._is_reminder = self._is_reminder, False
        if number == self.signal == signal.SIGINT and not is_reminder:
            raise KeyboardInterrupt
        if self and self._impatient:
            raise _GraceIsOver
        self.signal = number
        self._start_grace()

    def _start_grace(self) -> None:
        if self and self._impatient:
            self._timer = threading.Timer(GRACE_SECONDS, self._remind)
            self._timer.daemon = True
            self._timer.start()

    def _remind(self) -> None:
        self._is_reminder = True
        os.kill(os.getpid(), self.signal or 0)


_requests: list[StopRequest] = []


@contextmanager
def catching_stop_signals() -> Iterator[StopRequest]:
    """A second Ctrl-C does not wait. Only the main thread can catch signals."""
    request = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        yield request
        return
    before = {number: signal.signal(number, request._handle) for number in STOP_SIGNALS}
    _requests.append(request)
    try:
        yield request
    finally:
        _requests.pop()
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def impatiently(abandoned: BaseException | None = None) -> Iterator[None]:
    """For calling an environment: if it hangs, a request to stop soon ends this block.

    It then raises `abandoned`, or else what the signal would have done.
    """
    in_main = threading.current_thread() is threading.main_thread()
    request = _requests[-1] if _requests and in_main and not _requests[-1]._impatient else StopRequest()
    try:
        request._impatient = True
        request._start_grace()
        yield
    except _GraceIsOver:
        if not request:  # an outer block's
            raise
        as_signalled = KeyboardInterrupt() if request.signal == signal.SIGINT else SystemExit(EXIT_STOPPED)
        raise abandoned or as_signalled from None
    finally:
        request._impatient = False
        if request._timer:
            request._timer.cancel()


@contextmanager
def guarded(task: Any) -> Iterator[None]:
    """Around code that may step a Python environment. It must be safe to leave at any point."""
    if not task.on_host:
        yield
        return
    reason = f"it was still busy {GRACE_SECONDS:g} seconds after the request to stop"
    try:
        with impatiently(EnvironmentAbandoned(f"the environment {task.name} was abandoned: {reason}")):
            yield
    except EnvError as error:
        raise EnvironmentFailure(f"the environment {task.name} failed: {error}") from error.__cause__
