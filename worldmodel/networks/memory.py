"""A memory of a sequence, from which a few bounded latents are read.

A GRU keeps what is needed for long. It is slow to learn to hold a value for an exact number of steps, as a delay
needs, so beside it a linear filter reads the last few inputs. Its last unit is a clock, which is not learned:
where episodes end after a hidden number of steps, values would otherwise seem to drop at random.
"""

import math
from collections.abc import Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.config.options.models import MemoryOptions
from worldmodel.config.options.networks import NetworkOptions
from worldmodel.maths.pytrees import Params
from worldmodel.networks.layers import Linear, Network

LONGEST_RETENTION = 50  # steps, of the slowest unit before training
CLOCK_LIMIT = 2.0
FILTER_SCALE = 0.3  # of its initial weights


class Memory:
    """Its state [..., D] is the GRU's, and what past inputs will add to the latents of this step and the next few."""

    def __init__(self, options: MemoryOptions, network: NetworkOptions) -> None:
        units, latents = options.units, options.latents
        self.options = options
        self.size = units + options.recent_rows * latents

        def biases(shape: Sequence[int], dtype: Any) -> Array:
            """Units begin with memories of all lengths (Tallec and Ollivier, 2018)."""
            return jnp.zeros(shape, dtype).at[:units].set(jnp.linspace(3, -math.log(LONGEST_RETENTION), units))

        def step(memory: Array, inputs: Array) -> Array:
            h, _ = hk.GRU(units, b_init=biases)(inputs, memory[:, :units])
            clock = memory[:, units - 1]
            h = h.at[:, -1].set(clock + (CLOCK_LIMIT - clock) / LONGEST_RETENTION)
            pending = jnp.pad(memory[:, units + latents :], [(0, 0), (0, latents)])
            return jnp.concatenate([h, pending + Linear(network, self.size - units, FILTER_SCALE)(inputs)], axis=1)

        def read(memory: Array) -> Array:
            return jnp.tanh(Linear(network, latents)(memory[:, :units]) + memory[:, units : units + latents])

        self._step, self._read = Network(step), Network(read)

    def init(self, key: Array, inputs: Array) -> dict[str, Params]:
        (step_key, read_key), memory = jax.random.split(key), jnp.zeros((len(inputs), self.size))
        return {"core": self._step.init(step_key, memory, inputs), "readout": self._read.init(read_key, memory)}

    def step(self, params: Params, memory: Array, inputs: Array) -> Array:
        return self._step(params["core"], memory, inputs)

    def latents(self, params: Params, memory: Array) -> Array:
        return self._read(params["readout"], memory)
