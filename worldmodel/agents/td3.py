"""TD3 (Fujimoto et al., 2018), with the penalties and calibration that make it ReBRAC (Tarasov et al., 2023)."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.lax import stop_gradient

from environments.batch import select
from environments.names import suggest
from environments.task import Task
from worldmodel.agents.continuous import ContinuousAgent
from worldmodel.agents.contract import AgentState, Stage, occasional
from worldmodel.config.options.model_free import TD3FamilyOptions
from worldmodel.errors import InputError
from worldmodel.maths.pytrees import Hyper, Metrics, Params
from worldmodel.maths.replicas import mean_over_replicas
from worldmodel.models.contract import TimeStep
from worldmodel.networks.actor_and_critics import Critics
from worldmodel.networks.images import TRUNK, TRUNK_UNITS, Trunk, images_of, scaled
from worldmodel.networks.layers import MLP
from worldmodel.networks.optimiser import init_optimiser
from worldmodel.replay.goals import uniform_or_hindsight
from worldmodel.replay.offline import DatasetExtras
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows

NETWORKS = ("actor", "critic")


class TD3(ContinuousAgent):
    def __init__(self, options: TD3FamilyOptions, task: Task) -> None:
        super().__init__(options, task)
        self.actor = MLP(options.actor_network, self.actions.size, edac_limit=0.001)
        self.critics = Critics(options.critic_network, options.num_critics)
        self.images = images_of(task, "agent.encoder") if options.encoder == "image" else None
        self.trunk = Trunk(options.image, self.images) if self.images else None
        self.sampler = uniform_or_hindsight(task, options.batch_size, options.her)
        self._seen_by = {name: _entries(task, options, f"{name}_obs_key") for name in NETWORKS}

    def init(self, key: Array, hyper: Hyper) -> AgentState:
        actor_key, critic_key, trunk_key = jax.random.split(key, 3)
        obs, action = jnp.zeros((1, self.inputs.size)), jnp.zeros((1, self.actions.size))
        trunk = {}  # which is kept with the critics, as their loss trains it
        if self.trunk:
            trunk, obs = {TRUNK: self.trunk.init(trunk_key, obs)}, jnp.zeros((1, TRUNK_UNITS))
        params = {
            "actor": self.actor.init(actor_key, obs[:, self._seen_by["actor"]]),
            "critic": self.critics.init(critic_key, obs[:, self._seen_by["critic"]], action) | trunk,
        }
        training = {name: init_optimiser(params[name], self.options.optimiser) for name in NETWORKS}
        training |= {"targets": jax.tree.map(jnp.copy, params), "bc_shares": jnp.ones(2)}  # of β_a and β_c
        return AgentState(params | self.inputs.init(), hyper, training)

    def starting_from(self, state: AgentState, stored: dict[str, Params]) -> AgentState:
        state = super().starting_from(state, stored)
        return state._replace(training=state.training | {"targets": {name: state.params[name] for name in NETWORKS}})

    def act(self, state: AgentState, carry: None, timestep: TimeStep, key: Array, explore: bool) -> tuple[None, Array]:
        action = self.policy(state.params["actor"], self.features(state.params, timestep.obs))
        if explore:
            action += state.hyper["expl_noise"] * jax.random.normal(key, action.shape)
        return None, self.for_environment(action)

    def on_stage(self, state: AgentState, stage: Stage) -> AgentState:
        """Online, the actor's penalty decays and the critics' is off."""
        decayed = jnp.clip(1 - stage.progress, state.hyper["min_decay_coef"], 1)
        training = state.training | {"bc_shares": jnp.where(stage.online, jnp.array([decayed, 0]), 1)}
        for name in NETWORKS if self.options.reset_opts else ():
            training[name] = select(stage.entering, jax.tree.map(jnp.zeros_like, training[name]), training[name])
        return state._replace(training=training)

    def update(self, state: AgentState, batch: Transition, updates: Array, key: Array) -> tuple[AgentState, Metrics]:
        target_key, random_key = jax.random.split(key)
        rows, hyper, shares = as_rows(batch), state.hyper, state.training["bc_shares"]
        obs, action = self.features(state.params, rows.obs), self.actions.to_unit(rows.action)
        actor_bc, critic_bc = shares[0] * hyper["actor_bc_coef"], shares[1] * hyper["critic_bc_coef"]

        targets = self.targets(state, rows, critic_bc, jax.random.normal(target_key, action.shape))

        def critic_loss(critic: Params) -> tuple[Array, Metrics]:
            return self.critic_loss(critic, self.features(state.params | {"critic": critic}, rows.obs), action, targets)

        state, metrics = self.descend(state, "critic", critic_loss)

        def update_actor(state: AgentState) -> tuple[AgentState, Metrics]:
            critic = state.params["critic"]
            state, metrics = self.descend(state, "actor", lambda x: self.actor_loss(x, critic, obs, action, actor_bc))
            networks = {name: state.params[name] for name in NETWORKS}
            moved = optax.incremental_update(networks, state.training["targets"], hyper["tau"])
            chance = jnp.square(jax.random.uniform(random_key, action.shape, minval=-1) - action).sum(axis=1).mean()
            return state._replace(training=state.training | {"targets": moved}), metrics | {"bc_error_random": chance}

        state, actor_metrics = occasional((updates + 1) % self.options.policy_delay == 0, update_actor, state)
        return state, metrics | actor_metrics | {"actor_bc_coef": actor_bc, "critic_bc_coef": critic_bc}

    def targets(self, state: AgentState, rows: Transition, critic_bc: Array, noise: Array) -> Array:
        """[B]."""
        hyper, slow, next_obs = state.hyper, state.training["targets"], self.features(state.params, rows.next_obs)
        smoothing = jnp.clip(hyper["policy_noise"] * noise, -hyper["noise_clip"], hyper["noise_clip"])
        next_action = jnp.clip(self.policy(slow["actor"], next_obs) + smoothing, -1, 1)
        next_value = self.q(slow["critic"], next_obs, next_action).min(axis=0)
        known: DatasetExtras | None = rows.extras
        if known is not None:
            distance = jnp.square(next_action - self.actions.to_unit(known.next_action)).sum(axis=1)
            next_value -= critic_bc * known.has_next_action * distance
        reward = hyper["reward_scale"] * rows.reward + hyper["reward_shift"]
        targets = reward + hyper["gamma"] * ~rows.terminated * next_value
        return targets if known is None or known.return_to_go is None else jnp.maximum(targets, known.return_to_go)

    def critic_loss(self, critic: Params, obs: Array, action: Array, targets: Array) -> tuple[Array, Metrics]:
        q = self.q(critic, obs, action)
        loss = jnp.square(q - targets[None]).mean(axis=1).sum()
        return loss, {"critic_loss": loss, "q_mean": q.mean(), "q_min_mean": q.min(axis=0).mean()}

    def actor_loss(
        self, actor: Params, critic: Params, obs: Array, stored: Array, actor_bc: Array
    ) -> tuple[Array, Metrics]:
        action = self.policy(actor, obs)
        values = self.q(critic, obs, action)
        q = values[0] if self.options.actor_q == "first" else values.min(axis=0)
        magnitude = (
            jnp.maximum(mean_over_replicas(stop_gradient(jnp.abs(q).mean())), 1e-8) if self.options.normalize_q else 1
        )
        penalty = jnp.square(action - stored).sum(axis=1).mean()
        loss = actor_bc * penalty - q.mean() / magnitude
        return loss, {"actor_loss": loss, "bc_error": penalty, "bc_error_per_action": penalty / self.actions.size}

    def features(self, params: Params, obs: Array) -> Array:
        inputs = self.inputs(params, obs)
        return (
            self.trunk(params["critic"][TRUNK], scaled(self.images, inputs)) if self.trunk and self.images else inputs
        )

    def policy(self, actor: Params, obs: Array) -> Array:
        return jnp.tanh(self.actor(actor, obs[:, self._seen_by["actor"]]))

    def q(self, critic: Params, obs: Array, action: Array) -> Array:
        """[K, B]."""
        return self.critics(critic, obs[:, self._seen_by["critic"]], action)


def _entries(task: Task, options: TD3FamilyOptions, option: str) -> slice:
    key, known = getattr(options, option), task.obs_entries
    if key is not None and key not in known:
        hint = suggest(key, known) if known else "its observations are not dicts"
        raise InputError(f"agent.{option}: this environment has no entry {key!r}; {hint}")
    return slice(None) if key is None else known[key].place
