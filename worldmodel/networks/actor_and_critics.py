"""The networks of SAC and its relatives, over actions in [−1, 1]."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.config.options.networks import NetworkOptions
from worldmodel.maths.distributions import squashed_gaussian
from worldmodel.maths.pytrees import Metrics, Params
from worldmodel.networks.layers import MLP


class Critics:
    """K separately initialised Q networks."""

    def __init__(self, options: NetworkOptions, count: int, output_scale: float = 1.0) -> None:
        self._network = MLP(options, 1, output_scale)
        self._count = count

    def init(self, key: Array, obs: Array, action: Array) -> Params:
        keys = jax.random.split(key, self._count)
        return {f"q{number}": self._network.init(key, obs, action) for number, key in enumerate(keys)}

    def __call__(self, params: Params, obs: Array, action: Array) -> Array:
        """[K, B]."""
        return jnp.stack([self._network(params[f"q{number}"], obs, action)[:, 0] for number in range(self._count)])


class SquashedActor(MLP):
    """A Gaussian policy, squashed by tanh."""

    def __init__(self, options: NetworkOptions, actions: int, output_scale: float = 1.0) -> None:
        super().__init__(options, 2 * actions, output_scale, edac_limit=0.001)
        self.actions = actions

    def sample(self, params: Params, obs: Array, key: Array, noisy: bool = True) -> tuple[Array, Array]:
        """Actions [B, A] through which a gradient passes, and their log-probabilities [B]. Without noise, the mode."""
        shape = (len(obs), self.actions)
        return squashed_gaussian(self(params, obs), jax.random.normal(key, shape) if noisy else jnp.zeros(shape))

    def loss(
        self,
        params: Params,
        alpha: Array | float,
        obs: Array,
        value: Callable[[Array], Array],
        key: Array,
        weights: Array | float = 1.0,
    ) -> tuple[Array, Metrics]:
        """The weighted mean of α · log π(a | s) − value(a), for sampled actions [B, A]."""
        action, log_probability = self.sample(params, obs, key)
        loss = jnp.mean(weights * (alpha * log_probability - value(action)))
        return loss, {"actor_loss": loss, "actor_entropy": -log_probability.mean()}

    def temperature_loss(self, alpha: Params, entropy: Array, target: Array) -> tuple[Array, Metrics]:
        """α · (entropy − target · A), which lowers α while the entropy is above its target for each dimension."""
        loss = jnp.exp(alpha["log"]) * (entropy - target * self.actions)
        return loss, {"alpha_loss": loss, "alpha": jnp.exp(alpha["log"])}


def alpha_of(params: Params) -> Array | float:
    """The temperature, which is 0 where the entropy bonus is off."""
    return jnp.exp(params["alpha"]["log"]) if "alpha" in params else 0.0
