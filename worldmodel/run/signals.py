"""Asking a run to stop at the end of its current block."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from environments.guard import GRACE_SECONDS

EXIT_STOPPED = 75
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@dataclass
class StopRequest:
    signal: int | None = None
    _preparing: bool = False

    def __bool__(self) -> bool:
        return self.signal is not None

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """There is nothing to save yet, and making an environment can hang, so a signal soon ends this block."""
        self._preparing = True
        try:
            yield
        finally:
            self._preparing = False

    def _handle(self, number: int, _frame: Any) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self and self._preparing:
            raise SystemExit(EXIT_STOPPED)
        self.signal = number
        if self._preparing:
            reminder = threading.Timer(GRACE_SECONDS, self._remind, (number,))
            reminder.daemon = True
            reminder.start()

    def _remind(self, number: int) -> None:
        if self._preparing:
            os.kill(os.getpid(), number)


_requests: list[StopRequest] = []


def stop_is_requested() -> bool:
    return any(_requests)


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
