"""Lower presets' programs for CUDA, vmapped and with the accelerators' formulas. It needs no GPU, and runs nothing.

Gymnasium's tasks are left out, as JAX lowers a host callback only for a platform that is present.
"""

import sys
from functools import partial
from typing import Any
from unittest import mock

import jax
import numpy as np

from worldmodel.config.loading.sources import ConfigLike
from worldmodel.experiment.experiment import Experiment
from worldmodel.loop.evaluation import measure, select_members

CONFIGS: dict[str, ConfigLike] = {
    **{f"paper-procmaze-{model}-high": f"paper-procmaze-{model}-high" for model in ("categorical", "gaussian")},
    **{name: name for name in ("cartpole-observation", "minatar", "minatar-replay", "dreamer-control")},
    **{name: name for name in ("search-procmaze", "search-pendulum", "her-pointmaze", "crl-ant", "pbt-pendulum")},
    **{f"auto on {name}": {"env": {"name": f"gymnax/{name}"}} for name in ("CartPole-v1", "Pendulum-v1")},
    "bfloat16": {"extends": "quickstart", "precision": "bfloat16"},
}


def lower_for_cuda(config: ConfigLike) -> list[str]:
    """The text of each of its programs."""
    with mock.patch("jax.default_backend", return_value="gpu"):
        loop = Experiment(config, {"num_seeds": 1}).groups[0].loop
        setup, zero, state = loop.setup, np.int32(0), (loop.state_spec,)
        block = setup.schedule.clock_at(0), setup.schedule.phase_at(0)[0], zero, loop.offline
        programs: list[Any] = [
            (loop.init, loop.identity_spec, (loop.offline,)),
            (loop.advance, state, block),
            (partial(measure, setup), state, (zero,)),
        ]
        if setup.config.population and setup.config.population.pbt:
            programs.append((partial(select_members, setup), state, (zero,)))
        texts = []
        for function, own, shared in programs:
            function = jax.vmap(function, (0,) * len(own) + (None,) * len(shared))
            own = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype), own)
            texts.append(jax.jit(function).trace(*own, *shared).lower(lowering_platforms=("cuda",)).as_text())
        return texts


if __name__ == "__main__":
    for name in sys.argv[1:] or CONFIGS:
        print(f"{name}: {len(lower_for_cuda(CONFIGS.get(name, name)))} programs lower", flush=True)
