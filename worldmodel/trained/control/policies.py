"""A policy that was learned in a fitted model, as a plant's controller."""

import warnings
from functools import cache

from jax import Array

from worldmodel.agents.dpc import DPC
from worldmodel.config.options.plug_ins import Trust, shown_name
from worldmodel.maths.pytrees import Params, PyTree
from worldmodel.planners.closed_loop import Past
from worldmodel.planners.problem import Cost
from worldmodel.trained.control.assessing import SCORED_HORIZONS, Control


def control_of(agent: DPC, params: Params, trust: Trust) -> Control:
    @cache
    def cost() -> Cost:
        if (given := agent.cost_under(trust)) is None and agent.function:
            warnings.warn(
                f"the costs are a network's imitation of {shown_name(agent.function)}; for the function's own, "
                "load the run with it in plug_ins=, or with trust_code=True if it is named as module:name",
                stacklevel=4,
            )
        return given or agent.learned_cost(params)

    def decide(memory: None, past: Past, inputs: Array) -> tuple[PyTree, Array]:
        return memory, agent.decide(params, past, inputs)

    horizon = agent.options.horizon // SCORED_HORIZONS
    return Control(agent.model, params["model"], agent.problem, agent.preview, horizon, cost, decide, lambda _: None)


def speaks_by_name(agent: DPC) -> bool:
    """Whether it is called as a controller is. With only a reward it is called as any other policy."""
    options = agent.problem.options
    return bool(options.inputs or set(options.problem_options) - {"levels"})
