"""The running statistics that models and learners keep among their parameters."""

import jax.numpy as jnp
from jax import Array

from worldmodel.maths.pytrees import Hyper, Params
from worldmodel.maths.scales import Scale, update_robustly, update_statistics
from worldmodel.networks.observations import flatten
from worldmodel.replay.ring import Transition

# The entry of a model's parameters that is kept by `on_rows`, not by the optimiser.
STATISTICS = "statistics"


def with_rows(statistics: Params, rows: Transition, scale_rows: int | None = None) -> Params:
    """The statistics, once their entries `obs` and `reward` have taken in real rows [E, ...].

    Rows whose observations are None leave the first as it is. After `scale_rows` rows, its scales settle: otherwise
    one episode spent far from the others, such as on the body's back, would change what every trained weight means.
    """
    found = {"reward": update_statistics(statistics["reward"], rows.reward[:, None])}
    if rows.obs is not None and "obs" in statistics:
        obs = jnp.concatenate([flatten(rows.obs), flatten(rows.next_obs)])
        if scale_rows:
            found["obs"] = update_robustly(statistics["obs"], obs, statistics["reward"]["count"] >= scale_rows)
        else:
            found["obs"] = update_statistics(statistics["obs"], obs)
    return statistics | found


def network_inputs(statistics: Params, obs: Array, scale_rows: int | None = None) -> Array:
    """Flat observations [..., O], by the statistics of `with_rows`."""
    scale = Scale.of(statistics["obs"])
    return scale.squashed(obs) if scale_rows else scale.standardised(obs)


def fading(statistics: Params, hyper: Hyper) -> Array:
    """The share of a bonus that is left: it falls from 1 to 0 over the first `bonus_steps` real rows."""
    return jnp.maximum(1 - statistics["reward"]["count"] / hyper["bonus_steps"], 0)
