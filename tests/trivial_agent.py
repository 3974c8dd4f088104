"""An agent that compiles in an instant, for tests of folders, resuming and flags.

Importing this module makes `trivial` a kind of agent in configs. No list or manual shows it, and it needs no trust.
"""

from typing import Literal

import jax
import jax.numpy as jnp

from environments import Discrete
from worldmodel.agents.contract import Agent, AgentState
from worldmodel.config.options import parsing
from worldmodel.config.options.capabilities import AgentOptions
from worldmodel.config.options.schema import Config
from worldmodel.config.options.section import Component, Size, Weight, kinds_of


class TrivialOptions(Component, AgentOptions):
    implementation = "trivial_agent:Trivial"

    kind: Literal["trivial"] = "trivial"
    batch_size: Size = 8
    lr: Weight = 0.001


class Trivial(Agent):
    """Its weights chase a noisy summary of each batch, with momentum, and its actions follow from them.

    So a run changes with any row, key, count of updates or piece of state that is lost. A huge `lr` diverges.
    """

    def init(self, key, hyper):
        return AgentState({"w": jax.random.uniform(key, (3,))}, hyper, jnp.zeros(3))

    def act(self, state, carry, timestep, key, explore):
        space, obs = self.task.action_space, timestep.obs
        share = 100 * state.params["w"].sum() + _summary(obs)
        share = (share + jax.random.uniform(key, share.shape) if explore else share) % 1
        if isinstance(space, Discrete):
            return carry, jnp.clip((share * space.n).astype(jnp.int32), 0, space.n - 1)
        low, high = (jnp.broadcast_to(bound, space.shape).astype(float)[None] for bound in (space.low, space.high))
        return carry, low + (high - low) * share.reshape(-1, *[1] * len(space.shape))

    def update(self, state, batch, updates, key):
        seen = [_summary(batch.obs) - _summary(batch.next_obs) / 2, _summary(batch.action), batch.reward]
        target = jnp.stack([x.mean() for x in seen]) + jax.random.uniform(key, (3,)) + 1 / (1 + updates)
        error = target - state.params["w"]
        momentum = (state.training + error) / 2
        params = {"w": state.params["w"] + state.hyper["lr"] * momentum}
        return AgentState(params, state.hyper, momentum), {"loss": jnp.square(error).mean()}


def _summary(x):
    """One number for each of the first axis, in which the entries count differently."""
    x = x.reshape(len(x), -1).astype(float)
    return (x / (1 + jnp.arange(x.shape[1]))[None]).sum(axis=1)


def _register():
    field = Config.model_fields["agent"]
    listed = field.annotation
    field.annotation = listed | TrivialOptions
    Config.model_rebuild(force=True)
    field.annotation = listed
    parsing.kinds_of = lambda each: kinds_of(each) | ({"trivial": TrivialOptions} if each is field else {})


_register()
