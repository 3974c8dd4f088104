"""Shelves of copies in other processes, each asked through a pipe.

The processes are loky's. Forking a process with JAX's threads can deadlock, and one that `multiprocessing` spawns
would run the user's script again. Loky's executors are not used, as their threads make each call several times slower.
"""

import atexit
import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import psutil
from loky.backend import get_context

from environments.contract import EnvError
from environments.host.copies import Recipe, Request, Shelf
from environments.names import USERS_ENVIRONMENTS, raised

CLOSING_SECONDS = 5.0


class Workers:
    """Stands in for a `Shelf`. A new copy goes to the worker that has the fewest."""

    def __init__(self, recipe: Recipe, count: int) -> None:
        if own_file := sys.modules.get(USERS_ENVIRONMENTS):  # no other process can import it by that name
            cloudpickle.register_pickle_by_value(own_file)
        try:
            pickled = cloudpickle.dumps(recipe)
        except Exception as error:
            raise EnvError(
                f"env.workers: what makes this environment cannot be sent to another process ({raised(error)}); "
                "name it as module:factory"
            ) from error
        self._workers = [_Worker(pickled) for _ in range(count)]
        self._owners: dict[int, _Worker] = {}  # by handle

    def serve(self, requests: list[Request]) -> list[Any]:
        owners = [self._owner(request) for request in requests]
        shares: dict[_Worker, list[Request]] = {}
        for worker, request in zip(owners, requests, strict=True):
            shares.setdefault(worker, []).append(request)
        for worker, share in shares.items():
            worker.ask("serve", share)
        answers = {worker: iter(worker.answer()) for worker in shares}
        return [next(answers[worker]) for worker in owners]

    def copy_bytes(self) -> int:
        self._workers[0].ask("copy_bytes")
        return self._workers[0].answer()

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _owner(self, request: Request) -> "_Worker":
        if request.seed is None and request.action is None:
            return self._owners.pop(request.handle)
        if request.handle not in self._owners:
            loads = Counter(self._owners.values())
            self._owners[request.handle] = min(self._workers, key=loads.__getitem__)
        return self._owners[request.handle]


class _Worker:
    """One process, started when it is first asked."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled
        self._process: Any = None
        self._is_busy = False

    def ask(self, method: str, *arguments: Any) -> None:
        if self._is_busy:  # the last call was interrupted, or another worker failed in it
            self._receive()
        if self._process is None:
            self._start()
        with self._transfer():
            self._pipe.send((method, arguments))
            self._is_busy = True

    def answer(self) -> Any:
        result, problem = self._receive()
        if problem:
            raise EnvError(problem)
        return result

    def close(self) -> None:
        """Its copies are closed too, unless it is busy, and so may hang."""
        if self._process and not self._is_busy:
            with contextlib.suppress(EnvError):
                self.ask("close")
                self._pipe.poll(CLOSING_SECONDS)
        self._kill()

    def _start(self) -> None:
        self._pipe, its_pipe = multiprocessing.Pipe()
        its_lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        # A daemon could not start processes of its own, as some simulators do.
        process = get_context("loky").Process(target=_work, args=(self._pickled, its_pipe, its_lifeline), daemon=False)
        with its_pipe, its_lifeline:
            process.start()
        self._process = process
        atexit.register(self.close)  # runs before multiprocessing's own handler, which would wait for the process

    def _kill(self) -> None:
        process, self._process, self._is_busy = self._process, None, False
        if process and process.is_alive():
            psutil.Process(process.pid).kill()  # loky's processes have no `kill`
            process.join()
        atexit.unregister(self.close)

    def _receive(self) -> tuple[Any, str | None]:
        self._pipe.poll(None)  # waiting, unlike reading, is safe to interrupt
        with self._transfer():
            answer = self._pipe.recv()
            self._is_busy = False
        return answer

    @contextlib.contextmanager
    def _transfer(self) -> Iterator[None]:
        process = self._process
        try:
            yield
        except (EOFError, OSError) as error:
            process.join(CLOSING_SECONDS)
            raise EnvError(f"a worker process died{_cause_of_death(process.exitcode)}") from error
        except BaseException:  # half a message may be left in the pipe, so the next call starts a new process
            self._kill()
            raise


def _cause_of_death(code: int | None) -> str:
    if code is None:
        return ""
    return f" of {signal.Signals(-code).name}" if code < 0 else f" with exit status {code}"


def _work(pickled: bytes, pipe: Connection, lifeline: Connection) -> None:
    """A worker's life: it answers each call of its shelf with (result, problem)."""
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):  # they reach a whole group, and the parent must save first
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)
    threading.Thread(target=_exit_with_the_parent, args=(lifeline,), daemon=True).start()
    multiprocessing.set_start_method("spawn", force=True)  # a simulator's own processes do not expect loky's
    shelf = None
    with contextlib.suppress(EOFError, OSError):  # the parent has gone
        while True:
            method, arguments = pipe.recv()
            try:
                shelf = shelf or Shelf(pickle.loads(pickled))
                answer: tuple[Any, str | None] = getattr(shelf, method)(*arguments), None
            except BaseException as error:  # sys.exit too
                answer = None, str(error) if isinstance(error, EnvError) else f"it raised {raised(error)}"
            pipe.send(answer)


def _exit_with_the_parent(lifeline: Connection) -> None:
    lifeline.poll(None)  # nothing is ever sent, so this returns when the parent's end closes
    os._exit(1)
