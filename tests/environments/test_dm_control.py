import ctypes.util
import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import play

from environments.adapters.dm_control import ControlTask
from worldmodel import InputError
from worldmodel.config.options.schema import EnvOptions
from worldmodel.loop.tasks import build_task

pytest.importorskip("dm_control")
pytestmark = pytest.mark.filterwarnings("ignore::glfw.GLFWError")


def task_of(name, **options):
    return build_task(EnvOptions(name=f"dm_control/{name}", **options))


@pytest.mark.parametrize(("domain", "task"), [("finger", "turn_easy"), ("reacher", "hard"), ("walker", "walk")])
def test_a_used_copy_plays_the_librarys_own_episode_of_that_seed(domain, task):
    from dm_control import suite

    ours, theirs = ControlTask(domain, task, camera=0), suite.load(domain, task, task_kwargs={"random": 7})
    action = np.full(ours.action_space.shape, 0.5)
    ours.reset(seed=1)
    ours.step(-action)
    np.testing.assert_equal(ours.reset(seed=7)[0], theirs.reset().observation)
    for _ in range(20):
        step = theirs.step(action)
        np.testing.assert_equal(ours.step(action)[:4], (step.observation, step.reward, False, False))


def test_entries_keep_their_names_and_order():
    entries = task_of("Walker-Walk").observations.entries
    assert [(name, entry.shape) for name, entry in entries.items()] == [
        ("orientations", (14,)),
        ("height", ()),
        ("velocity", (9,)),
    ]


@pytest.mark.parametrize(("options", "decisions"), [({}, 500), ({"max_episode_steps": 1200}, 600)])
def test_an_episode_is_truncated_at_the_time_limit_and_never_terminates(options, decisions):
    rows = play(task_of("pendulum-swingup", action_repeat=2, **options), decisions + 1)
    assert (np.flatnonzero(rows.truncated).tolist(), rows.terminated.any()) == ([decisions - 1], False)


@pytest.mark.skipif("MUJOCO_GL" not in os.environ, reason="needs OpenGL: set MUJOCO_GL")
def test_pixels_are_the_cameras_picture_at_that_size():
    env = task_of("cartpole-swingup", pixels=32).env.factory()
    picture, _ = env.reset(seed=0)
    np.testing.assert_array_equal(picture, env.unwrapped._env.physics.render(32, 32, 0))
    assert np.asarray(picture).std() > 10


def test_without_opengl_it_says_what_to_set(monkeypatch):
    def no_screen(*_):
        raise RuntimeError("no OpenGL")

    monkeypatch.setattr("dm_control.mujoco.Physics.render", no_screen)
    with pytest.raises(InputError, match=r"no OpenGL.*MUJOCO_GL"):
        task_of("cartpole-swingup", pixels=32)


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
def test_a_program_that_drew_with_osmesa_ends_without_errors():
    program = """
from worldmodel.config.options.schema import EnvOptions
from worldmodel.loop.tasks import build_task
task = build_task(EnvOptions(name="dm_control/cartpole-swingup", wrap={"pixels": 16}))
task.copy_bytes
"""
    environment = {name: x for name, x in os.environ.items() if "OFFLOADING" not in name} | {"MUJOCO_GL": "osmesa"}
    ended = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    assert "Traceback" not in ended.stderr
