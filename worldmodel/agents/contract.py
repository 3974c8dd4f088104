"""What the loop needs of an agent. Every method is a pure function for one run."""

from typing import Any, NamedTuple, Protocol

from jax import Array

from environments.task import TaskState
from worldmodel.models.contract import Metrics, Percept
from worldmodel.networks.mlp import Params
from worldmodel.networks.optimiser import Hyper
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import Sampler


class AgentState(NamedTuple):
    params: dict[str, Params]  # all that acting and imagining need: what params.pkl stores
    hyper: Hyper  # the config's traced options
    training: Any  # optimiser states, target networks


class Agent(Protocol):
    @property
    def sampler(self) -> Sampler: ...

    def init(self, key: Array, hyper: Hyper) -> AgentState: ...

    def initial_carry(self, num_envs: int) -> Any:
        """What the agent remembers between the steps of an episode."""

    def act(self, state: AgentState, carry: Any, percept: Percept, key: Array, explore: bool) -> tuple[Any, Array]:
        """The next carry, and actions [E, ...]. It must not read `state.training`."""

    def extras(self, simulator: TaskState) -> Any:
        """What to store with each row, given the simulator's state [E, ...] before the action."""

    def on_rows(self, state: AgentState, rows: Transition) -> AgentState:
        """See new real rows [E, ...] once, as normalisers must."""

    def update(self, state: AgentState, batch: Transition, updates: Array, key: Array) -> tuple[AgentState, Metrics]:
        """Learn from the sampler's windows [B, L, ...], after `updates` earlier updates."""
