"""Gumbel MuZero's search (Danihelka et al., 2022), by mctx. Each edge of the tree holds one sample of the model."""

import jax
import jax.numpy as jnp
import mctx
from jax import Array

from environments.spaces.masks import or_all
from environments.task import Task
from worldmodel.config.options.learners import MCTSOptions
from worldmodel.maths.pytrees import Hyper, State
from worldmodel.networks.actions import discrete_actions
from worldmodel.planners.contract import Imagination, Planner, is_sane


class MCTS(Planner):
    Options = MCTSOptions

    def __init__(self, options: MCTSOptions, task: Task) -> None:
        super().__init__(options, task)
        self.num_actions = discrete_actions(task.action_space, "agent.planner: mcts", instead="mppi").n

    def act(
        self, world: Imagination, hyper: Hyper, state: State, memory: None, key: Array, explore: bool
    ) -> tuple[None, Array]:
        def value_of(state: State, key: Array) -> Array:
            steps = self.options.rollout_steps
            return world.returns(world.play(state, steps, key)) if steps else world.value(state)

        def expand(
            _: None, key: Array, action: Array, node: tuple[State, Array]
        ) -> tuple[mctx.RecurrentFnOutput, tuple]:
            step_key, value_key = jax.random.split(key)
            next_state, reward, discount = world.step(node[0], action, step_key)
            prior, value = world.logits(next_state), value_of(next_state, value_key)
            # One NaN would spread to the whole tree. A step that blew up ends there, and backs up the root's value.
            sane = is_sane(reward) & is_sane(discount) & is_sane(value) & ~jnp.isnan(prior).any(axis=-1)
            return mctx.RecurrentFnOutput(
                reward=jnp.where(sane, reward, root.value),
                discount=jnp.where(sane, discount, 0),
                prior_logits=jnp.where(sane[:, None], prior, 0),
                value=jnp.where(sane, value, 0),
            ), (next_state, sane)

        def weigh_values(tree: mctx.Tree, node: Array) -> Array:
            """mctx's own weights, except that a step which blew up is the last choice."""
            weighed = mctx.qtransform_completed_by_mix_value(tree, node, value_scale=hyper["value_scale"])
            children = tree.children_index[node]
            return jnp.where((children == tree.UNVISITED) | tree.embeddings[1][children], weighed, -1e6)

        root_key, search_key = jax.random.split(key)
        value = value_of(state, root_key)
        value = jnp.where(is_sane(value), value, world.value(state))
        root = mctx.RootFnOutput(
            prior_logits=world.logits(state, world.root_mask),
            value=value,
            embedding=(state, jnp.ones(len(value), bool)),
        )
        with jax.numpy_rank_promotion("allow"):  # mctx relies on it
            found = mctx.gumbel_muzero_policy(
                None,
                search_key,
                root,
                expand,
                self.options.simulations,
                invalid_actions=None if world.root_mask is None else ~or_all(world.root_mask),
                max_depth=self.options.max_depth,
                qtransform=weigh_values,
                max_num_considered_actions=min(self.num_actions, 16),
                gumbel_scale=float(explore),
            )
        return None, found.action
