"""A memory of a sequence, from which a few bounded latents are read.

A GRU keeps what is needed for long. It is slow to learn to hold a value for an exact number of steps, as a delay
needs, so beside it a linear filter reads the last few inputs. Its last unit is a clock, which is not learned:
where episodes end after a hidden number of steps, values would otherwise seem to drop at random.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from worldmodel.config.options.models import MemoryOptions
from worldmodel.config.options.networks import NetworkOptions
from worldmodel.maths.pytrees import Params
from worldmodel.networks.layers import Linear, Network
from worldmodel.networks.one_hot import Features

LONGEST_RETENTION = 50  # steps, of the slowest unit before training
CLOCK_LIMIT = 2.0
FILTER_SCALE = 0.3  # so that the latents do not begin saturated


class Memory:
    """Its state [..., D] is the GRU's, and what past inputs will add to the latents of this step and the next few."""

    def __init__(self, options: MemoryOptions, network: NetworkOptions) -> None:
        units, latents = options.units, options.latents
        self.options = options
        self.size = units + options.recent_rows * latents
        # Units begin with memories of all lengths (Tallec and Ollivier, 2018).
        openness = np.linspace(3, -math.log(LONGEST_RETENTION), units, dtype=np.float32)[None]
        is_clock = np.arange(units)[None] == units - 1

        def drive(*inputs: Features) -> Array:
            return Linear(network, 2 * units + self.size)(*inputs)  # three gates' worth, and the filter's

        def step(memory: Array, drives: Array) -> Array:
            h, pending = memory[:, :units], jnp.pad(memory[:, units + latents :], [(0, 0), (0, latents)])
            update, reset, candidate, filtered = jnp.split(drives, [units, 2 * units, 3 * units], axis=1)
            own_update, own_reset, own_candidate = jnp.split(Linear(network, 3 * units)(h), 3, axis=1)
            update = jax.nn.sigmoid(update + own_update + openness)
            candidate = jnp.tanh(candidate + jax.nn.sigmoid(reset + own_reset) * own_candidate)
            update = jnp.where(is_clock, 1 / LONGEST_RETENTION, update)
            candidate = jnp.where(is_clock, CLOCK_LIMIT, candidate)
            return jnp.concatenate([h + update * (candidate - h), pending + FILTER_SCALE * filtered], axis=1)

        def read(memory: Array) -> Array:
            return jnp.tanh(Linear(network, latents)(memory[:, :units]) + memory[:, units : units + latents])

        self._drive, self._step, self._read = Network(drive), Network(step), Network(read)

    def init(self, key: Array, *inputs: Features) -> dict[str, Params]:
        (drive_key, step_key, read_key), memory = jax.random.split(key, 3), jnp.zeros((1, self.size))
        drive = self._drive.init(drive_key, *inputs)
        core = self._step.init(step_key, memory, self._drive(drive, *inputs))
        return {"drive": drive, "core": core, "readout": self._read.init(read_key, memory)}

    def drives(self, params: Params, *inputs: Features) -> Array:
        """The part of a step that needs no memory, and so can be done for a whole sequence at once."""
        return self._drive(params["drive"], *inputs)

    def step(self, params: Params, memory: Array, drives: Array) -> Array:
        return self._step(params["core"], memory, drives)

    def latents(self, params: Params, memory: Array) -> Array:
        return self._read(params["readout"], memory)
