import jax
import numpy as np
from helpers import agent_of, assert_same_trees, tiny
from jax.flatten_util import ravel_pytree
from probes import Counter

from worldmodel.agents.model_training import trainable
from worldmodel.replay.ring import blank_rows

PLAIN = tiny("ensemble", {"name": Counter})
AVERAGING = tiny("ensemble", {"name": Counter}, agent__model_averaging=0.25)


def models_after_steps(agent, state, steps):
    """The weights in use at the start, and after each step."""
    windows = blank_rows(agent.task, 4, 1)
    windows = windows._replace(reward=windows.reward + 1, next_obs=windows.next_obs + 1)
    step, models = jax.jit(agent.trainer.step), [state.params["model"]]
    for _ in range(steps):
        state, *_ = step(state, windows, jax.random.key(0))
        models.append(state.params["model"])
    return [ravel_pytree(trainable(model))[0] for model in models]


def test_the_model_in_use_is_the_running_mean_of_what_plain_training_gives():
    start, first, second = models_after_steps(*agent_of(PLAIN), 2)
    *_, averaged = models_after_steps(*agent_of(AVERAGING), 2)
    assert np.abs(second - first).max() > 1e-4
    np.testing.assert_allclose(averaged, 0.75 * (0.75 * start + 0.25 * first) + 0.25 * second, atol=1e-6)


def test_training_goes_on_from_a_loaded_model():
    agent, fresh = agent_of(AVERAGING)
    stored = jax.tree.map(lambda x: x + 1, fresh.params["model"])
    loaded = agent.starting_from(fresh, {"model": stored})
    assert_same_trees(loaded.training["latest_model"], trainable(stored))
