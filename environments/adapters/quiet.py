"""Calling Brax and MJX."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """They warn about their own dependencies, print about backends that we do not use, and broadcast implicitly."""
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
        jax.numpy_rank_promotion("allow"),
    ):
        yield
