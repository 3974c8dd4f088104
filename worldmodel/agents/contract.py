"""What the loop needs of an agent. Every method is a pure function for one run."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from environments.task import TaskState
from worldmodel.models.contract import Metrics, Percept
from worldmodel.networks.layers import Params
from worldmodel.networks.optimiser import Hyper
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import Sampler

OCCASIONAL = "/occasions"


class AgentState(NamedTuple):
    params: dict[str, Params]  # all that acting and imagining need: what params.pkl stores
    hyper: Hyper  # the config's traced options
    training: Any  # optimiser states, target networks


class Stage(NamedTuple):
    """Where an iteration lies in a run's phases."""

    online: Array
    entering: Array  # true in the first online iteration
    progress: Array  # the online steps taken since the warm-up, as a share of all online steps


def occasional(
    due: Array, update: Callable[[AgentState], tuple[AgentState, Metrics]], state: AgentState
) -> tuple[AgentState, Metrics]:
    """`update`, only if it is `due`. Its metrics are marked, so that they are averaged over the times it was made."""
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(update, state)[1])
    state, metrics = jax.lax.cond(due, update, lambda state: (state, zeros), state)
    return state, {name + OCCASIONAL: value for name, value in metrics.items()} | {OCCASIONAL: 1.0 * due}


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

    def on_dataset(self, state: AgentState, rows: Transition) -> AgentState:
        """See all of a dataset's rows [N, ...], before anything else."""

    def on_stage(self, state: AgentState, stage: Stage) -> AgentState:
        """Before every iteration."""

    def update(self, state: AgentState, batch: Transition, updates: Array, key: Array) -> tuple[AgentState, Metrics]:
        """Learn from the sampler's windows [B, L, ...], after `updates` earlier updates."""
