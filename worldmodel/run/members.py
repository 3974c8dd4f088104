"""Measuring a population: each member's own values, and their summary."""

import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.agents.contract import AgentState
from worldmodel.models.contract import Metrics
from worldmodel.run.build import Setup
from worldmodel.run.evaluation import evaluate, is_finite


def evaluate_members(setup: Setup, agents: AgentState, key: Array, episodes: int | None = None) -> Metrics:
    """Each metric [P], on the same episodes. A member whose parameters are not finite has NaN."""

    def evaluate_one(agent: AgentState) -> Metrics:
        scores = evaluate(setup.member, agent, key, episodes)
        return {name: jnp.where(is_finite(agent.params), value, jnp.nan) for name, value in scores.items()}

    return jax.lax.map(evaluate_one, agents._replace(training=None))


def summarised(metrics: Metrics) -> Metrics:
    """What has a value per member becomes its mean over the finite ones. The main ones also keep their spread."""
    summary = {}
    for name, values in metrics.items():
        finite = jnp.where(jnp.isfinite(values), values, jnp.nan)
        summary[name] = jnp.nanmean(finite)
        if values.ndim and (name in ("score", "episode_length") or name.endswith("loss")):
            missing = jnp.isnan(finite)
            summary |= {
                f"member_{name}": values,
                f"{name}_lowest": jnp.nanmin(finite),
                f"{name}_highest": jnp.nanmax(finite),
                f"{name}_not_finite": jnp.where(missing.all(), jnp.nan, missing.sum()),  # all, before any update
            }
    return summary
