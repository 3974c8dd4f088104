"""Which hardware the program is being traced for."""

import jax


def on_cpu() -> bool:
    """Where a formula has a faster form for the CPU, accelerators keep the plain one."""
    return jax.default_backend() == "cpu"
