"""Telling users what their own code raised, and where, in one line."""

import traceback
from pathlib import Path

_HERE = Path(__file__).parent
_OURS = (_HERE, _HERE.with_name("worldmodel"))


def raised(error: BaseException) -> str:
    first_line = str(error).partition("\n")[0][:300]
    return f"{type(error).__name__}: {first_line}{where(error)}"


def where(error: BaseException) -> str:
    """The last line run that is neither ours nor a library's, in brackets; or nothing."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if not (any(map(path.is_relative_to, _OURS)) or "/lib/python" in path.as_posix() or "<frozen" in path.name):
            return f" ({path.name}, line {frame.lineno}" + (f": {frame.line[:120]})" if frame.line else ")")
    return ""
