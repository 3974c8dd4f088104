"""Convolutions for small grids. Grids come and go flat, as all observations do."""

import jax.numpy as jnp
from jax import Array

from worldmodel.config.options.networks import NetworkOptions
from worldmodel.errors import InputError
from worldmodel.maths.kernels import patches
from worldmodel.networks.layers import Linear, Network, norm_and_activate

CHANNELS = (16, 32, 64)
KERNEL = 3
SHRINKAGE = len(CHANNELS) * (KERNEL - 1)

Grid = tuple[int, int, int]  # height, width, channels


def grid_of(obs_shape: tuple[int, ...], option: str) -> Grid:
    if len(obs_shape) not in (2, 3) or min(obs_shape[:2]) <= SHRINKAGE:
        raise InputError(
            f"{option}: conv needs observations [height, width] or [height, width, channels] with sides of at least "
            f"{SHRINKAGE + 1}, and these are {list(obs_shape)}"
        )
    return obs_shape[0], obs_shape[1], obs_shape[2] if len(obs_shape) == 3 else 1


def convolve(options: NetworkOptions, grid: Grid, obs: Array) -> Array:
    """Unpadded convolutions, flattened: [B, height × width × channels] to [B, (height − 6) × (width − 6) × 64]."""
    x = obs.reshape(-1, *grid)
    for channels in CHANNELS:
        x = norm_and_activate(options, _convolution(options, channels, x))
    return x.reshape(len(x), -1)


class ConvDecoder(Network):
    """The mirror image of `convolve`, to [..., copies × height × width × channels]."""

    def __init__(self, options: NetworkOptions, grid: Grid, copies: int = 1) -> None:
        height, width, channels = grid[0] - SHRINKAGE, grid[1] - SHRINKAGE, grid[2]
        margin = (KERNEL - 1, KERNEL - 1)

        def forward(features: Array) -> Array:
            x = Linear(options, height * width * CHANNELS[-1])(features).reshape(-1, height, width, CHANNELS[-1])
            for size in (*CHANNELS[:0:-1], copies * channels):
                # With a stride of 1, a transposed convolution is a padded one.
                x = _convolution(
                    options, size, jnp.pad(norm_and_activate(options, x), [(0, 0), margin, margin, (0, 0)])
                )
            return x.reshape(len(x), -1, copies, channels).swapaxes(1, 2).reshape(len(x), -1)

        super().__init__(forward)


def _convolution(options: NetworkOptions, channels: int, x: Array) -> Array:
    """Unpadded."""
    x = patches(x, KERNEL)
    return Linear(options, channels)(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], channels)
