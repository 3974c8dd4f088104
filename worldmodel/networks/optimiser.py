"""AdamW as the paper has it, and DreamerV3's LaProp."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from worldmodel.config.options.networks import OptimiserOptions
from worldmodel.maths.parts import mean_over_parts
from worldmodel.maths.platform import on_cpu
from worldmodel.networks.flat import Flat
from worldmodel.networks.layers import Params
from worldmodel.networks.spectral import after_power_iteration

# A section's traced options, nested as in the config: scalar arrays that a sweep can vary without compiling.
Hyper = dict[str, Any]

ADAMW = OptimiserOptions()
LARGE_TENSOR = 4096


def init_optimiser(params: Params, options: OptimiserOptions = ADAMW) -> optax.OptState:
    return _direction(options, options.traced()).init(params)


def optimiser_step(
    params: Params, state: optax.OptState, gradients: Params, hyper: Hyper, options: OptimiserOptions = ADAMW
) -> tuple[Params, optax.OptState]:
    """x ← x − lr·direction − weight_decay·x, with `hyper`'s `lr` and `optimiser`."""
    lr, traced, gradients = hyper["lr"], hyper["optimiser"], mean_over_parts(gradients)
    if options.clip_norm:
        gradients, _ = optax.clip_by_global_norm(options.clip_norm).update(gradients, optax.EmptyState())
    if options.warm_up:
        updates = (state[-1] if options.method == "laprop" else state).count
        lr *= jnp.minimum(updates / options.warm_up, 1)
    lr = _after(gradients, lr)
    direction, state = _direction(options, traced).update(gradients, state, params)
    change = optax.tree.add_scale(optax.tree.scale(-lr, direction), -traced["weight_decay"], params)
    return after_power_iteration(optax.apply_updates(params, change)), state


def gradient_norm(gradients: Params) -> Array:
    """Small tensors are joined, to save kernels. Large ones are not, to save a copy."""
    leaves = [x.ravel() for x in jax.tree.leaves(mean_over_parts(gradients))]
    small = jnp.concatenate([jnp.zeros(0), *(x for x in leaves if x.size < LARGE_TENSOR)])
    # Halving keeps these squares apart from Adam's, which XLA would otherwise store to share them.
    return 2 * jnp.sqrt(sum(jnp.square(x / 2).sum() for x in (small, *(x for x in leaves if x.size >= LARGE_TENSOR))))


def _after(gradients: Params, number: Array) -> Array:
    """`number`, once every gradient is known. Otherwise XLA copies the weights, in case one still needs them."""
    return number + 0 * sum(x.ravel()[0] for x in jax.tree.leaves(gradients) if x.ndim > 1) if on_cpu() else number


def _direction(options: OptimiserOptions, traced: Hyper) -> optax.GradientTransformation:
    make = laprop if options.method == "laprop" else optax.scale_by_adam
    return make(traced["b1"], traced["b2"], traced["eps"])


def laprop(b1: float, b2: float, eps: float) -> optax.GradientTransformation:
    """Clip each tensor's gradient to 0.3 of its weights' norm, divide by its running size, then average."""
    chain = optax.chain(optax.scale_by_rms(b2, eps, eps_in_sqrt=False, bias_correction=True), optax.ema(b1))

    def update(gradients: Params, state: optax.OptState, params: Params) -> tuple[Params, optax.OptState]:
        flat = Flat(params)
        gradient = flat.pack(gradients)
        # Optax's adaptive clipping works unit by unit.
        largest = 0.3 * jnp.maximum(flat.tensor_norms(flat.pack(params)), 1e-3)
        direction, state = chain.update(gradient * (largest / jnp.maximum(flat.tensor_norms(gradient), largest)), state)
        return flat.unpack(direction), state

    return optax.GradientTransformation(lambda params: chain.init(Flat(params).pack(params)), update)
