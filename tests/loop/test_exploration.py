import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import Dial

from worldmodel.config.options.schema import BurstOptions
from worldmodel.loop.exploration import Bursts, held_random_actions
from worldmodel.models.contract import TimeStep

SPACE, OWN = Dial.action_space, 3.25  # the agent's action


def played(choose, state=None, first=False):
    """Actions [40, 500], given by `choose(state, timestep, key)` with the next state."""

    def step(now, key):
        state, last, at_start = now
        state, action = choose(state, TimeStep(None, last, jnp.full(500, at_start | first)), key)
        return (state, action, False), action[:, 0]

    return np.asarray(
        jax.lax.scan(step, (state, jnp.zeros((500, 1)), True), jax.random.split(jax.random.key(0), 40))[1]
    )


@pytest.mark.parametrize(("hold", "first", "kept"), [(1, False, 0), (4, False, 0.75), (4, True, 0)])
def test_random_actions_are_held_within_an_episode(hold, first, kept):
    taken = played(lambda _, timestep, key: (None, held_random_actions(SPACE, timestep, hold, key)), first=first)
    assert (taken[1:] == taken[:-1]).mean() == pytest.approx(kept, abs=0.01)
    assert (taken.mean(), taken.var()) == pytest.approx((2, 16 / 12), abs=0.06)


@pytest.mark.parametrize(("steps", "paid", "share"), [(0, 0, 0.4), (75, 1, 0.1), (10, 2, 0.2), (200, 0, 0), (0, 4, 0)])
def test_bursts_lie_at_the_bounds_and_fade_with_steps_and_with_rewards(steps, paid, share):
    options, own = BurstOptions(share=0.4, length=4, fade_steps=100, fade_rewards=4), jnp.full((500, 1), OWN)
    start = Bursts.none(500).after(jnp.array([-1, 0] + [0.5] * paid))
    taken = played(lambda state, timestep, key: state.replace(options, SPACE, timestep, own, steps, key), start)
    shares = [(taken == action).mean() for action in (0, 4, OWN)]
    assert shares == pytest.approx([share / 2, share / 2, 1 - share], abs=0.02 * bool(share))
    assert (taken[1:] == taken[:-1]).mean() >= 0.75
