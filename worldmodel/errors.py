"""The one error that users are meant to see."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator

_DAMAGE = (OSError, EOFError, ValueError, KeyError, TypeError, IndexError, RuntimeError, zipfile.BadZipFile, zlib.error)


class InputError(ValueError):
    """A bad config, flag or file. Each problem is a sentence that names its cause."""

    def __init__(self, *problems: str) -> None:
        self.problems = tuple(dict.fromkeys(problems))
        listed = "".join(f"\n  {problem}" for problem in self.problems[:30])
        super().__init__(problems[0] if len(self.problems) == 1 else f"{len(self.problems)} problems:{listed}")


@contextlib.contextmanager
def as_input_errors(prefix: str = "") -> Iterator[None]:
    from environments.contract import EnvError  # late, as a user's file may hide that package, and must be named

    try:
        yield
    except EnvError as error:
        raise InputError(*(prefix + problem for problem in error.problems)) from error


@contextlib.contextmanager
def blaming_file(path: object) -> Iterator[None]:
    """Whatever goes wrong in reading becomes a message that begins with the `path`, unless that is None."""
    prefix = "" if path is None else f"{path}: "
    try:
        yield
    except InputError as error:
        raise InputError(*(prefix + problem for problem in error.problems)) from error
    except (PermissionError, FileNotFoundError, IsADirectoryError) as error:
        raise InputError(f"{prefix}{error.strerror}") from error
    except _DAMAGE as error:
        raise InputError(f"{prefix}the file is cut short or damaged ({type(error).__name__}: {error})") from error


def require_extra(module: str, extra: str, purpose: str) -> None:
    from environments import names

    with as_input_errors():
        names.require_extra(module, extra, purpose)


def brief(value: object) -> str:
    """A value as it is quoted in a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
