"""The one error that users are meant to see."""

import contextlib
from collections.abc import Iterator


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


def brief(value: object) -> str:
    """A value as it is quoted in a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
