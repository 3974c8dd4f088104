"""Refusing an override that a use of a stored run would ignore.

Whether an agent's option counts depends on the agent, which may be a plug-in; so its program is traced with and
without that option. The other sections are few, and each use lists what it reads of them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from worldmodel.agents.building import build_agent, hyper_of
from worldmodel.agents.contract import Agent, AgentState
from worldmodel.config import trees
from worldmodel.config.loading.sources import as_read
from worldmodel.config.options.plug_ins import is_users, refuse_unloaded
from worldmodel.config.options.schema import Config, EnvOptions
from worldmodel.errors import InputError
from worldmodel.loop.acting import Episodes, Playing, choose
from worldmodel.loop.build import Setup
from worldmodel.models.contract import imagines
from worldmodel.replay.ring import blank_rows
from worldmodel.replay.samplers import as_rows, as_windows

_OF_THE_AGENT = ("agent", "precision")
_OF_PLAY = tuple(f"env.{name}" for name in EnvOptions.model_fields if name != "name")
_OF_TRAINING_ON_DATA = ("action_low", "action_high", "holdout", "mixing_ratio", "sparse_reward", "failure_reward")


@dataclass(frozen=True)
class Use:
    """What is done with a stored run."""

    name: str  # for messages
    explores: tuple[bool, ...] = (False,)  # the ways in which the agent acts
    plays: str | None = None  # "env"; or "eval.env", for that if there is one, and a file if there is no environment
    reads: tuple[str, ...] = ()  # further options, if it plays an environment
    dreams: bool = False


def refuse_idle_overrides(
    use: Use, overrides: Mapping[str, Any], setup: Setup, config_under: Callable[[Mapping[str, Any]], Config]
) -> None:
    """One that only restates the run's own value is fine, as what was asked for holds."""
    given, problems = _by_path(overrides), []
    for path in given:
        if _is_read(use, path, setup.config):
            continue
        try:
            other = config_under({name: value for name, value in given.items() if name != path})
            if other.as_dict() == setup.config.as_dict() or _has_effect(use, path, setup, other):
                continue
        except InputError:  # the run cannot be used without it
            continue
        problems.append(f"{path}: has no effect on {use.name}; {_remedy(use, path, setup.config)}")
    if problems:
        raise InputError(*problems)


def refuse_beside_random_play(overrides: Mapping[str, Any]) -> None:
    """Uniform actions in a config's environment read only what chooses that, and whether its actions are a list."""
    read = ("env", "suite", "tasks", "variants", "sweep", "agent.kind", "agent.learner.kind")
    if idle := [path for path in _by_path(overrides) if not _is_under(path, *read)]:
        raise InputError(*(f"{path}: has no effect on random play; leave it out" for path in idle))


def _by_path(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A whole section may be given as one value."""
    return dict(trees.leaves(as_read(trees.from_paths(overrides))))


def _is_under(path: str, *sections: str) -> bool:
    return any(path == section or path.startswith(f"{section}.") for section in sections)


def _is_read(use: Use, path: str, config: Config) -> bool:
    """Whether the use reads this option, whatever the agent."""
    if use.plays is None:  # the environment is made only for its spaces
        return _is_under(path, "env") and path not in _OF_PLAY
    if config.env is None:
        return path == "env" or (_is_under(path, "dataset") and path.partition(".")[2] not in _OF_TRAINING_ON_DATA)
    if _is_under(path, "env"):
        return use.plays == "env" or config.eval.env is None
    return _is_under(path, use.plays, *use.reads)


def _has_effect(use: Use, path: str, setup: Setup, other: Config) -> bool:
    """`other` is the config without that override."""
    if path in ("env.name", "eval.env.name"):  # it is made even if it is not played, so an object is needed again
        return is_users(trees.get(other.as_dict(), path))
    if not _is_under(path, *_OF_THE_AGENT):
        return False
    refuse_unloaded(other)
    if not setup.task.actions.suit(other.agent.needs_discrete()):
        return True
    return _program(use, setup, setup.config) != _program(use, setup, other)


def _program(use: Use, setup: Setup, config: Config) -> str:
    """What the use computes with that config's agent, as text. The options that it never reads leave no trace."""
    agent, hyper, key = build_agent(config, setup.task), hyper_of(config), jax.random.key(0)
    agent = agent.member or agent
    params = jax.eval_shape(agent.init, key, hyper).params
    envs = setup.task.batch(1)
    episodes = jax.eval_shape(lambda: Episodes.begun(envs, *envs.traceable_reset(key)))
    carry = jax.eval_shape(lambda: agent.initial_carry(1))
    acts = config.agent.has_policy and (setup.has_environment or use.plays is None)

    def computed(params: Any, playing: Playing, key: jax.Array) -> Any:
        state = AgentState(params, hyper, None)
        actions = [choose(agent, explore, envs, state, playing, key, 0) for explore in use.explores if acts]
        return actions, _dreamed(agent, state, playing.episodes, key, use.dreams) if use.dreams or not acts else None

    return jax.jit(computed).lower(params, Playing(episodes, carry), key).as_text()


def _dreamed(agent: Agent, state: AgentState, episodes: Episodes, key: jax.Array, with_values: bool) -> Any:
    """All that a forecast takes from an agent; and `with_values`, all that a dream does."""
    model, params, learner = agent.model, state.params.get("model"), state.hyper.get("learner", {})
    if not imagines(model):
        return None
    rows = blank_rows(agent.task, 1)._replace(extras=agent.extras(episodes.simulator))
    rows = as_rows(model.observe_windows(params, as_windows(rows, 1), key))
    starts = model.starts(params, rows, key)
    imagined = model.imagine(params, starts, rows.action[None], key)
    found = [imagined, model.expected_step(params, starts, rows.action, key)]
    found += [model.decode(params, imagined.features)] if model.has_decoder else []
    if with_values and hasattr(agent.learner, "value") and "gamma" in learner:
        found += [agent.learner.value(state.params["learner"], model.features(starts), None), learner["gamma"]]
    return found


def _remedy(use: Use, path: str, config: Config) -> str:
    if path in ("seed", "eval.seed") and use.plays:
        return "to draw other episodes, give --seed"
    if _is_under(path, "env") and use.plays == "eval.env" and config.eval.env:
        return f"this run is played in eval.env, so set eval.{path}"
    if path in ("dataset.action_low", "dataset.action_high"):
        return "a policy keeps the bounds that it learned within, so train again with it"
    return "leave it out, or train again with it"
