"""Options of different sections that are valid alone, but not together."""

from typing import Any

from worldmodel.config.options.capabilities import Problems
from worldmodel.config.options.plug_ins import Unloaded, shown_name


def conflicts_between_sections(config: Any) -> Problems:
    yield from _with_a_dataset(config) if config.dataset else _without_a_dataset(config)
    if config.eval.every_updates and not config.offline_updates:
        yield "eval.every_updates", "has no effect without offline_updates"
    if config.population and config.population.pbt and not config.steps:
        yield "population.pbt", "has no effect when steps is 0, as its rounds are online"
    if not isinstance(config.agent, Unloaded):  # whose declarations are not known
        yield from _beyond_the_agent(config)
        yield from _of_the_sizes(config)
        yield from config.agent.conflicts_with(config)


def _beyond_the_agent(config: Any) -> Problems:
    agent, name = config.agent, shown_name(config.agent.kind)
    if config.init_from and not agent.loads_parts:
        yield "init_from", f"loads a model or a learner, and {name} has neither"
    if config.loop.devices_per_run > 1 and not agent.splits_over_devices:
        yield "loop.devices_per_run", f"must be 1, as {name} does not declare splits_over_devices"
    if config.population and not agent.joins_populations:
        yield "population", f"takes td3, rebrac, sac, or a plug-in that declares joins_populations, not {name}"
    elif config.population:
        yield from ((f"population.{path}", reason) for path, reason in config.population.conflicts_with(agent))


def _of_the_sizes(config: Any) -> Problems:
    agent, loop = config.agent, config.loop
    divided = {"loop.num_envs": loop.num_envs} | {f"agent.{x}": getattr(agent, x) for x in agent.batch_options}
    for path, size in divided.items():
        if (size or 0) % loop.devices_per_run:
            yield path, f"must be a multiple of loop.devices_per_run ({loop.devices_per_run}), not {size}"
    rows = agent.rows_per_window() * loop.num_envs
    for name in ("learning_starts", "buffer_size"):
        if config.steps and agent.rows_per_window() > 1 and (given := getattr(loop, name)) < rows:
            yield f"loop.{name}", f"must be at least agent.window_length × loop.num_envs = {rows}, not {given}"


def _without_a_dataset(config: Any) -> Problems:
    if config.offline_updates:
        yield "dataset.path", "required by offline_updates"
    elif not config.steps:
        yield "steps", "must be at least 1, unless there is a dataset and offline_updates"


def _with_a_dataset(config: Any) -> Problems:
    if not (config.steps or config.offline_updates):
        yield "offline_updates", "must be at least 1 when steps is 0"
    for name in ("action_low", "action_high"):
        if config.env and getattr(config.dataset, name):
            yield f"dataset.{name}", "has no effect, as the bounds are the environment's"
    if config.env is None and (config.steps or config.eval.env or config.eval.video_every):
        yield "env", "required, unless steps is 0 and nothing is evaluated"
