"""From a config to its agent."""

import warnings
from typing import Any, Literal

import jax
import numpy as np

from environments.task import Task
from worldmodel.agents.contract import Agent
from worldmodel.agents.plug_in_checks import check_plug_ins
from worldmodel.agents.population import Population
from worldmodel.config.options.plug_ins import plug_ins_in, shown_name
from worldmodel.config.options.schema import Config
from worldmodel.errors import InputError
from worldmodel.maths.kernels import on_cpu
from worldmodel.maths.pytrees import Hyper
from worldmodel.networks.layers import networks_in


def _usable_precision(config: Config) -> Literal["float32", "bfloat16"]:
    if config.precision == "bfloat16" and on_cpu():
        warnings.warn("precision: bfloat16 gains nothing on a CPU, where XLA multiplies in float32", stacklevel=4)
    elif config.precision == "bfloat16":
        generation = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
        if generation.isdecimal() and int(generation) < 8:
            warnings.warn("precision: GPUs older than Ampere have no bfloat16, so this one uses float32", stacklevel=4)
            return "float32"
    return config.precision


def build_agent(config: Config, task: Task) -> Agent:
    """Build and check the agent. In a run that is split over devices, it gets one replica's share of each batch."""
    options: Any = config.agent
    sizes = {name: getattr(options, name) for name in options.batch_options}
    shares = {name: size // config.loop.devices_per_run for name, size in sizes.items() if size}
    init_from = {"init_from": config.init_from} if config.init_from and options.loads_parts else {}
    dataset = {"dataset": config.dataset} if options.solves_problems else {}
    machine = {"machine": config.machine} if config.machine and options.foresees else {}
    with networks_in(_usable_precision(config)):
        agent = options.model_copy(update=shares).build(task, **init_from, **dataset, **machine)
    if not (isinstance(agent, Agent) and hasattr(agent, "sampler")):
        raise InputError(
            f"agent ({shown_name(options.kind)}): must be a subclass of worldmodel.extend's Agent, "
            "whose __init__ calls super().__init__(options, task)"
        )
    if any(plug_ins_in(config)):
        check_plug_ins(agent, hyper_of(config), config.eval.model_errors)
    return Population(agent, config.population, config.population.ranges(options)) if config.population else agent


def hyper_of(config: Config) -> Hyper:
    return jax.tree.map(np.float32, config.agent.traced())
