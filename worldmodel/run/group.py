"""The runs that share a compiled program."""

from dataclasses import dataclass

import jax

from worldmodel.run.loop import Loop
from worldmodel.run.memory import Footprint, copy_bytes


@dataclass
class Group:
    loop: Loop
    columns: list[int]  # of the results

    @property
    def devices_per_run(self) -> int:
        return self.loop.setup.config.loop.devices_per_run

    @property
    def footprint(self) -> Footprint:
        """Of one run, in this process."""
        lanes = self.devices_per_run // jax.process_count()
        lane = Footprint.of(self.loop.state_spec)
        lane = lane._replace(environments=lane.environments + self.loop.envs.size * copy_bytes(self.loop.setup.task))
        return Footprint(*(lanes * size for size in lane))
