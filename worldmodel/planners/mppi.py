"""MPPI (Williams et al., 2017) as TD-MPC uses it. Each sequence of actions meets one sample of the model."""

import jax
import jax.numpy as jnp
from jax import Array

from environments.task import Task
from worldmodel.config.options.learners import MPPIOptions
from worldmodel.maths.pytrees import Hyper, State
from worldmodel.networks.actions import ActionScale, continuous_actions
from worldmodel.planners.contract import Imagination, Planner, is_sane, repeated


class MPPI(Planner):
    """It plans N sequences of H actions [H, E, N, A] in [−1, 1], and remembers the rest of their mean."""

    Options = MPPIOptions

    def __init__(self, options: MPPIOptions, task: Task) -> None:
        super().__init__(options, task)
        self.scale = ActionScale(continuous_actions(task.action_space, "agent.planner: mppi", instead="mcts"))

    def initial_memory(self, num_envs: int) -> Array:
        return jnp.zeros((num_envs, self.options.horizon, self.scale.size))

    def act(
        self, world: Imagination, hyper: Hyper, state: State, memory: Array, key: Array, explore: bool
    ) -> tuple[Array, Array]:
        (envs, horizon, size), options = memory.shape, self.options
        policy_key, search_key, noise_key = jax.random.split(key, 3)
        starts, proposed = repeated(state, options.samples), jnp.zeros((horizon, envs, options.policy_samples, size))
        if options.policy_samples:
            actions = world.play(repeated(state, options.policy_samples), horizon, policy_key).actions
            proposed = jnp.nan_to_num(self.scale.to_unit(actions)).reshape(proposed.shape)

        def refit(normal: tuple[Array, Array], keys: Array) -> tuple[tuple[Array, Array], None]:
            mean, std = normal
            noise = jax.random.normal(keys[0], (horizon, envs, options.samples - options.policy_samples, size))
            plans = jnp.clip(jnp.concatenate([mean + std * noise, proposed], axis=2), -1, 1)
            rollout = world.imagine(starts, self.scale.from_unit(plans.reshape(horizon, -1, size)), keys[1])
            weights = sequence_weights(world.returns(rollout).reshape(envs, -1), hyper["temperature"])[None, :, :, None]
            mean = (weights * plans).sum(axis=2, keepdims=True)
            std = jnp.sqrt((weights * jnp.square(plans - mean)).sum(axis=2, keepdims=True))
            return (mean, jnp.maximum(std, hyper["min_std"])), None

        mean = memory.swapaxes(0, 1)[:, :, None]
        keys = jax.random.split(search_key, (options.iterations, 2))
        (mean, std), _ = jax.lax.scan(refit, (mean, jnp.full_like(mean, hyper["std"])), keys)
        action = mean[0, :, 0] + explore * std[0, :, 0] * jax.random.normal(noise_key, (envs, size))
        rest = jnp.concatenate([mean[1:], jnp.zeros_like(mean[:1])])
        return rest[:, :, 0].swapaxes(0, 1), self.scale.from_unit(action)


def sequence_weights(returns: Array, temperature: Array) -> Array:
    """[E, N]. Dividing by the returns' spread lets one temperature serve rewards of any size.

    A rollout that blew up gets no weight. If all did, they weigh the same.
    """
    usable = is_sane(returns)
    returns, usable = jnp.where(usable, returns, 0), usable | ~usable.any(axis=1, keepdims=True)
    advantages = returns - returns.max(axis=1, keepdims=True, where=usable, initial=-jnp.inf)
    spread = advantages.std(axis=1, keepdims=True, where=usable)
    return jax.nn.softmax(advantages / (spread + 1e-12) / temperature, where=usable)
