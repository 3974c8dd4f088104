"""Planning by the gradient of a plan's return through the model, from the rest of the last plan."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from environments.task import Task
from worldmodel.config.options.learners import GradientPlannerOptions
from worldmodel.maths.pytrees import Hyper, State
from worldmodel.networks.actions import ActionScale, continuous_actions
from worldmodel.planners.contract import Imagination, Planner, is_sane, repeated

LAST_STEP_SIZE = 0.02  # as a share of the first


def descended(cost: Callable[[Array], Array], plan: Array, steps: int, step_size: Array | float) -> Array:
    """The plan, in [−1, 1], after so many steps of Adam down its cost, each projected back into the bounds."""
    adam = optax.adam(optax.cosine_decay_schedule(step_size, steps, LAST_STEP_SIZE), b2=0.99, eps=1e-12)

    def step(_: Array, now: tuple[Array, optax.OptState]) -> tuple[Array, optax.OptState]:
        plan, state = now
        gradient = jax.grad(cost)(plan)
        change, state = adam.update(jnp.where(is_sane(gradient), gradient, 0), state)
        return optax.projections.projection_box(plan + change, -1, 1), state

    return jax.lax.fori_loop(0, steps, step, (plan, adam.init(plan)))[0]


def moved_up(steps: Array) -> Array:
    """[H, ...], one step later. The last is repeated."""
    return jnp.concatenate([steps[1:], steps[-1:]])


class GradientPlanner(Planner):
    """It improves N plans [H, E, N, A] in [−1, 1]: the rest of its last one, and those that the learner proposes."""

    Options = GradientPlannerOptions

    def __init__(self, options: GradientPlannerOptions, task: Task) -> None:
        super().__init__(options, task)
        self.scale = ActionScale(continuous_actions(task.action_space, "agent.planner: gradient", instead="mcts"))

    def initial_memory(self, num_envs: int) -> Array:
        return jnp.zeros((num_envs, self.options.horizon, self.scale.size))

    def act(
        self, world: Imagination, hyper: Hyper, state: State, memory: Array, key: Array, explore: bool
    ) -> tuple[Array, Array]:
        (envs, horizon, size), proposals = memory.shape, self.options.policy_samples
        policy_key, model_key, noise_key = jax.random.split(key, 3)
        proposed = self.scale.to_unit(world.play(repeated(state, proposals), horizon, policy_key).actions)
        proposed = jnp.clip(jnp.nan_to_num(proposed), -1, 1).reshape(horizon, envs, proposals, size)
        plans, starts = (
            jnp.concatenate([memory.swapaxes(0, 1)[:, :, None], proposed], axis=2),
            repeated(state, proposals + 1),
        )

        def returns(plans: Array) -> Array:
            rollout = world.imagine(starts, self.scale.from_unit(plans.reshape(horizon, -1, size)), model_key)
            return world.returns(rollout).reshape(envs, -1)

        plans = descended(lambda x: -returns(x).sum(), plans, self.options.iterations, hyper["step_size"])
        found = returns(plans)
        best = plans[:, jnp.arange(envs), jnp.where(is_sane(found), found, -jnp.inf).argmax(axis=1)]
        action = best[0] + explore * hyper["std"] * jax.random.normal(noise_key, (envs, size))
        return moved_up(best).swapaxes(0, 1), self.scale.from_unit(action)
