"""Spectral normalisation. A layer keeps its estimate of the top singular vector among its parameters."""

import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.maths.pytrees import Params

VECTOR = "singular_vector"  # no gradient reaches it


def spectrally_normalised(weights: Array, vector: Array) -> Array:
    left = jax.lax.stop_gradient(_unit(weights @ vector))
    return weights / _length(left @ weights)


def after_power_iteration(params: Params) -> Params:
    """The parameters, with every layer's singular vector advanced by one step."""
    if not isinstance(params, dict):
        return params
    if VECTOR in params:
        return params | {VECTOR: _unit(_unit(params["w"] @ params[VECTOR]) @ params["w"])}
    return {name: after_power_iteration(part) for name, part in params.items()}


def _length(vector: Array) -> Array:
    return jnp.sqrt(jnp.square(vector).sum() + 1e-24)


def _unit(vector: Array) -> Array:
    return vector / _length(vector)
