"""What happens to a run between blocks of the loop: an evaluation, or a round of population-based training."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.loop.build import Setup
from worldmodel.loop.evaluation import evaluate, evaluate_members, is_finite, summarised
from worldmodel.loop.keys import Stream, stream_key
from worldmodel.loop.loop import RunState
from worldmodel.loop.open_loop import model_errors
from worldmodel.loop.tally import Tally
from worldmodel.maths.pytrees import Metrics
from worldmodel.maths.replicas import from_all_replicas, mean_over_replicas
from worldmodel.models.contract import TrainedModel


def measure(setup: Setup, state: RunState, iteration: Array) -> tuple[Metrics, Tally]:
    """An evaluation with the training metrics since the last one, and a fresh tally."""
    key, agent, options = jax.random.wrap_key_data(state.key), setup.agent, setup.config.eval
    metrics = state.tally.read() | ({"regret": state.successes.regret()} if state.successes else {})
    if setup.has_environment:
        own = stream_key(key, Stream.EVALUATION, iteration)
        episodes_key = own if options.seed is None else jax.random.key(jnp.uint32(options.seed))
        metrics |= (evaluate_members if agent.member else evaluate)(setup, state.agent, episodes_key)
        if options.model_errors and isinstance(agent.model, TrainedModel):
            metrics |= model_errors(setup, agent.model, state.agent, stream_key(key, Stream.DREAM, iteration))

    numbers = state.agent.params, mean_over_replicas(state.tally.updates.values)
    fault = {"fault": from_all_replicas(state.fault[None]).max()}
    if not (population := setup.config.population):
        return metrics | fault | {"finite": is_finite(numbers)}, state.tally.cleared()
    searched = population.ranges(setup.config.agent)
    metrics = summarised(metrics) | {f"member_{name}": state.agent.hyper[name] for name in searched}
    if state.tally.descent is not None:
        metrics["member_parent"] = jnp.arange(population.size) + state.tally.descent
    return metrics | fault | {"finite": jax.vmap(is_finite)(state.agent.params).any()}, state.tally.cleared()


def select_members(setup: Setup, state: RunState, iteration: Array) -> RunState:
    """One round of selection. It plays its own episodes, so the reported scores are not the ones that chose."""
    population: Any = setup.agent
    episodes_key, key = jax.random.split(stream_key(jax.random.wrap_key_data(state.key), Stream.SELECTION, iteration))
    training = replace(setup, eval_task=setup.task)  # a held-out task must not steer the search
    scores = evaluate_members(training, state.agent, episodes_key, population.options.pbt.episodes)["score"]
    agent, parents = population.on_scores(state.agent, scores, key)
    members: Any = jnp.arange(population.size)
    descent = (members + state.tally.descent)[parents] - members
    # A copy takes over its parent's running losses too: its own may be NaN.
    losses = state.tally.updates._replace(values=jax.tree.map(lambda x: x[parents], state.tally.updates.values))
    return state._replace(agent=agent, tally=state.tally._replace(descent=descent, updates=losses))
