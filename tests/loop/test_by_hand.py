"""`act`, `observe` and `learn` in a loop of the user's own, which steps no environment of ours."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_trees, tiny
from probes import Bandit

from worldmodel.agents.building import hyper_of
from worldmodel.config.loading.plan import make_plan
from worldmodel.loop.build import build
from worldmodel.loop.drivers import Message
from worldmodel.loop.loop import Loop, RealStep
from worldmodel.models.contract import TimeStep
from worldmodel.replay.ring import Transition


def test_the_three_functions_learn_what_a_machine_pays():
    learner = {"lr": 0.1, "temperature": 10, "network": {"hidden_layers": 0}}
    options = {"num_envs": 4, "learning_starts": 20, "updates_per_iter": 10}
    setup = build(
        make_plan(tiny(env={"name": Bandit}, agent__learner=learner, loop=options, steps=100)).points[0].config
    )
    loop, schedule = Loop(setup), setup.schedule
    act, observe, learn = map(jax.jit, (loop.act, loop.observe, loop.learn))
    state = jax.jit(loop.init)(jax.random.key(0), hyper_of(setup.config), None, None, None)

    obs, ends, payments = np.ones((4, 1), bool), np.ones(4, bool), np.float32([3, -1, 2])  # not the bandit's own
    timestep, paid = TimeStep.at_start(obs, setup.task.action_space), []
    for iteration in range(schedule.iterations):
        clock, (phase, _) = schedule.clock_at(iteration), schedule.phase_at(iteration)
        acted, action, kept = act(state, timestep, clock, phase, 0)
        assert_same_trees(acted, state)  # this agent has no carry
        paid.append(payments[np.asarray(action)])
        step = RealStep(Transition(obs, action, paid[-1], obs, ends, ~ends), first=ends, succeeded=~ends)
        state, cursor = observe(acted, clock.cursor, step, kept)
        assert cursor == schedule.clock_at(iteration + 1).cursor
        state = learn(state, clock._replace(cursor=cursor), phase, None)

    metrics = state.metrics.read()
    assert (metrics["train_episodes"], metrics["train_return"]) == (100, pytest.approx(np.mean(paid), 1e-5))
    assert state.agent.training["learner"].optimisers["q"].count == (25 - 5) * 10
    q = setup.agent.learner.q(state.agent.params["learner"]["q"], jnp.ones((1, 1)))
    np.testing.assert_allclose(q, [payments], atol=0.05)


def test_a_message_carries_every_dtype_for_each_run():
    one = {"flags": np.array([True, False, True]), "number": np.int32(-7), "seed": np.uint32([2**32 - 1])}
    one |= {"nothing": None, "pixels": np.uint8([[1, 2, 255]]), "values": np.float32([[0.1, np.nan], [-np.inf, 3]])}
    other = jax.tree.map(np.zeros_like, one)
    message = Message(one)
    packed = message.pack(jax.tree.map(lambda *runs: np.stack(runs), one, other), runs=2)
    assert (packed.shape, packed.dtype, message.spec.shape) == ((2, 30), np.uint8, (30,))
    for bytes_of_run, run in zip(packed, (one, other), strict=True):
        assert_same_trees(jax.device_get(jax.jit(message.unpack)(bytes_of_run)), run)

    blank = message.blank([one["flags"], -7], runs=1)[0]
    assert_same_trees(jax.device_get(message.unpack(blank)), other | {"flags": one["flags"], "number": one["number"]})
