"""Strided convolutions for images, with the channels of DreamerV3's (Hafner et al., 2023).

Each is written as one matrix product with the image's 2 × 2 blocks. Inside a loop, XLA's own are slow on the CPU.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from environments.spaces.images import Images
from environments.task import Task
from worldmodel.config.options.networks import ImageOptions, NetworkOptions
from worldmodel.errors import InputError
from worldmodel.maths.kernels import patches
from worldmodel.networks.heads import symexp, symlog
from worldmodel.networks.layers import Linear, Network, hidden_layers, norm_and_activate
from worldmodel.networks.one_hot import Features, dense

MULTIPLES = (2, 3, 4)  # of `depth`; further layers have the last
LAST_SIDE = 6  # halving stops here
SMALLEST_SIDE = 8  # of what counts as an image where an image encoder is asked for
IMAGES_AT_ONCE = 64
TRUNK, TRUNK_UNITS = "encoder", 50  # its entry among the critics' parameters, and its outputs


def images_of(task: Task, option: str) -> Images:
    if images := task.images or Images(task.observations, task.frames, SMALLEST_SIDE):
        return images
    raise InputError(
        f"{option}: image needs an observation, or an entry of one, with two sides of {SMALLEST_SIDE} or more, "
        f"and these are {list(task.obs_spec.shape)}; env.pixels observes the task's picture"
    )


def scaled(images: Images, flat: Array) -> Array:
    """Flat observations [B, O] with pixels from −0.5 to 0.5, and any other numbers squashed by symlog."""
    if not images.vector_size and len(images.images) == 1:
        return (flat - images.images[0].low) / (images.images[0].high - images.images[0].low) - 0.5
    parts, vector = images.split(flat)
    return images.join(
        [(x - y.low) / (y.high - y.low) - 0.5 for x, y in zip(parts, images.images, strict=True)], symlog(vector)
    )


def unscaled(images: Images, flat: Array) -> Array:
    """The inverse of `scaled`, within the pixels' range."""
    parts, vector = images.split(flat)
    parts = [jnp.clip(x + 0.5, 0, 1) * (y.high - y.low) + y.low for x, y in zip(parts, images.images, strict=True)]
    return images.join(parts, symexp(vector))


def embed(options: ImageOptions, network: NetworkOptions, images: Images, prepared: Array) -> Array:
    """Scaled observations [B, O] to [B, ...]: the last layer of each image, and the hidden layers of the rest."""
    parts, vector = images.split(prepared)
    found = [feature_maps(options, network, image).reshape(len(image), -1) for image in parts]
    return jnp.concatenate(found + ([dense(hidden_layers(network, vector)[0])] if images.vector_size else []), axis=1)


class ImageDecoder(Network):
    """From features [..., F] to scaled observations [..., O]."""

    def __init__(self, options: ImageOptions, network: NetworkOptions, images: Images) -> None:
        def forward(features: Features) -> Array:
            parts = [_decoded(options, network, shape, features) for shape in images.shapes]
            vector = jnp.zeros((len(parts[0]), 0))
            if images.vector_size:
                hidden = hidden_layers(network, features)
                vector = Linear(network, images.vector_size)(*hidden)
            return images.join(parts, vector)

        super().__init__(forward)


def in_turns(decode: Callable[[Array], Array], features: Array) -> Array:
    """[..., F] to [..., O], by a function of [B, F]. It takes a few at a time, or a dream would take gigabytes."""
    rows = features.reshape(-1, features.shape[-1])
    found = jax.lax.map(lambda row: decode(row[None])[0], rows, batch_size=IMAGES_AT_ONCE)
    return found.reshape(*features.shape[:-1], -1)


class Trunk(Network):
    """A few bounded features of scaled observations, which an actor shares with its critics (Yarats et al., 2022)."""

    def __init__(self, options: ImageOptions, images: Images) -> None:
        network = NetworkOptions(activation="relu", init="lecun_normal")

        def forward(obs: Array) -> Array:
            x = Linear(network, TRUNK_UNITS)(embed(options, network, images, obs))
            return jnp.tanh(jax.nn.standardize(x))

        super().__init__(forward)


def shifted(images: Images, obs: Array, offsets: Array) -> Array:
    """Windows [B, L, ...] with images moved by `offsets` [B, 2], and edges repeated (Kostrikov et al., 2021)."""
    parts, vector = images.split(obs.reshape(math.prod(obs.shape[:2]), -1))

    def move(window: Array, offset: Array) -> Array:
        rows, columns = (
            jnp.clip(jnp.arange(window.shape[1 + i]) + offset[i], 0, window.shape[1 + i] - 1) for i in (0, 1)
        )
        return window[:, rows][:, :, columns]

    parts = [jax.vmap(move)(x.reshape(*obs.shape[:2], *x.shape[1:]), offsets).reshape(x.shape) for x in parts]
    return images.join(parts, vector).reshape(obs.shape)


def _layers(options: ImageOptions, sides: tuple[int, ...], last_side: int = LAST_SIDE) -> list[tuple[int, int]]:
    """The stride and the channels of each."""
    halvings = max(math.ceil(math.log2(max(sides) / last_side)), options.patch // 2)
    layers = [(2, options.depth * MULTIPLES[min(level, len(MULTIPLES) - 1)]) for level in range(halvings)]
    return layers if options.patch == 2 else [(4, layers[1][1]), *layers[2:]]


def stride_of(options: ImageOptions, sides: tuple[int, ...], last_side: int = LAST_SIDE) -> int:
    """The pixels along a cell of the last layer."""
    return math.prod(stride for stride, _ in _layers(options, sides, last_side))


def feature_maps(options: ImageOptions, network: NetworkOptions, x: Array, last_side: int = LAST_SIDE) -> Array:
    """[B, H, W, C] to the last layer's [B, rows, columns, channels]. Every kernel is 4 × 4."""
    layers, whole = _layers(options, x.shape[1:3], last_side), stride_of(options, x.shape[1:3], last_side)
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % whole), (0, -x.shape[2] % whole), (0, 0)])
    for stride, channels in layers:
        x = _blocks(x, 4) if stride == 4 else patches(_blocks(with_margin(x), 2), 2)
        x = norm_and_activate(network, at_each_cell(network, channels, x))
    return x


def _decoded(options: ImageOptions, network: NetworkOptions, shape: tuple[int, ...], features: Features) -> Array:
    """[B, F] to [B, H, W, C]."""
    layers = _layers(options, shape[:2])
    whole, last = stride_of(options, shape[:2]), layers[-1][1]
    rows, columns = (math.ceil(side / whole) for side in shape[:2])
    x = Linear(network, rows * columns * last)(features).reshape(-1, rows, columns, last)
    inputs = [shape[2], *(channels for _, channels in layers)]
    for level, (stride, _) in reversed(list(enumerate(layers))):
        x, scale = norm_and_activate(network, x), 1.0 if level else 0.1
        x = at_each_cell(network, stride**2 * inputs[level], x if stride == 4 else patches(with_margin(x), 2), scale)
        x = spread(x, 4) if stride == 4 else spread(x, 2)[:, 1:-1, 1:-1]
    return x[:, : shape[0], : shape[1]]


def at_each_cell(network: NetworkOptions, channels: int, x: Array, scale: float = 1.0) -> Array:
    return Linear(network, channels, scale)(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], channels)


def with_margin(x: Array) -> Array:
    return jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])


def _blocks(x: Array, side: int) -> Array:
    """[B, H, W, C] to [B, H / side, W / side, side² × C]."""
    size, rows, columns = len(x), x.shape[1] // side, x.shape[2] // side
    return x.reshape(size, rows, side, columns, -1).swapaxes(2, 3).reshape(size, rows, columns, -1)


def spread(x: Array, side: int) -> Array:
    """The inverse of `_blocks`."""
    size, rows, columns = x.shape[:3]
    return x.reshape(size, rows, columns, side, -1).swapaxes(2, 3).reshape(size, rows * side, columns * side, -1)
