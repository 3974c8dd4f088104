"""Scoring the policy, without exploration, on fresh environments."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from environments.task import Task
from worldmodel.agents.contract import AgentState
from worldmodel.models.contract import Metrics
from worldmodel.run.acting import Episodes, begin_episodes, choose_actions, take_step
from worldmodel.run.build import Setup
from worldmodel.run.successes import has_flag, succeeds

# Python environments play this many episodes at a time, so that no more copies of them are made.
HOST_COPIES = 64


class _Play(NamedTuple):
    step: Array
    episodes: Episodes
    running: Array  # [E]
    sums: Metrics  # each [E]
    final_distance: Array  # [E], on a goal task


def evaluate(setup: Setup, agent: AgentState, key: Array, count: int | None = None) -> Metrics:
    """`score` is the first episode's return on an episodic task, the reward per step on a continuing one, and on a goal
    task the share of episodes that ever reach their goal.

    The environment's own metrics are summed or averaged in the same way. `cut_episodes` counts the unfinished ones.
    """
    task, count = setup.eval_task, count or setup.config.eval.episodes
    copies = copies_for(task, count)
    if copies == count:
        sums, unfinished, final_distance = _play(setup, agent, key, count)
    else:
        rounds = jax.lax.map(lambda key: _play(setup, agent, key, copies), jax.random.split(key, -(-count // copies)))
        sums, unfinished, final_distance = jax.tree.map(lambda x: x.ravel()[:count], rounds)
    scores = {"success_rate": jnp.mean(sums.pop("successes") > 0)} if "successes" in sums else {}
    if not task.episodic:
        return scores | {name: total.mean() / setup.eval_steps for name, total in sums.items()}
    if setup.may_cut_episodes:
        scores["cut_episodes"] = unfinished.sum(dtype=jnp.float32)
    if setup.reference_scores:
        low, high = setup.reference_scores
        scores |= _spread({"normalized_score": 100 * (sums["score"] - low) / (high - low)}, ("std",))
    if not task.goal:
        return scores | {name: total.mean() for name, total in sums.items()} | {"return_std": sums["score"].std()}
    names = {"score": "return", "env_success": "time_near_goal"}
    each = {names.get(name, name): total for name, total in sums.items()} | {"final_distance": final_distance}
    return scores | _spread(each, ("std", "min", "max")) | {"score": scores["success_rate"]}


def copies_for(task: Task, episodes: int) -> int:
    """How many of the episodes are played at once."""
    rounds = -(-episodes // HOST_COPIES) if task.on_host else 1
    return -(-episodes // rounds)


def cut_warning(setup: Setup) -> str:
    option = "eval.max_steps" if setup.config.eval.max_steps else "eval.step_cap"
    return (
        f"evaluation cut episodes of {setup.eval_task.name} after {setup.eval_steps:,} steps, so the score is not of "
        f"whole episodes; `cut_episodes` counts them, and {option} sets the limit"
    )


def _play(setup: Setup, agent: AgentState, key: Array, count: int) -> tuple[Metrics, Array, Array]:
    """Of each episode [E]: its sums, whether it was still running, and its last distance from its goal."""
    envs = setup.eval_task.batch(count)
    episodic = envs.task.episodic
    reset_key, play_key = jax.random.split(key)

    def step(episodes: Episodes, key: Array) -> tuple[Episodes, Metrics]:
        action_key, step_key = jax.random.split(key)
        episodes, action = choose_actions(setup.agent, agent, episodes, action_key, explore=False)
        episodes, row, outcome = take_step(envs, episodes, action, step_key, restart=not episodic)
        values = {f"env_{name}": value for name, value in outcome.metrics.items()} | {"score": row.reward}
        if has_flag(outcome) or setup.counts_successes(envs.task):
            values["successes"] = 1.0 * succeeds(outcome, setup.rewards_success(envs.task))
        return episodes, values | ({"episode_length": jnp.ones(envs.size)} if episodic else {})

    def advance(play: _Play) -> _Play:
        episodes, values = step(play.episodes, jax.random.fold_in(play_key, play.step))
        sums = jax.tree.map(lambda total, x: total + jnp.where(play.running, x, 0), play.sums, values)
        distance = jnp.where(play.running, values.get("env_distance", 0), play.final_distance)
        return _Play(play.step + 1, episodes, play.running & ~(episodic & episodes.percept.first), sums, distance)

    episodes = begin_episodes(setup.agent, envs, reset_key)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, episodes, key)[1])
    start = _Play(jnp.int32(0), episodes, jnp.ones(envs.size, bool), zeros, jnp.zeros(envs.size))
    play = jax.lax.while_loop(lambda play: (play.step < setup.eval_steps) & play.running.any(), advance, start)
    envs.release(play.episodes.simulator)
    return dict(play.sums), play.running, play.final_distance


def is_finite(tree: Any) -> Array:
    return jnp.isfinite(jnp.concatenate([x.ravel() for x in jax.tree.leaves(tree)])).all()


def _spread(of_episodes: Metrics, statistics: tuple[str, ...]) -> Metrics:
    """The means, and the other statistics as `name_std` and so on."""
    others = {f"{name}_{each}": getattr(x, each)() for name, x in of_episodes.items() for each in statistics}
    return {name: x.mean() for name, x in of_episodes.items()} | others
