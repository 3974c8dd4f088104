"""Scoring the policy on fresh environments, between blocks of the loop: to report, or to select members."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from environments.batch import select
from worldmodel.agents.contract import AgentState
from worldmodel.errors import InputError
from worldmodel.loop.acting import Episodes, begin_episodes, choose_actions, copies_for, take_step
from worldmodel.loop.build import Setup
from worldmodel.loop.keys import Stream, stream_key
from worldmodel.loop.loop import RunState
from worldmodel.loop.open_loop import model_errors
from worldmodel.loop.tally import Tally, has_flag, succeeds
from worldmodel.maths.kernels import on_cpu
from worldmodel.maths.pytrees import Metrics, PyTree
from worldmodel.maths.replicas import from_all_replicas, mean_over_replicas
from worldmodel.models.contract import TrainedModel
from worldmodel.runtime.host_memory import free_host_memory, in_words
from worldmodel.runtime.memory import copy_bytes, free_device_memory, tree_bytes

STEPS_BETWEEN_CHECKS = 25  # on an accelerator, which waits for the host whenever it asks if episodes still run
BYTES_PER_EPISODE = 64  # its sums, flags and random keys
SLOTS_AT_ONCE = 1024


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
    if hasattr(task.env, "summarised"):
        means = {name.removeprefix("env_"): total.mean() for name, total in sums.items()}
        scores |= {f"env_{name}": value for name, value in task.env.summarised(means).items()}
    if not task.goal:
        return scores | {name: total.mean() for name, total in sums.items()} | {"return_std": sums["score"].std()}
    names = {"score": "return", "env_success": "time_near_goal"}
    each = {names.get(name, name): total for name, total in sums.items()} | {"final_distance": final_distance}
    return scores | _spread(each, ("std", "min", "max")) | {"score": scores["success_rate"]}


def check_evaluation_fits(setup: Setup, devices: list[jax.Device], runs: int = 1) -> int:
    """A lower bound, which needs no compiling. Returns the bytes of the copies of a Python environment."""
    task, episodes = setup.eval_task, setup.config.eval.episodes
    copies = copies_for(task, episodes)
    in_python = min(runs, len(devices)) * copies * copy_bytes(task)
    needed = episodes * BYTES_PER_EPISODE + copies * 2 * tree_bytes(task.obs_spec)
    for size, free in ((needed, free_device_memory(devices)), (in_python, free_host_memory())):
        if size > free:
            raise InputError(
                f"an evaluation of {episodes:,} episodes needs at least {in_words(size)} of memory, "
                f"and {in_words(free)} is free; lower eval.episodes"
            )
    return in_python


def cut_warning(setup: Setup) -> str:
    option = "eval.max_steps" if setup.config.eval.max_steps else "eval.step_cap"
    return (
        f"evaluation cut episodes of {setup.eval_task.name} after {setup.eval_steps:,} steps, so the score is not of "
        f"whole episodes; `cut_episodes` counts them, and {option} sets the limit"
    )


def _play(setup: Setup, agent: AgentState, key: Array, count: int) -> tuple[Metrics, Array, Array]:
    """Play E episodes. For each: its sums, whether it was still running, and its last distance from its goal."""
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
        return _Play(play.step + 1, episodes, play.running & ~(episodic & episodes.timestep.first), sums, distance)

    def advance_further(play: _Play) -> _Play:
        return jax.lax.fori_loop(
            0, STEPS_BETWEEN_CHECKS, lambda _, play: select(play.step < setup.eval_steps, advance(play), play), play
        )

    episodes = begin_episodes(setup.agent, envs, reset_key)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, episodes, key)[1])
    start = _Play(jnp.int32(0), episodes, jnp.ones(envs.size, bool), zeros, jnp.zeros(envs.size))
    turn = advance if on_cpu() or envs.task.on_host else advance_further
    play = jax.lax.while_loop(lambda play: (play.step < setup.eval_steps) & envs.any(play.running), turn, start)
    envs.release(play.episodes.simulator)
    return dict(play.sums), play.running, play.final_distance


def is_finite(tree: PyTree) -> Array:
    return jnp.isfinite(jnp.concatenate([x.ravel() for x in jax.tree.leaves(tree)])).all()


def _spread(of_episodes: Metrics, statistics: tuple[str, ...]) -> Metrics:
    """The means, and the other statistics as `name_std` and so on."""
    others = {f"{name}_{each}": getattr(x, each)() for name, x in of_episodes.items() for each in statistics}
    return {name: x.mean() for name, x in of_episodes.items()} | others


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


def measure(setup: Setup, state: RunState, iteration: Array) -> tuple[Metrics, Tally]:
    """An evaluation with the training metrics since the last one, and a fresh tally."""
    key, agent, options = jax.random.wrap_key_data(state.key), setup.agent, setup.config.eval
    metrics = state.tally.read() | ({"regret": state.successes.regret()} if state.successes else {})
    metrics |= rewards_seen(setup, state, iteration)
    if setup.has_environment:
        episodes_key = stream_key(key, Stream.EVALUATION, iteration)
        if options.seed is not None:
            episodes_key = setup.eval_task.batch(1).same_in_all_runs(jax.random.key(jnp.uint32(options.seed)), key)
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


def rewards_seen(setup: Setup, state: RunState, iteration: Array) -> Metrics:
    """The range of the rewards in replay and in any dataset, and how many of their rows terminated."""
    ring, size = state.ring, min(len(state.ring.reward), SLOTS_AT_ONCE)
    slots = (iteration - setup.schedule.offline) * float(setup.config.loop.steps_per_iter)
    filled = jnp.clip(slots, 0, len(ring.reward)).astype(jnp.int32)

    def take_in(piece: Array, found: Array) -> Array:
        """A piece at a time, or the whole of replay would be copied. The last may overlap the one before."""
        start = jnp.minimum(piece * size, len(ring.reward) - size)
        reward, terminated = (jax.lax.dynamic_slice_in_dim(x, start, size) for x in (ring.reward, ring.terminated))
        places = start + jnp.arange(size)[:, None]
        new = (places >= piece * size) & (places < filled)
        reward, ends = jnp.where(new, reward, jnp.nan), found[2] + (terminated & new).sum()
        return jnp.stack([jnp.fmin(found[0], jnp.nanmin(reward)), jnp.fmax(found[1], jnp.nanmax(reward)), ends])

    found = jax.lax.fori_loop(0, -(-filled // size), take_in, jnp.array([jnp.nan, jnp.nan, 0]))
    low, high, ends = from_all_replicas(found[None]).T
    low, high, ends = low.min(), high.max(), ends.sum()
    if setup.dataset:
        rows = setup.dataset.rows
        low, high, ends = (
            jnp.fmin(low, rows.reward.min()),
            jnp.fmax(high, rows.reward.max()),
            ends + float(rows.terminated.sum()),
        )
    return {"replay_lowest_reward": low, "replay_highest_reward": high, "replay_terminations": ends}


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
