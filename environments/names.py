"""Users' names and code: matching what people type, importing `module:name`, and saying what their code raised."""

import difflib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from environments.contract import EnvError

USERS_ENVIRONMENTS = "user_environments"
_HERE = Path(__file__).parent
_OURS = (_HERE, _HERE.with_name("worldmodel"))


def match_name(name: Any, known: Iterable[str]) -> str | None:
    """The known spelling of `name`, whatever its letter case."""
    if not isinstance(name, str):
        return None
    candidates = [candidate for candidate in known if candidate.lower() == name.strip().lower()]
    return name if name in candidates else next(iter(candidates), None)


def known_environment(name: str, known: Iterable[str], library: str, start: str = "", end: str = "") -> str:
    """The library's own spelling of a name, which may leave out how all the known ones `start` or `end`."""
    known = list(known)
    for spelling in (name, name + end, start + name, start + name + end):
        if found := match_name(spelling, known):
            return found
    raise EnvError(f"env.name: {library} has no {name!r}; {suggest(name, known)}")


def suggest(name: Any, known: Iterable[str], otherwise: str | None = None) -> str:
    """The end of a sentence that refuses `name`. If nothing is close, it is `otherwise`, or lists all."""
    spellings = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(str(name).lower()[:200], spellings, n=1)
    if close:
        counted = f"num_{str(name).lower()}"  # `seeds` is spelled like `seed`, but means `num_seeds`
        meant = dict.fromkeys([*close, *([counted] if counted in spellings else [])])
        return f"did you mean {' or '.join(repr(spellings[each]) for each in meant)}?"
    if otherwise is not None:
        return otherwise
    return "choose from " + ", ".join(spellings.values()) if spellings else "there are none"


def import_object(reference: str) -> Any:
    """What `module:name` names. The working directory is searched last, so it shadows nothing."""
    module_name, _, attribute = reference.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    try:
        module = _import_module(module_name)
    except Exception as error:
        raise EnvError(f"cannot import {module_name!r}: {_why_not(module_name, error)}") from error
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        public = [name for name in vars(module) if not name.startswith("_")]
        raise EnvError(f"{module_name!r} has no {attribute!r}; {suggest(attribute, public)}") from None


def _why_not(name: str, error: Exception) -> str:
    if name.endswith(".py") or "/" in name:
        return f"name the module, not its file, as {Path(name).stem}:..., and work in the folder that holds it"
    if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
        return f"it is not installed, nor in {Path.cwd()}; work in the folder that holds it, or add that to PYTHONPATH"
    return raised(error)


def _import_module(name: str) -> ModuleType:
    own_file = Path.cwd() / "environments.py"
    if name != "environments" or not own_file.is_file():
        return importlib.import_module(name)
    # This package holds the name, so the user's file of the same name is loaded under another.
    if getattr(sys.modules.get(USERS_ENVIRONMENTS), "__file__", None) == str(own_file):
        return sys.modules[USERS_ENVIRONMENTS]
    spec = importlib.util.spec_from_file_location(USERS_ENVIRONMENTS, own_file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]  # as after any failed import, the next one tries again
        raise
    return module


def require_extra(module: str, extra: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise EnvError(f'{purpose} needs the `{extra}` extra; in the project\'s folder: pip install ".[{extra}]"')


def cannot_draw(error: Exception) -> EnvError:
    return EnvError(f"env: MuJoCo cannot draw here ({raised(error)}); without a screen, set MUJOCO_GL=egl or osmesa")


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
