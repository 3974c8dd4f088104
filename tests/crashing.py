"""Full disks and crashes, injected between two changes to the working folder."""

import contextlib
import itertools
import os
import threading

import pytest


class Crash(BaseException):
    pass


@contextlib.contextmanager
def failing(kind, after):
    """After so many changes to the folders, the disk is full once; or the process dies, and so changes nothing more."""
    count = itertools.count()

    def patched(real):
        def change(path, *arguments, **options):
            ours = not (options.get("dir_fd") or os.path.isabs(path) or str(path).endswith(".lock"))  # noqa: PTH117
            if ours and threading.current_thread() is threading.main_thread() and os.path.lexists(path):
                number = next(count)
                if kind == "crash" and number >= after:
                    raise Crash
                if kind == "full" and number == after:
                    raise OSError(28, "No space left on device")
            return real(path, *arguments, **options)

        return change

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, patched(getattr(os, name)))
        yield
