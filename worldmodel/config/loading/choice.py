"""`auto`'s choice: from what can be known of a task without its name, to the options of a `model_based` agent.

The settings themselves are in configs/auto/settings.json.
"""

import math
from collections.abc import Callable
from functools import cache, reduce
from typing import NamedTuple

from worldmodel.config import trees
from worldmodel.config.loading.presets import presets_folder
from worldmodel.config.loading.reading import read_config_file
from worldmodel.config.options.agents import AutoOptions
from worldmodel.config.options.schema import Config
from worldmodel.config.options.section import ANY_PLUG_IN
from worldmodel.config.trees import Tree

WITHOUT_MEMORY = ("replay", "perfect", "observation", "ensemble", "latent")
LEARNERS = {"discrete": "dqn", "continuous": "sac"}
REAL_N_STEP = 3
EVALUATIONS = 20
LONGEST_WARM_UP, LONGEST_EXPLORATION, LARGEST_REPLAY = 500, 20_000, 1_000_000
SHORT_RUN, MOST_EFFORT = 4000, 4


class TaskFacts(NamedTuple):
    discrete_actions: bool
    episode_steps: int | None  # decisions, where there is a limit
    is_grid: bool = False  # of zeros and ones, and small enough for a network at every cell
    has_symbols: bool = False  # most of an observation is a grid of integers, or very many flags
    has_images: bool = False

    @property
    def actions(self) -> str:
        return "discrete" if self.discrete_actions else "continuous"

    @property
    def discount(self) -> float:
        if self.has_symbols:  # most actions change nothing there, and the one that does must stand out from them
            return 0.95
        return round(min(max(1 - 5 / self.episode_steps, 0.95), 0.995), 4) if self.episode_steps else 0.99


@cache
def _settings() -> Tree:
    return read_config_file(presets_folder() / "auto" / "settings.json")


def choose(config: Config, raw: Tree, facts_of: Callable[[Config], TaskFacts]) -> Tree:
    facts, memory = facts_of(config), config.agent.value_at("memory")
    usual_model = _usual_model(facts, memory, config)
    model, learner = (
        config.agent.value_at(f"{part}.kind") if trees.has(raw, f"agent.{part}.kind") else usual
        for part, usual in (("model", usual_model), ("learner", LEARNERS[facts.actions]))
    )
    options = _with_windows(_settings_for(config, raw, facts, model, learner), config, raw)
    effort, why = _effort(config, facts), _reasons(raw, facts, model, learner, memory, options)
    if effort != 1 and not trees.has(raw, "loop.updates_per_iter"):
        reason = "given" if config.agent.value_at("effort") else f"there are only {config.steps:,} steps"
        why += f"; {effort:g} times the usual updates, as {reason}"
    options = trees.merge(options, _schedule(config, raw, options, effort))
    return {"options": _in_equal_shares(options, config), "why": why}


def _usual_model(facts: TaskFacts, memory: bool | None, config: Config) -> str:
    """Replay keeps no embeddings of a dataset's pictures, without which the ensemble is slow."""
    if facts.is_grid:
        return "rssm" if memory else "grid"
    return "rssm" if (facts.has_images and config.dataset) or (facts.has_symbols and memory) else "ensemble"


def _effort(config: Config, facts: TaskFacts) -> float:
    """A multiple of the usual updates. A short run lacks updates before it lacks data, and can afford more.

    A dataset has updates of its own, and images are neither cheap nor learned from so few steps.
    """
    if given := config.agent.value_at("effort"):
        return given
    if config.dataset or facts.has_images:
        return 1
    return min(max(SHORT_RUN // max(config.steps, 1), 1), MOST_EFFORT)


def _settings_for(config: Config, raw: Tree, facts: TaskFacts, model: str, learner: str) -> Tree:
    settings, exploring = _settings(), max(min(4 * config.steps // 5, LONGEST_EXPLORATION), 1)
    parts = [settings["shared"], settings["actions"][facts.actions]]
    parts += [settings["learners"].get(learner, {}), settings["models"].get(model, {})]
    if model == "grid":
        control = settings["grids"]["no model"] if _is_control(raw) else {}
        parts += [settings["grids"].get(learner, {}), control]
    if _learns_through(model, learner, config, facts):
        through = settings["through the model"]
        parts += [through["shared"], through.get("no model" if _is_control(raw) else model, {})]
    if model == "ensemble":
        parts.append(settings["with the ensemble"].get(learner, {}))
    if _adds_memory(model, config, raw, facts):
        parts += [settings["memory"].get(name, {}) for name in ("shared", learner, facts.actions)]
    if facts.has_symbols:
        parts += [settings["symbols"].get(kind, {}) for kind in (model, learner)]
    if facts.has_images and model != "grid":
        reader = "no model" if _is_control(raw) or model == "replay" else model
        parts += [settings["images"].get(reader, {}), settings["images"]["learners"].get(reader, {}).get(learner, {})]
    if learner in settings["learners"]:
        parts.append({"agent": {"learner": {"gamma": facts.discount}}})
    if model in ("ensemble", "grid"):
        parts.append({"agent": {"model": {"bonus_steps": exploring}}})
    if model in ("ensemble", "grid") and _counts_no_rows(raw):
        parts.append({"agent": {"model": {"bonus": 0}}})
    if trees.get(settings["actions"][facts.actions], "loop.bursts") is not None:
        parts.append({"loop": {"bursts": {"fade_steps": exploring}}})
    if config.machine:
        parts.append(settings["on a machine"])
    if config.dataset:
        parts += [settings["offline"]["shared"], settings["offline"].get(model, {})]
    return reduce(trees.merge, parts)


def _learns_through(model: str, learner: str, config: Config, facts: TaskFacts) -> bool:
    """Symbols have no gradient, and from a dataset no new step would ever correct a wrong one."""
    is_smooth = model in ("ensemble", ANY_PLUG_IN) and not facts.has_symbols
    is_smooth = model == "ensemble" if facts.has_images else is_smooth
    return learner == "sac" and is_smooth and not config.dataset


def _adds_memory(model: str, config: Config, raw: Tree, facts: TaskFacts) -> bool:
    """To the ensemble. A `history` is a memory already, and in windows of one row none could be learned.

    A dataset's rows have no stored memories, and a policy that is learned from them with one is less steady.
    """
    if model != "ensemble" or _is_control(raw) or trees.get(raw, "agent.model.history"):
        return False
    if trees.has(raw, "agent.model.memory"):
        return trees.get(raw, "agent.model.memory") is not None
    if facts.has_images:
        return True
    if (asked := config.agent.value_at("memory")) is not None:
        return asked
    return not (facts.has_symbols or facts.is_grid or config.dataset or trees.get(raw, "agent.window_length") == 1)


def _counts_no_rows(raw: Tree) -> bool:
    """A frozen model does not, so its bonus would never fade."""
    frozen = trees.get(raw, "init_from.freeze")
    return any(part in ("model", "model.statistics") for part in (frozen if isinstance(frozen, list) else [frozen]))


def _is_control(raw: Tree) -> bool:
    return trees.get(raw, "agent.imagine") is False


def _reasons(raw: Tree, facts: TaskFacts, model: str, learner: str, memory: bool | None, options: Tree) -> str:
    def reason(path: str, ours: str) -> str:
        return "given" if trees.has(raw, f"agent.{path}") else ours

    remembers = trees.has(options, "agent.model.memory")
    state = "an observation may not be the whole state" if remembers else "each observation is taken as the whole state"
    state = "observations are grids of zeros and ones" if facts.is_grid else state
    state = "observations are images" if facts.has_images and not facts.is_grid else state
    state = "memory is asked for" if memory else state
    limit = f"episodes last up to {facts.episode_steps:,} steps" if facts.episode_steps else "there is no time limit"
    limit = "observations are symbols" if facts.has_symbols else limit
    why = [
        f"the {model} model{' with a memory' * remembers}, as {reason('model.kind', state)}",
        f"{learner}, as {reason('learner.kind', f'actions are {facts.actions}')}",
    ]
    if _is_control(raw):
        why[0] = "no model, as imagine is false"
    if memory and not remembers and (model in WITHOUT_MEMORY or _is_control(raw)):
        why[0] += ", so there is no memory"
    if not trees.has(raw, "agent.learner.gamma"):
        why.append(f"a discount of {facts.discount:g}, as {limit}")
    return "; ".join(why)


def _in_equal_shares(options: Tree, config: Config) -> Tree:
    """Batches are rounded up to what the devices of a run can divide."""
    agent, devices = options["agent"], config.loop.devices_per_run
    sizes = {name: math.ceil(agent[name] / devices) * devices for name in AutoOptions.batch_options if agent.get(name)}
    return options | {"agent": agent | sizes}


def _with_windows(options: Tree, config: Config, raw: Tree) -> Tree:
    """The options, fitted to any length of windows or of real returns that the user has given."""
    agent = dict(options["agent"])
    n_step = usual = trees.get(agent, "learner.real_n_step", REAL_N_STEP)
    if trees.has(raw, "agent.learner.real_n_step"):
        n_step = getattr(config.agent.value_at("learner"), "real_n_step", None) or 0
    agent["window_length"] = max(agent.get("window_length", usual), n_step)
    if trees.has(raw, "agent.window_length"):
        agent["window_length"] = config.agent.value_at("window_length")
        if "real_n_step" in agent.get("learner", {}):
            agent["learner"] = agent["learner"] | {"real_n_step": min(usual, agent["window_length"])}
    agent["window_starts"] = min(agent["window_starts"], agent["window_length"])
    return options | {"agent": agent if n_step else trees.without(agent, "real_batch_size")}


def _schedule(config: Config, raw: Tree, options: Tree, effort: float) -> Tree:
    """The same updates for each real step, however many environments take them; but one an iteration at least."""
    loop, steps = config.loop, config.steps
    window, per_update = options["agent"]["window_length"], options["loop"]["steps_per_iter"]
    # Updates come whole, so an effort that is not whole changes the steps between them.
    between = max(round(per_update * math.ceil(effort) / effort), 1)
    each = loop.steps_per_iter if trees.has(raw, "loop.steps_per_iter") else math.ceil(between / loop.num_envs)
    iteration = each * loop.num_envs
    warm_up = trees.get(raw, "loop.learning_starts")
    learning_starts = warm_up
    if type(warm_up) not in (int, float):
        learning_starts = warm_up = max(min(steps // 10, LONGEST_WARM_UP), window * loop.num_envs)
        if config.machine and config.machine.limits and not config.machine.fallback:
            learning_starts = min(warm_up, 2 * window)  # so that the model soon checks the random actions
    return {
        "steps": steps,
        "offline_updates": config.offline_updates,
        "loop": {
            "steps_per_iter": each,
            "updates_per_iter": max(round(effort * iteration / per_update), 1),
            "learning_starts": learning_starts,
            "random_steps": 0 if config.dataset else warm_up,
            "buffer_size": min(max(steps, loop.buffer_size), LARGEST_REPLAY),
        },
        "eval": {"every": max(steps // EVALUATIONS, iteration)}
        | ({"every_updates": math.ceil(config.offline_updates / EVALUATIONS)} if config.offline_updates else {}),
    }
