"""Soft actor-critic (Haarnoja et al., 2018)."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from environments.task import Task
from worldmodel.agents.contract import AgentState
from worldmodel.agents.soft import SoftAgent
from worldmodel.config.options.model_free import SACOptions
from worldmodel.maths.pytrees import Hyper, Metrics, Params
from worldmodel.networks.actor_and_critics import Critics
from worldmodel.replay.goals import uniform_or_hindsight
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows


class SAC(SoftAgent):
    def __init__(self, options: SACOptions, task: Task) -> None:
        super().__init__(options, options.actor_network, task)
        self.q = Critics(options.critic_network, options.num_critics)
        self.sampler = uniform_or_hindsight(task, options.batch_size, options.her)

    def init_critic(self, key: Array, obs: Array, action: Array) -> Params:
        return self.q.init(key, obs, action) | self.inputs.init_encoder(key)

    def init(self, key: Array, hyper: Hyper) -> AgentState:
        state = super().init(key, hyper)
        return state._replace(training=state.training | {"target": jax.tree.map(jnp.copy, state.params["critic"])})

    def update(self, state: AgentState, batch: Transition, updates: Array, key: Array) -> tuple[AgentState, Metrics]:
        alpha_key, critic_key, actor_key = jax.random.split(key, 3)
        (params, hyper, training), rows = state, as_rows(batch)
        obs, action, alpha = self.inputs(params, rows.obs), self.actions.to_unit(rows.action), self.alpha(params)

        next_obs = self.inputs(params, rows.next_obs)
        next_action, next_log_probability = self.actor.sample(params["actor"], next_obs, critic_key)
        next_value = self.q(training["target"], next_obs, next_action).min(axis=0) - alpha * next_log_probability
        targets = hyper["reward_scale"] * rows.reward + hyper["gamma"] * ~rows.terminated * next_value

        def value(action: Array) -> Array:
            return self.q(params["critic"], obs, action).min(axis=0)

        losses = {
            "alpha": lambda alpha: self.alpha_loss(alpha, params["actor"], hyper, obs, alpha_key),
            "critic": lambda critic: self.critic_loss(
                critic, self.inputs(params | {"critic": critic}, rows.obs), action, targets
            ),
            "actor": lambda actor: self.actor.loss(actor, alpha, obs, value, actor_key),
        }
        state, metrics = self.descend(state, losses)
        target = optax.incremental_update(state.params["critic"], training["target"], hyper["tau"])
        return state._replace(training=state.training | {"target": target}), metrics

    def critic_loss(self, critic: Params, obs: Array, action: Array, targets: Array) -> tuple[Array, Metrics]:
        q = self.q(critic, obs, action)
        loss = 0.5 * jnp.square(q - targets[None]).mean()
        return loss, {"critic_loss": loss, "q_mean": q.mean()}
