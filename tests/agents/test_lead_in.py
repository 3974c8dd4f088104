import jax
import jax.numpy as jnp
import pytest
from helpers import agent_of, tiny
from probes import Counter

from worldmodel import InputError, extend
from worldmodel.config.loading.plan import make_plan
from worldmodel.replay.ring import blank_rows

KEY = jax.random.key(0)


class Counting(extend.ImaginingModel):
    """It counts up. An episode ends on reaching 3, and the step to 102 is not trusted."""

    def step(self, params, state, action, key):
        return state + 1

    def outcomes(self, params, states, actions, next_states):
        return 0 * states[..., 0], 1.0 * (next_states[..., 0] != 3)

    def imagine_step(self, params, hyper, state, action, key):
        step = super().imagine_step(params, hyper, state, action, key)
        return step._replace(extras={"trusted": 1.0 * (step.state[:, 0] != 102)})


@pytest.mark.parametrize(
    ("lead_in", "real", "expected"),
    [
        (4, range(0, 1600, 100), [1, 101, 2, 100, 0, 101, 1, 100, *range(800, 1600, 100)]),
        (50, [10, 20, 30, 40, 50], [11, 12, 30, 40, 50]),
        (4, [10], [10]),
    ],
)
def test_half_of_the_starts_lie_on_paths_that_begin_again_at_an_end_or_a_doubt(lead_in, real, expected):
    config = tiny(env={"name": Counter}, agent__lead_in=lead_in)
    agent, state = agent_of(config | {"agent": config["agent"] | {"model": {"kind": Counting}}})
    windows = blank_rows(agent.task, len(real), 1)
    windows = windows._replace(obs=windows.obs + jnp.array(real)[:, None, None])
    imagined = jax.jit(agent.imagine)(state, windows, KEY, KEY)
    assert imagined.rollout.features[0, :, 0].tolist() == expected
    assert imagined.starts.obs[:, 0, 0].tolist() == list(real)


def test_the_actor_critic_refuses_it():
    with pytest.raises(InputError, match=r"agent\.lead_in: is not for actor_critic"):
        make_plan(tiny("perfect", agent__lead_in=3, agent__learner__kind="actor_critic"))
