"""Scoring the policy on fresh environments, between blocks of the loop: to report, or to select members."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.batch import select
from worldmodel.agents.contract import Agent, AgentState
from worldmodel.errors import InputError
from worldmodel.loop.acting import Playing, copies_for, play_step, record_windows
from worldmodel.loop.build import Setup
from worldmodel.loop.loop import RunState
from worldmodel.loop.metrics import TrainingMetrics, has_flag, succeeds
from worldmodel.loop.schedule import Stream, stream_key
from worldmodel.maths.kernels import on_cpu
from worldmodel.maths.pytrees import Metrics, PyTree, indexed
from worldmodel.maths.replicas import from_all_replicas, mean_over_replicas
from worldmodel.maths.returns import survival_weights
from worldmodel.models.contract import is_learned
from worldmodel.models.open_loop import Prediction, predict
from worldmodel.replay.ring import Transition
from worldmodel.runtime.devices import copy_bytes, free_device_memory, tree_bytes
from worldmodel.runtime.host_memory import free_host_memory, in_words

STEPS_BETWEEN_CHECKS = 25  # on an accelerator, which waits for the host whenever it asks if episodes still run
BYTES_PER_EPISODE = 64  # its sums, flags and random keys
SLOTS_AT_ONCE = 1024
CONTEXT, HORIZON = 5, 15


class _Play(NamedTuple):
    step: Any
    playing: Playing
    running: Any  # [E]
    sums: Metrics  # each [E]
    final_distance: Any  # [E], on a goal task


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
        rounds = [_play(setup, agent, key, copies) for key in jax.random.split(key, math.ceil(count / copies))]
        sums, unfinished, final_distance = jax.tree.map(lambda *each: np.concatenate(each)[:count], *rounds)
    found = {"success_rate": jnp.mean(sums.pop("successes") > 0)} if "successes" in sums else {}
    if not task.episodic:
        return found | {name: total.mean() / setup.eval_steps for name, total in sums.items()}
    if setup.may_cut_episodes:
        found["cut_episodes"] = unfinished.sum(dtype=jnp.float32)
    if setup.reference_scores:
        low, high = setup.reference_scores
        found |= _spread({"normalized_score": 100 * (sums["score"] - low) / (high - low)}, ("std",))
    if hasattr(task.env, "summarised"):
        means = {name.removeprefix("env_"): total.mean() for name, total in sums.items()}
        found |= {f"env_{name}": value for name, value in task.env.summarised(means).items()}
    if not task.goal:
        return found | {name: total.mean() for name, total in sums.items()} | {"return_std": sums["score"].std()}
    names = {"score": "return", "env_success": "time_near_goal"}
    each = {names.get(name, name): total for name, total in sums.items()} | {"final_distance": final_distance}
    return found | _spread(each, ("std", "min", "max")) | {"score": found["success_rate"]}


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

    def step(playing: Playing, number: Array) -> tuple[Playing, dict[str, Any]]:
        playing, row, outcome = play_step(setup.agent, agent, envs, playing, play_key, number, restart=not episodic)
        values = {f"env_{name}": value for name, value in outcome.metrics.items()} | {"score": row.reward}
        if has_flag(outcome) or setup.counts_successes(envs.task):
            values["successes"] = 1.0 * succeeds(outcome, setup.rewards_success(envs.task))
        return playing, values | ({"episode_length": np.ones(count, np.float32)} if episodic else {})

    def advance(play: _Play) -> _Play:
        playing, values = step(play.playing, play.step)
        where = play.running.__array_namespace__().where
        sums = {name: play.sums.get(name, 0) + where(play.running, x, 0) for name, x in values.items()}
        distance = where(play.running, values.get("env_distance", 0), play.final_distance)
        running = play.running & ~(episodic & playing.episodes.timestep.first)
        return _Play(play.step + 1, playing, running, sums, distance)

    def advance_further(play: _Play) -> _Play:
        return jax.lax.fori_loop(
            0, STEPS_BETWEEN_CHECKS, lambda _, play: select(play.step < setup.eval_steps, advance(play), play), play
        )

    playing = Playing.begun(setup.agent, envs, reset_key)
    # A traced loop must start with every sum.
    zeros = {} if envs.task.on_host else jax.tree.map(jnp.zeros_like, jax.eval_shape(step, playing, np.int32(0))[1])
    start = _Play(np.int32(0), playing, np.ones(count, bool), zeros, np.zeros(count, np.float32))
    turn = advance if on_cpu() or envs.task.on_host else advance_further
    play = envs.while_loop(lambda play: (play.step < setup.eval_steps) & play.running.any(), turn, start)
    envs.release(play.playing.episodes.simulator)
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
        found = evaluate(setup.member, agent, key, episodes)
        return {name: jnp.where(is_finite(agent.params), value, jnp.nan) for name, value in found.items()}

    agents = agents._replace(training=None)
    return setup.eval_task.batch(1).scan(lambda _, agent: (None, evaluate_one(agent)), None, agents)[1]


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


def scores(setup: Setup, agent: AgentState, run_key: Array, iteration: Any) -> Metrics:
    """All that an evaluation learns by playing. `run_key` is the key data of the run's state."""
    key, options = jax.random.wrap_key_data(run_key), setup.config.eval
    episodes_key = stream_key(key, Stream.EVALUATION, iteration)
    if options.seed is not None:
        episodes_key = jax.random.key(jnp.uint32(options.seed))
    if setup.agent.member:
        return summarised(evaluate_members(setup, agent, episodes_key))
    found = evaluate(setup, agent, episodes_key)
    if options.model_errors and is_learned(setup.agent.model):
        found |= model_errors(setup, agent, stream_key(key, Stream.DREAM, iteration))
    return found


def measure(setup: Setup, state: RunState, iteration: Array) -> tuple[Metrics, TrainingMetrics]:
    """The training metrics since the last evaluation, with a JAX environment's `scores`; and the next ones' start."""
    metrics = state.metrics.read() | rewards_seen(setup, state, iteration)
    if population := setup.config.population:
        searched = population.ranges(setup.config.agent)
        metrics = summarised(metrics) | {f"member_{name}": state.agent.hyper[name] for name in searched}
        if population.pbt:
            metrics["member_parent"] = jnp.arange(population.size) + state.metrics.descent
        metrics["finite"] = jax.vmap(is_finite)(state.agent.params).any()
    else:
        metrics["finite"] = is_finite((state.agent.params, mean_over_replicas(state.metrics.updates.values)))
    metrics["fault"] = from_all_replicas(state.metrics.fault[None]).max()
    if setup.has_environment and not setup.eval_task.on_host:
        metrics |= scores(setup, state.agent, state.key, iteration)
    return metrics, state.metrics.cleared()


def rewards_seen(setup: Setup, state: RunState, iteration: Array) -> Metrics:
    """The range of the rewards in replay and in any dataset, and how many of their rows terminated."""
    ring = state.replay.ring
    size = min(len(ring.reward), SLOTS_AT_ONCE)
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

    found = jax.lax.fori_loop(0, (filled + size - 1) // size, take_in, jnp.array([jnp.nan, jnp.nan, 0]))
    low, high, ends = from_all_replicas(found[None]).T
    low, high, ends = low.min(), high.max(), ends.sum()
    if setup.dataset:
        rows = setup.dataset.rows
        low, high = jnp.fmin(low, rows.reward.min()), jnp.fmax(high, rows.reward.max())
        ends += float(rows.terminated.sum())
    return {"replay_lowest_reward": low, "replay_highest_reward": high, "replay_terminations": ends}


def selection_scores(setup: Setup, agents: AgentState, run_key: Array, iteration: Any) -> Array:
    """[P]. Selection plays its own episodes, so the reported scores are not the ones that chose."""
    population: Any = setup.config.population
    key, _ = _selection_keys(run_key, iteration)
    training = replace(setup, eval_task=setup.task)  # a held-out task must not steer the search
    return evaluate_members(training, agents, key, population.pbt.episodes)["score"]


def select_members(setup: Setup, state: RunState, played: Array | None, iteration: Array) -> RunState:
    """One round of selection. A Python environment's `selection_scores` have been `played` already."""
    population: Any = setup.agent
    played = selection_scores(setup, state.agent, state.key, iteration) if played is None else played
    agent, parents = population.on_scores(state.agent, played, _selection_keys(state.key, iteration)[1])
    members = jnp.arange(population.size)
    descent = (members + state.metrics.descent)[parents] - members
    # A copy takes over its parent's running losses too: its own may be NaN.
    losses = state.metrics.updates._replace(values=indexed(state.metrics.updates.values, parents))
    return state._replace(agent=agent, metrics=state.metrics._replace(descent=descent, updates=losses))


def _selection_keys(run_key: Array, iteration: Any) -> Array:
    return jax.random.split(stream_key(jax.random.wrap_key_data(run_key), Stream.SELECTION, iteration))


def model_errors(setup: Setup, state: AgentState, key: Array) -> Metrics:
    play_key, key = jax.random.split(key)
    envs = setup.eval_task.batch(copies_for(setup.eval_task, setup.config.eval.episodes))
    windows = record_windows(setup.agent, state, envs, play_key, CONTEXT + HORIZON, explore=True)
    return envs.compiled(_mean_errors, setup.agent)(state, windows, key)


def _mean_errors(agent: Agent, state: AgentState, windows: Transition, key: Array) -> Metrics:
    prediction_key, policy_key = jax.random.split(key)
    prediction = predict(agent.model, state.params["model"], windows, CONTEXT, key=prediction_key)
    errors = prediction.errors()
    means = {f"open_loop_{name}": jnp.nanmean(error) for name, error in errors.items()}
    if agent.model.has_decoder:
        means |= {f"one_step_{name}": jnp.nanmean(errors[name][0]) for name in ("obs_error", "repeat_error")}
    return means | _policy_rewards(agent, state, windows, prediction, policy_key)


def _policy_rewards(agent: Agent, state: AgentState, windows: Transition, seen: Prediction, key: Array) -> Metrics:
    """What the policy earns from the same starts, in imagination and in reality, each for every real step."""
    if (world := agent.imagination(state)) is None:
        return {}
    params, (observe_key, start_key, rollout_key) = state.params["model"], jax.random.split(key, 3)
    observed = agent.model.observe_windows(params, indexed(windows, np.s_[:, : CONTEXT + 1]), observe_key)
    starts = agent.model.starts(params, indexed(observed, np.s_[:, -1]), start_key)
    rollout = agent.model.rollout(params, starts, world.policy, HORIZON, rollout_key)  # without any bonus
    weights = survival_weights(rollout.continuations * ~seen.real.truncated)  # no model knows the time limit
    totals = {"imagined": weights * rollout.rewards, "real": jnp.where(seen.running, seen.real.reward, 0)}
    return {f"policy_reward_{name}": rewards.sum() / seen.running.sum() for name, rewards in totals.items()}
