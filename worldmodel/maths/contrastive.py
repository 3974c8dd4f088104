"""Energies and contrastive losses. F[i, j] scores row i's action with row j's goal, so positives are diagonal."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

Energy = Callable[[Array, Array], Array]  # two representations [D] to a scalar
Loss = Callable[[Array], Array]  # F [B, B] to a scalar


def _length(squared: Array) -> Array:
    """The offset keeps the gradient finite at 0."""
    return jnp.sqrt(squared + 1e-6)


ENERGIES: dict[str, Energy] = {
    "l2": lambda p, q: -_length(jnp.square(p - q).sum()),
    "l2_no_sqrt": lambda p, q: -jnp.square(p - q).sum(),
    "l1": lambda p, q: -jnp.abs(p - q).sum(),
    "dot": lambda p, q: p @ q,
    "cos": lambda p, q: (p / _length(p @ p)) @ (q / _length(q @ q)),
}
DISTANCES = ("l2", "l2_no_sqrt", "l1")


def all_pairs(energy: Energy, p: Array, q: Array) -> Array:
    """F [B, B] from representations [B, D]."""
    if energy not in (ENERGIES["l2"], ENERGIES["l2_no_sqrt"]):
        return jax.vmap(jax.vmap(energy, (None, 0)), (0, None))(p, q)
    # One matrix product instead of B × B × D differences. Centring keeps its terms from cancelling.
    centre = jax.lax.stop_gradient(q.mean(axis=0, keepdims=True))
    p, q = p - centre, q - centre
    products = jnp.matmul(p, q.T, precision="highest")
    squared = jnp.maximum(jnp.square(p).sum(axis=1)[:, None] + jnp.square(q).sum(axis=1)[None] - 2 * products, 0)
    return -_length(squared) if energy is ENERGIES["l2"] else -squared


def row_logsumexp(logits: Array, resubs: bool = True) -> Array:
    """[B]. Without `resubs`, each row's positive is left out."""
    return jax.nn.logsumexp(logits if resubs else jnp.where(_diagonal(logits), -jnp.inf, logits), axis=1)


def infonce(logits: Array, resubs: bool = True) -> Array:
    return jnp.mean(row_logsumexp(logits, resubs) - logits.diagonal())


def flatnce(logits: Array) -> Array:
    """Always 1, with the gradient of InfoNCE without its positives."""
    contrast = row_logsumexp(logits, resubs=False) - logits.diagonal()
    return jnp.exp(contrast - jax.lax.stop_gradient(contrast)).mean()


def binary(logits: Array) -> Array:
    return jnp.mean(jax.nn.softplus(logits) - _diagonal(logits) * logits)


def dpo(logits: Array) -> Array:
    return jnp.mean(jax.nn.softplus(logits - logits.diagonal()[:, None]))


def ipo(logits: Array) -> Array:
    return jnp.mean(jnp.square(logits.diagonal()[:, None] - logits - 1))


def sppo(logits: Array) -> Array:
    return jnp.where(_diagonal(logits), len(logits) * jnp.square(logits - 1), jnp.square(logits + 1)).mean()


def forward_backward(logits: Array) -> Array:
    negatives = jnp.where(_diagonal(logits), 0, jnp.square(logits)).sum(axis=1)
    return jnp.mean(negatives / (2 * (len(logits) - 1)) - logits.diagonal())


def losses(resubs: bool) -> dict[str, Loss]:
    return {
        "infonce": partial(infonce, resubs=resubs),
        "infonce_backward": lambda logits: infonce(logits.T, resubs),
        "symmetric_infonce": lambda logits: infonce(logits, resubs) + infonce(logits.T, resubs),
        "flatnce": flatnce,
        "flatnce_backward": lambda logits: flatnce(logits.T),
        "binary": binary,
        "dpo": dpo,
        "ipo": ipo,
        "sppo": sppo,
        "fb": forward_backward,
    }


def logit_metrics(logits: Array) -> dict[str, Array]:
    positives, rows, size = logits.diagonal(), row_logsumexp(logits), len(logits)
    return {
        "categorical_accuracy": jnp.mean(logits.argmax(axis=1) == jnp.arange(size)),
        "binary_accuracy": jnp.mean((logits > 0) == _diagonal(logits)),
        "logits_pos": positives.mean(),
        "logits_neg": (logits.sum() - positives.sum()) / (size * (size - 1)),
        "logsumexp": jnp.square(rows).mean(),
        "l_align": -positives.mean(),
        "l_unif": rows.mean(),
    }


def _diagonal(logits: Array) -> Array:
    return jnp.eye(len(logits), dtype=bool)
