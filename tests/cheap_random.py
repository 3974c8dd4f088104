"""A generator that compiles fast. JAX's own, Threefry, is over half of the compile time of a tiny program.

Its keys have Threefry's shape, and `split(key, n)[i]` is `fold_in(key, i)` as there, so a reused key shows alike.
Run as a script, this is the `worldmodel` command with that generator, and with the trivial agent.
"""

import math
import sys
from functools import partial

import jax
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl

U = np.uint32


def _mixed(x):
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> U(16))) * U(0x85EBCA6B)
    x = (x ^ (x >> U(13))) * U(0xC2B2AE35)
    return x ^ (x >> U(16))


def _hashed(first, second, counter):
    return _mixed(_mixed(first + (counter + U(1)) * U(0x9E3779B9)) ^ second)


@jax.jit
def _fold_in(key, data):
    data = data.astype(U)
    return _hashed(key, key[::-1] + (data >> U(31)), U(2) * data + np.arange(2, dtype=U))  # doubling drops the top bit


@partial(jax.jit, static_argnums=1)
def _split(key, shape):
    counters = lax.iota(U, 2 * math.prod(shape)).reshape(-1, 2)
    return _hashed(key[None], key[None, ::-1], counters).reshape(*shape, 2)


@partial(jax.jit, static_argnums=(1, 2))
def _bits(key, width, shape):
    return _hashed(key[0], key[1], ~lax.iota(U, math.prod(shape))).reshape(shape).astype(f"uint{width}")


CHEAP = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: seed.astype(U) * np.arange(2, dtype=U) + U(0x243F6A88),  # 0 would hash to 0
    split=_split,
    random_bits=_bits,
    fold_in=_fold_in,
    name="cheap",
    tag="cheap",
)
THREEFRY = {name: getattr(jax.random, name) for name in ("key", "wrap_key_data")}


def use(cheap):
    for name, function in THREEFRY.items():
        setattr(jax.random, name, partial(function, impl=CHEAP) if cheap else function)


def is_used():
    return jax.random.key is not THREEFRY["key"]


if __name__ == "__main__":
    import trivial_agent  # noqa: F401 (it adds its kind)

    from worldmodel.cli.main import main

    use(cheap=True)
    sys.exit(main())
