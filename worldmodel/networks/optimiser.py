"""The paper's optimiser: Adam, with a weight decay that the step size does not scale."""

from typing import Any

import optax

from worldmodel.networks.mlp import Params

# A section's traced options, nested as in the config: scalar arrays that a sweep can vary without compiling.
Hyper = dict[str, Any]


def init_optimiser(params: Params) -> optax.OptState:
    return optax.scale_by_adam().init(params)


def optimiser_step(
    params: Params, state: optax.OptState, gradients: Params, hyper: Hyper
) -> tuple[Params, optax.OptState]:
    """x ← x − lr·m̂/(√v̂ + eps) − weight_decay·x, with `hyper`'s `lr` and `optimiser`."""
    options = hyper["optimiser"]
    direction, state = optax.scale_by_adam(options["b1"], options["b2"], options["eps"]).update(gradients, state)
    change = optax.tree.add_scale(optax.tree.scale(-hyper["lr"], direction), -options["weight_decay"], params)
    return optax.apply_updates(params, change), state
