"""Optional dependencies."""

from environments.names import missing_extra
from worldmodel.errors import InputError


def require_extra(module: str, extra: str, purpose: str) -> None:
    if problem := missing_extra(module, extra, purpose):
        raise InputError(problem)
