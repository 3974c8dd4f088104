"""Keeping a machine's limits: the shield's choice, and what the agent foresees and learns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NETWORK

from environments.spaces.actions import Actions
from worldmodel import Box, Trainer
from worldmodel.machine.shield import Shield
from worldmodel.planners.limits import Limits


@pytest.mark.parametrize(
    ("level", "wanted", "fallback", "error", "taken"),
    [
        (0, 2.0, 0.0, 0, 2.0),  # it is safe
        (0, 8.0, 0.0, 0, 5.0),  # the nearest that is
        (0, 8.0, 0.0, 0.5, 4.0),  # with a margin of 1.5
        (0, 8.0, 7.0, 0, 5.0),  # another, where the fallback is not safe either
        (20, 8.0, 3.0, 0, 3.0),  # none is, so the fallback acts
        (11, 8.0, 3.0, 0, 0.0),  # unless another does far less harm
        (11, 8.0, None, 0, 0.0),  # as without a fallback
        (0, 8.0, None, 0, 5.0),
    ],
)
def test_the_shield_takes_the_nearest_action_that_keeps_a_tank_below_its_limit(level, wanted, fallback, error, taken):
    shield = Shield(Limits(([-np.inf], [10]), ([0], [8]), [np.inf]), Actions(Box(0, 8, (1,))))
    candidates = shield.candidates(jnp.array([[wanted]]), None if fallback is None else jnp.array([[fallback]]))

    def forecast(inflows):
        return level + inflows[:, None] * jnp.array([[[1.0], [2.0]]])

    chosen = shield.choice(candidates, forecast, jnp.array([1.0 * error]), fallback is not None)
    assert candidates[chosen, 0] == pytest.approx(taken)


def test_a_limit_that_no_step_has_shown_is_foreseen_and_costs_reward_in_imagination():
    """The level is the last inflow, and more pays more. The warm-up keeps it within ±0.3."""
    random, model = np.random.default_rng(0), {"kind": "ensemble", "members": 2, "linear": True, "lr": 0.02}
    agent = {
        "kind": "model_based",
        "model": model | {"network": NETWORK},
        "learner": {"kind": "sac", "network": NETWORK},
    }
    config = {"agent": agent | {"horizon": 1}, "loop": {"learning_starts": 20, "random_steps": 400}}
    options = {"limits": {0: (None, 0.6)}, "overrides": {"machine.lookahead": 1, "machine.handover": 0}}
    warm_up = random.uniform(-0.3, 0.3, 400).tolist()
    spaces = Box(-9, 9, (1,)), Box(-1, 1, (1,))
    with Trainer(
        "run", *spaces, config=config, fallback=lambda _: warm_up.pop() if warm_up else 0, **options
    ) as trainer:
        level, levels, replaced = [0.0], [], 0
        while trainer.steps < 440:
            level = trainer.act(level)
            trainer.observe(level, level[0])
            levels, replaced = [*levels, level[0]], replaced + trainer.replaced
        wave = trainer._learning.wave
        state = next(wave.on_host(lambda state: state.agent))
    assert 0.35 < max(levels) < 0.6 and replaced

    world, actions = wave.setup.agent.imagination(state), jnp.array([[[0.0]]])
    rewards = jax.jit(lambda: [world.scenario.penalty(jnp.array([[[x]]]))[0, 0] for x in (0.0, 0.7, 0.8)])()
    level_unit, reward_unit = wave.setup.agent.model.usual_sizes(state.params["model"])
    assert rewards[0] == 0 and rewards[2] - rewards[1] == pytest.approx(float(reward_unit / level_unit[0]), rel=1e-3)
    flat = world.scenario._replace(penalty=lambda obs: jnp.full(obs.shape[:2], 3.0))
    model, key = wave.setup.agent.model, jax.random.key(0)
    plain, penalised = jax.jit(
        lambda: [
            model.imagine(state.params["model"], actions[0], actions, key, scenario=x).rewards for x in (None, flat)
        ]
    )()
    np.testing.assert_allclose(plain - penalised, 3, rtol=1e-5)
