import importlib.util

import jax
import numpy as np
import pytest
from helpers import play, tiny

import worldmodel
from environments import EnvError
from environments.registry import make
from environments.task import Task
from worldmodel import InputError


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(EnvError, match="needs the `playground` extra"):
        make("playground/CartpoleBalance")


@pytest.mark.filterwarnings("ignore")
def test_a_control_task_is_truncated_and_starts_afresh():
    pytest.importorskip("mujoco_playground")
    env = make("playground/pendulumswingup")
    assert (env.time_limit, env.observation_space.shape, env.env.mjx_model.impl.value) == (1000, (3,), "jax")
    with jax.numpy_rank_promotion("allow"):
        rows = play(Task(env, max_episode_steps=3), 7)
    assert (np.flatnonzero(rows.truncated).tolist(), rows.terminated.any()) == ([2, 5], False)
    assert (rows.obs[1:] == rows.next_obs[:-1]).all(axis=1).tolist() == [True, True, False] * 2
    assert len(np.unique(rows.obs[::3, 0])) == 3
    np.testing.assert_allclose(np.square(rows.next_obs[:, :2]).sum(axis=1), 1, 1e-5)  # a cosine and a sine

    for env, message in [
        ({"name": "playground/CheetahRum"}, "CheetahRun"),
        ({"name": "playground/PointMass", "vision": True}, "unknown"),
    ]:
        with pytest.raises(InputError, match=message):
            worldmodel.train(tiny(env=env))
