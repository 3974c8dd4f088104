"""A predictive safety filter (Wabersich and Zeilinger, 2021), which tries a few actions in the model.

Actions are the machine's numbers here, [K, A]. A plant's inputs follow them, and are left as they are.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.stats import qmc

from environments.spaces.actions import Actions
from worldmodel.planners.limits import Limits

MARGIN = 3.0  # deviations of the model's recent errors, by which the limits are drawn in
SHARES_OF_FALLBACK = np.linspace(0, 1, 9)[1:, None]
SHARES_OF_OTHERS = (0.04, 0.12, 0.35, 1.0)  # of the way to each
OTHERS = 9  # actions that are spread over the space
FAR_LESS = 0.5  # of the harm that the fallback would do


class Shield:
    def __init__(self, limits: Limits, actions: Actions) -> None:
        self.limits, self._count = limits, len(limits.low)
        self._whole = actions.whole[None, : self._count]
        spread = qmc.Halton(self._count, scramble=False).random(OTHERS - 1)
        self._others = limits.low + np.vstack([spread, np.ones(self._count)]) * (limits.high - limits.low)

    def allowed(self, actions: Array, last: Array, has_last: Array) -> Array:
        """Within the bounds, and within `max_change` of the `last` [1, A]."""
        own, inputs = jnp.split(actions, [self._count], axis=1)
        own = self.limits.allowed(own, jnp.broadcast_to(last[:, : self._count], own.shape), has_last)
        return jnp.concatenate([jnp.where(self._whole, jnp.round(own), own), inputs], axis=1)

    def candidates(self, wanted: Array, fallback: Array | None) -> Array:
        """The `wanted` action [1, A] comes first, then others, and last those on the way to any `fallback`."""
        others = jnp.repeat(wanted, OTHERS, axis=0).at[:, : self._count].set(self._others)
        found = [wanted, *(wanted + share * (others - wanted) for share in SHARES_OF_OTHERS)]
        if fallback is not None:
            found.append(wanted * (1 - SHARES_OF_FALLBACK) + fallback * SHARES_OF_FALLBACK)
        return jnp.concatenate(found)

    def choice(self, candidates: Array, forecast: Callable[[Array], Array], errors: Array, has_fallback: bool) -> Array:
        """The number of the safe candidate nearest to the first, if possible on the way to the fallback.

        If none is safe, it is the fallback, unless another does far less harm.
        `forecast` gives each one's coming observations [K, H, O], and `errors` [O] the deviation of its errors.
        """
        obs = forecast(candidates)
        excess = self.limits.excess(obs, MARGIN * errors[None, None]) / jnp.maximum(errors, 1e-9)[None, None]
        harm = jnp.nan_to_num(excess.sum(axis=(1, 2)), nan=jnp.inf)
        widths = np.maximum(self.limits.high - self.limits.low, 1e-30)[None]
        distances = jnp.square((candidates - candidates[:1])[:, : self._count] / widths).sum(axis=1)
        least_harmful = harm.argmin()
        if has_fallback:
            distances = distances.at[1 : -len(SHARES_OF_FALLBACK)].add(self._count)  # which no distance exceeds
            least_harmful = jnp.where(harm.min() < FAR_LESS * harm[-1], least_harmful, len(harm) - 1)
        return jnp.where((harm == 0).any(), jnp.where(harm == 0, distances, jnp.inf).argmin(), least_harmful)
