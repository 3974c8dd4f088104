"""Shelves of copies in other processes, on Gymnasium's asynchronous vector environment.

That one steps all its members alike, but runs and evaluations each go at their own pace. So every worker is a
vector of one member, which holds any number of copies and is asked through `call`.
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
from functools import cached_property, partial
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium

from environments.blame import raised
from environments.contract import EnvError
from environments.host.copies import Recipe, Request, Shelf
from environments.names import USERS_ENVIRONMENTS

CLOSING_SECONDS = 5.0
_starting = threading.Lock()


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
        self._places: dict[int, int] = {}  # by handle
        self._placing = threading.Lock()

    def serve(self, requests: list[Request]) -> list[Any]:
        with self._placing:
            places = [self._place(request) for request in requests]
        shares = {place: [x for x, at in zip(requests, places, strict=True) if at == place] for place in set(places)}
        with contextlib.ExitStack() as held:
            for place in sorted(shares):  # in one order, so that two runs never wait for each other
                held.enter_context(self._workers[place].lock)
                self._workers[place].ask("serve", shares[place])
            answers = {place: iter(self._workers[place].answer()) for place in shares}
        return [next(answers[place]) for place in places]

    def copy_bytes(self) -> int:
        return self._workers[0].call("copy_bytes")

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _place(self, request: Request) -> int:
        if request.seed is None and request.action is None:
            return self._places.pop(request.handle)
        if request.handle not in self._places:
            loads = Counter(self._places.values())
            self._places[request.handle] = min(range(len(self._workers)), key=loads.__getitem__)
        return self._places[request.handle]


class _Worker:
    """One process, started when it is first asked."""

    def __init__(self, pickled: bytes) -> None:
        self.lock = threading.Lock()
        self._pickled, self._is_asked = pickled, False

    @cached_property
    def _vector(self) -> gymnasium.vector.AsyncVectorEnv:
        # Forking a process with JAX's threads can deadlock. A spawned one would run the user's script again, were
        # it shown that script. And a daemon could not start processes of its own, as some simulators do.
        make = partial(_Served, self._pickled, os.getpid())
        with _starting, _without_main():
            vector = gymnasium.vector.AsyncVectorEnv([make], shared_memory=False, context="spawn", daemon=False)
        self._process = vector.processes[0]
        atexit.register(self.close)  # after multiprocessing's own, which waits for it, and so called before that
        return vector

    def call(self, name: str) -> Any:
        with self.lock:
            self.ask(name)
            return self.answer()

    def ask(self, name: str, *arguments: Any) -> None:
        if self._is_asked:  # another worker failed before this one's answer was read
            self._receive()
        try:
            self._vector.call_async("safely", name, *arguments)
        except (EOFError, OSError) as error:
            raise self._death() from error
        self._is_asked = True

    def answer(self) -> Any:
        result, problem = self._receive()
        if problem:
            raise EnvError(problem)
        return result

    def close(self) -> None:
        """Its copies are closed too, unless it is busy, and so may hang."""
        if (vector := vars(self).pop("_vector", None)) is None:
            return
        atexit.unregister(self.close)
        if not self._is_asked:
            with contextlib.suppress(EOFError, OSError, multiprocessing.TimeoutError):
                vector.call_async("safely", "close")
                vector.call_wait(CLOSING_SECONDS)
        vector.closed = True
        self._process.kill()
        self._process.join()

    def _receive(self) -> tuple[Any, str | None]:
        try:
            (answer,) = self._vector.call_wait()
        except (EOFError, OSError) as error:
            raise self._death() from error
        self._is_asked = False
        return answer

    def _death(self) -> EnvError:
        if process := vars(self).get("_process"):
            process.join(CLOSING_SECONDS)
        code = process and process.exitcode
        how = "" if code is None else f" of {signal.Signals(-code).name}" if code < 0 else f" with exit status {code}"
        return EnvError(f"a worker process died{how}")


class _Served(gymnasium.Env):
    """What lives in a worker. It is never reset or stepped itself."""

    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, pickled: bytes, parent: int) -> None:
        self.metadata, self._pickled = {}, pickled
        if os.getpid() != parent:  # Gymnasium makes one there too
            for name in ("SIGINT", "SIGTERM", "SIGUSR1"):  # they reach a whole group, and the parent must save first
                if hasattr(signal, name):
                    signal.signal(getattr(signal, name), lambda *_: None)
            threading.Thread(target=_exit_with_the_parent, daemon=True).start()

    @cached_property
    def _shelf(self) -> Shelf:
        return Shelf(pickle.loads(self._pickled))

    def safely(self, name: str, *arguments: Any) -> tuple[Any, str | None]:
        """(result, problem). Gymnasium would print an exception's traceback."""
        try:
            return getattr(self._shelf, name)(*arguments), None
        except BaseException as error:  # sys.exit too
            return None, str(error) if isinstance(error, EnvError) else f"it raised {raised(error)}"


@contextlib.contextmanager
def _without_main() -> Iterator[None]:
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _exit_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
