"""A random key that draws no noise: every uniform number from it is ½, and so every normal one 0."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.random import define_prng_impl

_MEDIANS = define_prng_impl(
    key_shape=(1,),
    seed=lambda _: jnp.zeros(1, jnp.uint32),
    split=lambda key, shape: jnp.broadcast_to(key, (*shape, 1)),
    fold_in=lambda key, _: key,
    random_bits=lambda _, width, shape: jnp.full(shape, 2 ** (width - 1), f"uint{width}"),
    name="medians",
    tag="medians",
)


def quiet_key() -> Array:
    return jax.random.key(0, impl=_MEDIANS)
