"""Many members of one agent, over one replay; and population-based training (Jaderberg et al., 2017)."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.agents.contract import Agent, AgentState, Stage, decide
from worldmodel.config.options.population import PopulationOptions
from worldmodel.maths.pytrees import Hyper, Metrics, PyTree
from worldmodel.models.contract import TimeStep
from worldmodel.replay.ring import Transition


class Population(Agent):
    """Every leaf of its state, and every metric, has a leading axis [P]. Member p acts in environments pE to pE + E."""

    member: Agent

    def __init__(self, member: Agent, options: PopulationOptions, ranges: dict[str, list[float]]) -> None:
        self.member = member
        self.options, self.task = options, member.task
        self.size = options.size
        self.ranges = ranges
        own: Any = member.sampler
        self.sampler = _OfOneMember(
            own if options.shared_batch else replace(own, batch_size=own.batch_size * self.size)
        )

    def init(self, key: Array, hyper: Hyper) -> AgentState:
        def init_one(key: Array) -> AgentState:
            init_key, search_key = jax.random.split(key)
            shares = jax.random.uniform(search_key, (len(self.ranges),))
            drawn = {
                name: _within(name, limits, share)
                for (name, limits), share in zip(self.ranges.items(), shares, strict=True)
            }
            return self.member.init(init_key, hyper | drawn)

        return jax.vmap(init_one)(jax.random.split(key, self.size))

    def act(self, state: AgentState, carry: None, timestep: TimeStep, key: Array, explore: bool) -> tuple[None, Array]:
        def act_one(state: AgentState, timestep: TimeStep, key: Array) -> Array:
            return decide(self.member, state, None, timestep, key, explore).action

        actions = jax.vmap(act_one)(state, self._by_member(timestep), jax.random.split(key, self.size))
        actions = jax.lax.collapse(actions, 0, 2)
        # A member that has diverged must not write NaN into the replay of the others.
        return None, jnp.where(jnp.isnan(actions), timestep.last_action, actions)

    def on_rows(self, state: AgentState, rows: Transition) -> AgentState:
        return jax.vmap(self.member.on_rows, (0, None))(state, rows)

    def on_dataset(self, state: AgentState, rows: Transition) -> AgentState:
        return jax.vmap(self.member.on_dataset, (0, None))(state, rows)

    def on_stage(self, state: AgentState, stage: Stage) -> AgentState:
        return jax.vmap(self.member.on_stage, (0, None))(state, stage)

    def update(self, state: AgentState, batch: Transition, updates: Array, key: Array) -> tuple[AgentState, Metrics]:
        batches, axis = (batch, None) if self.options.shared_batch else (self._by_member(batch), 0)
        keys = jax.random.split(key, self.size)
        return jax.vmap(self.member.update, (0, axis, None, 0))(state, batches, updates, keys)

    def on_scores(self, state: AgentState, scores: Array, key: Array) -> tuple[AgentState, Array]:
        """The worst members become perturbed copies of the best. Also gives each member's parent [P]."""
        assert self.options.pbt is not None
        count, spread = self.options.replaced, self.options.pbt.perturbation
        choice_key, factor_key = jax.random.split(key)
        ranking = jnp.argsort(jnp.where(jnp.isfinite(scores), -scores, jnp.inf))
        worst = ranking[-count:]
        parents = jnp.arange(self.size).at[worst].set(jax.random.choice(choice_key, ranking[:count], (count,)))
        state = jax.tree.map(lambda x: x[parents], state)

        factors = jax.random.uniform(factor_key, (len(self.ranges), count), minval=1 - spread, maxval=1 + spread)
        perturbed = {
            name: state.hyper[name].at[worst].set(_perturbed(name, limits, state.hyper[name][worst], factor))
            for (name, limits), factor in zip(self.ranges.items(), factors, strict=True)
        }
        return state._replace(hyper=state.hyper | perturbed), parents

    def _by_member(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x.reshape(self.size, -1, *x.shape[1:]), tree)


class _OfOneMember:
    """The members' sampler, with the first member's options."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.needs_episodes = sampler.needs_episodes

    def __call__(
        self, key: Array, ring: Transition, cursor: Any, index: PyTree = None, hyper: PyTree = None
    ) -> Transition:
        return self._sampler(key, ring, cursor, index, jax.tree.map(lambda x: x[0], hyper))


def _within(name: str, limits: list[float], share: Array) -> Array:
    """Log-uniform; for γ, it is 1 − γ that is."""
    low, high = (1 - limit if name == "gamma" else limit for limit in limits)
    value = low * (high / low) ** share
    return jnp.clip(1 - value if name == "gamma" else value, *limits)


def _perturbed(name: str, limits: list[float], value: Array, factor: Array) -> Array:
    """For γ = 1 − exp(−g), the factor multiplies g."""
    return jnp.clip(1 - (1 - value) ** factor if name == "gamma" else value * factor, *limits)
