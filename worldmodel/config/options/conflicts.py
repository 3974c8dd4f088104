"""Options of different sections that are valid alone, but not together. Each problem is (dotted path, reason)."""

from collections.abc import Iterator
from typing import Any

from worldmodel.config.options.section import ANY_PLUG_IN

Problems = Iterator[tuple[str, str]]


def conflicts_between_sections(config: Any) -> Problems:
    yield from _of_the_split(config)
    yield from _with_a_dataset(config) if config.dataset else _without_a_dataset(config)
    if not config.offline_updates:
        yield from _without_an_offline_phase(config)
    if config.init_from and config.agent.kind != "model_based":
        yield "init_from", f"loads a model or a learner, and {config.agent.kind} has neither"
    if getattr(config.agent, "planner", None) and config.agent.model.kind == "perfect" and config.eval.env:
        yield "eval.env", "cannot be searched with the perfect model, which simulates `env`"
    if config.steps:
        yield from _of_the_replay(config)
    if config.population and config.agent.kind not in ("td3", "rebrac", "sac"):
        yield "population", f"takes td3, rebrac or sac, not {config.agent.kind}"
    elif config.population:
        yield from ((f"population.{path}", reason) for path, reason in config.population.conflicts_with(config.agent))
        if config.population.pbt and not config.steps:
            yield "population.pbt", "has no effect when steps is 0, as its rounds are online"


def _of_the_split(config: Any) -> Problems:
    parts = config.loop.devices_per_run
    if parts > 1 and config.agent.kind == "model_based" and config.agent.value_at("learner.kind") == ANY_PLUG_IN:
        yield "loop.devices_per_run", "must be 1, as only our learners and their subclasses share their gradients"
    for path in ("loop.num_envs", "agent.batch_size", "agent.rollout_batch_size"):
        section, name = path.split(".")
        if (size := getattr(getattr(config, section), name, None) or 0) % parts:
            yield path, f"must be a multiple of loop.devices_per_run ({parts}), not {size}"


def _of_the_replay(config: Any) -> Problems:
    loop, length = config.loop, getattr(config.agent, "window_length", 1)
    rows = length * loop.num_envs
    for name in ("learning_starts", "buffer_size"):
        if length > 1 and (given := getattr(loop, name)) < rows:
            yield f"loop.{name}", f"must be at least agent.window_length × loop.num_envs = {rows}, not {given}"
    if config.agent.kind != "model_based":
        if loop.buffer_size < (least := max(config.total_envs * loop.steps_per_iter, loop.learning_starts)):
            yield "loop.buffer_size", f"must hold an iteration's rows, and loop.learning_starts: at least {least}"
        if loop.learning_starts >= config.steps:
            yield "loop.learning_starts", f"must be below steps ({config.steps}), or no step is learned from"


def _without_a_dataset(config: Any) -> Problems:
    if config.agent.kind == "rebrac" or config.offline_updates:
        yield "dataset.path", f"required by {'offline_updates' if config.offline_updates else 'rebrac'}"
        return
    if not config.steps:
        yield "steps", "must be at least 1, unless there is a dataset and offline_updates"
    if getattr(config.agent, "use_calibration", False):
        yield "agent.use_calibration", "has no effect without a dataset"


def _without_an_offline_phase(config: Any) -> Problems:
    if config.eval.every_updates:
        yield "eval.every_updates", "has no effect without offline_updates"
    for name in ("critic_bc_coef", "reset_opts"):
        if config.agent.kind == "td3" and getattr(config.agent, name):
            yield f"agent.{name}", "has no effect without offline_updates"


def _with_a_dataset(config: Any) -> Problems:
    if not (config.steps or config.offline_updates):
        yield "offline_updates", "must be at least 1 when steps is 0"
    if config.env is None and (config.steps or config.eval.env or config.eval.video_every):
        yield "env", "required, unless steps is 0 and nothing is evaluated"
    if getattr(getattr(config.agent, "model", None), "kind", None) == "perfect":
        yield "agent.model.kind", "perfect starts from the simulator's states, which a dataset does not hold"
