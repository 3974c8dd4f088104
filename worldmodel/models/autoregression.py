"""A linear autoregression with inputs (ARX) on the last L rows. All is standardised.

A change is regressed on the older rows' offsets from the newest, on the newest, and on the actions.
So the coefficients are [L · (O + A) + 1, O], of which the last row is the constant.
"""

import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.maths.pytrees import along_time
from worldmodel.networks.observations import flatten

ADAPTATION_RIDGE = 1e-3  # directions in which new rows vary less than this keep their weights for longer


def forecast(coefficients: Array, rows: Array, lagged: Array) -> tuple[Array, Array]:
    """From rows [B, L, O], under each step's last actions [B, T, L, A]: the last rows, and all [B, T, O]."""
    own, driven = jnp.split(coefficients[:-1], [rows[0].size])

    def advance(rows: Array, pushed: Array) -> tuple[Array, Array]:
        obs = rows[:, -1] + _offsets(rows) @ own + pushed
        return jnp.concatenate([rows[:, 1:], obs[:, None]], axis=1), obs

    return along_time(advance, rows, jax.lax.collapse(lagged, 2) @ driven + coefficients[None, -1:])


def regressors(rows: Array, actions: Array, is_counter: Array) -> Array:
    """Of rows [N, L, O] and actions [N, L, A]. A counter's level is left out, as it tells nothing but the time."""
    is_read = jnp.append(jnp.ones(rows[0, 1:].size), ~is_counter)
    return jnp.hstack([_offsets(rows) * is_read[None], flatten(actions), jnp.ones((len(rows), 1))])


def adapted(coefficients: Array, inputs: Array, changes: Array, share: Array) -> Array:
    """That `share` of a Gauss-Newton step on the errors one step ahead, which feedback does not mislead."""
    gram = inputs.T @ inputs / len(inputs) + ADAPTATION_RIDGE * jnp.eye(inputs.shape[1])
    errors = changes - inputs @ coefficients
    return coefficients + share * jnp.linalg.solve(gram, inputs.T @ errors / len(inputs))


def _offsets(rows: Array) -> Array:
    """[B, L · O]: the older rows less the newest, and then that."""
    return flatten(jnp.concatenate([rows[:, :-1] - rows[:, -1:], rows[:, -1:]], axis=1))
