import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import Dial

from environments.task import Task
from worldmodel.config.options.schema import LoopOptions
from worldmodel.loop.exploration import RandomActions
from worldmodel.models.contract import TimeStep

OWN = 3.25  # the agent's action


def actions(warm_up=False, steps=0, first=False, **options):
    """[40, 500]."""
    random = RandomActions(LoopOptions(random_steps=1, **options), Task(Dial()).batch(500))
    own = jnp.full((500, 1), OWN)

    def step(now, key):
        last, held, at_start = now
        timestep = TimeStep(None, last, jnp.full(500, at_start | first))
        action, held = random.replace(own, held, timestep, warm_up, steps, key)
        return (action, held, False), action[:, 0]

    return np.asarray(jax.lax.scan(step, (own, random.none_held(), True), jax.random.split(jax.random.key(0), 40))[1])


@pytest.mark.parametrize(
    ("options", "kept"), [({}, 0), ({"random_hold": 4}, 0.75), ({"random_hold": 4, "first": True}, 0)]
)
def test_random_actions_are_held_within_an_episode(options, kept):
    taken = actions(warm_up=True, **options)
    assert (taken[1:] == taken[:-1]).mean() == pytest.approx(kept, abs=0.01)
    assert (taken.mean(), taken.var()) == pytest.approx((2, 16 / 12), abs=0.06)


def test_a_share_of_them_lies_at_the_bounds():
    taken = actions(warm_up=True, random_extremes=0.5)
    assert [(taken == 0).mean(), (taken == 4).mean(), (taken < 2).mean()] == pytest.approx([0.25, 0.25, 0.5], abs=0.01)


@pytest.mark.parametrize(("steps", "share"), [(0, 0.4), (75, 0.1), (100, 0), (200, 0)])
def test_later_a_fading_share_of_steps_is_random(steps, share):
    taken = actions(steps=steps, random_hold=4, random_share=0.4, random_fade=100)
    assert (taken != OWN).mean() == pytest.approx(share, abs=0.02 * bool(share))
