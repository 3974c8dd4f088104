"""Asking a run to stop at the end of its current block."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from environments.host.guard import GRACE_SECONDS

EXIT_STOPPED = 75
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@dataclass
class StopRequest:
    signal: int | None = None
    _impatient: bool = False

    def __bool__(self) -> bool:
        return self.signal is not None

    def _handle(self, number: int, _frame: Any) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self and self._impatient:
            raise SystemExit(EXIT_STOPPED)
        self.signal = number
        self._remind_soon()

    def _remind_soon(self) -> None:
        if self and self._impatient:
            reminder = threading.Timer(GRACE_SECONDS, self._remind)
            reminder.daemon = True
            reminder.start()

    def _remind(self) -> None:
        if self._impatient and self.signal:
            os.kill(os.getpid(), self.signal)


_requests: list[StopRequest] = []


def stop_is_requested() -> bool:
    return any(_requests)


@contextmanager
def impatiently() -> Iterator[None]:
    """For calling an environment from the main thread: if it hangs, a request to stop soon ends this block."""
    in_main = threading.current_thread() is threading.main_thread()
    request = _requests[-1] if _requests and in_main else StopRequest()
    request._impatient = True
    try:
        request._remind_soon()
        yield
    finally:
        request._impatient = False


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
