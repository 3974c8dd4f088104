"""Gradient steps: by AdamW as Young et al. have it, or by DreamerV3's LaProp."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from worldmodel.config.options.networks import OptimiserOptions
from worldmodel.maths.kernels import Flat, global_norm, once_known
from worldmodel.maths.pytrees import Hyper, Params
from worldmodel.maths.replicas import mean_over_replicas
from worldmodel.networks.layers import after_power_iteration

ADAMW = OptimiserOptions()


class Descent(NamedTuple):
    params: dict[str, Params]
    optimisers: dict[str, Any]
    found: Any  # the loss's second result
    gradient_norm: Array


def descend(
    part: str,
    loss: Callable[[Params], tuple[Array, Any]],
    params: dict[str, Params],
    optimisers: dict[str, Any],
    hyper: Hyper,
    options: OptimiserOptions = ADAMW,
) -> Descent:
    """One step of `params[part]` down its loss, at `hyper`'s step size `PART_lr`, or else its `lr`."""
    gradients, found = jax.grad(loss, has_aux=True)(params[part])
    hyper = hyper | {"lr": hyper[f"{part}_lr"]} if f"{part}_lr" in hyper else hyper
    stepped, optimiser = optimiser_step(params[part], optimisers[part], gradients, hyper, options)
    norm = global_norm(mean_over_replicas(gradients))
    return Descent(params | {part: stepped}, optimisers | {part: optimiser}, found, norm)


def init_optimiser(params: Params, options: OptimiserOptions = ADAMW) -> optax.OptState:
    return _direction(options, options.traced()).init(params)


def optimiser_step(
    params: Params, state: optax.OptState, gradients: Params, hyper: Hyper, options: OptimiserOptions = ADAMW
) -> tuple[Params, optax.OptState]:
    """x ← x − lr·direction − weight_decay·x, with `hyper`'s `lr` and `optimiser`."""
    lr, traced, gradients = hyper["lr"], hyper["optimiser"], mean_over_replicas(gradients)
    if options.clip_norm:
        gradients, _ = optax.clip_by_global_norm(options.clip_norm).update(gradients, optax.EmptyState())
    updates = (state[-1] if options.method == "laprop" else state).count
    if options.warm_up:
        lr *= jnp.minimum(updates / options.warm_up, 1)
    if options.halving:
        lr /= 1 + updates / options.halving
    lr = once_known(gradients, lr)
    direction, state = _direction(options, traced).update(gradients, state, params)
    change = optax.tree.add_scale(optax.tree.scale(-lr, direction), -traced["weight_decay"], params)
    return after_power_iteration(optax.apply_updates(params, change)), state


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


class Frozen:
    """The pieces of one part that training must leave as they are, named by paths such as `model.encoder`."""

    def __init__(self, part: str, paths: Iterable[str]) -> None:
        self._paths = [path.split(".")[1:] for path in paths if path.split(".")[0] == part]

    def without_gradient(self, params: Params) -> Params:
        return self.restored(params, params, jax.lax.stop_gradient)

    def restored(self, new: Params, old: Params, change: Callable[[Any], Any] = lambda x: x) -> Params:
        """`new`, with the frozen pieces of `old`. A zero gradient is not enough, as weights also decay."""

        def restore(new: Params, old: Params, path: list[str]) -> Params:
            if not path:
                return change(old)
            return new | {name: restore(new[name], old[name], path[1:]) for name in new if name.lower() == path[0]}

        for path in self._paths:
            new = restore(new, old, path)
        return new
