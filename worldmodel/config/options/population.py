"""The options of a population, and of population-based training."""

import math
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from environments.names import suggest
from worldmodel.config.options.plug_ins import shown_name
from worldmodel.config.options.section import Period, Section, Whole

# Searched where the agent has them. γ is drawn as 1 − exp(−g), with g from 2 to 12.
WIDE_RANGES = {
    "gamma": [-math.expm1(-2), -math.expm1(-12)],
    "actor_lr": [3e-5, 3e-3],
    "critic_lr": [3e-5, 3e-3],
    "expl_noise": [0.02, 0.5],
    "policy_noise": [0.02, 0.5],
    "tau": [0.001, 0.05],
}


class PBTOptions(Section):
    """Population-based training. Off unless given; `{}` is enough."""

    every: Period | None = Field(
        None, description="Steps between rounds; the first is skipped. Null: 1,024 iterations."
    )
    episodes: Whole = Field(16, ge=1, le=10**6, description="Fresh episodes that rank each member.")
    fraction: float = Field(0.2, gt=0, le=0.5, description="The worst share copies from the best share.")
    perturbation: float = Field(0.2, ge=0, lt=1, description="A copied value is multiplied by 1 ± at most this.")


class PopulationOptions(Section):
    """Members with their own weights and `loop.num_envs` environments each, and one replay. Off unless given."""

    size: Whole = Field(16, ge=1, le=4096, description="Members of each run.")
    shared_batch: bool = Field(True, description="All members learn from the same batch in each update.")
    search: dict[str, list[float] | None] | None = Field(
        None,
        description='Options of the agent that each member draws for itself: `{"actor_lr": [low, high]}`. '
        "Null: none, or with `pbt` wide ranges of γ, τ, the step sizes and the noises, less any set to null here.",
    )
    pbt: PBTOptions | None = None

    @property
    def replaced(self) -> int:
        """Members in each round."""
        return max(1, round(self.pbt.fraction * self.size)) if self.pbt else 0

    def ranges(self, agent: Any) -> dict[str, list[float]]:
        given = self.search or {}
        if chosen := {name: limits for name, limits in given.items() if limits is not None}:
            return chosen
        defaults = WIDE_RANGES if self.pbt else {}
        return {name: limits for name, limits in defaults.items() if name in agent.traced() and name not in given}

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if 2 * self.replaced > self.size:
            yield "size", f"must be at least {2 * self.replaced}, so that the best and the worst members are different"

    def conflicts_with(self, agent: Any) -> Iterator[tuple[str, str]]:
        in_effect = agent.as_dict()
        numbers = [name for name, value in agent.traced().items() if not isinstance(value, dict) and name in in_effect]
        for name, limits in self.ranges(agent).items():
            ceiling = 0.9999999 if name in ("gamma", "tau", "min_decay_coef") else 1e30
            if name not in numbers:
                yield (
                    f"search.{name}",
                    f"is not an option of {shown_name(agent.kind)} that can be searched; {suggest(name, numbers)}",
                )
            elif len(limits) != 2 or not 1e-30 <= limits[0] <= limits[1] <= ceiling:
                yield f"search.{name}", f"must be [low, high], with 0 < low <= high <= {ceiling:g}, not {limits}"
            elif name in agent.dataset_returns():
                yield f"search.{name}", "cannot be searched with use_calibration, as the stored returns depend on it"
