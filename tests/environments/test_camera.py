import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from helpers import play

from environments.adapters.playground import Camera
from environments.contract import EnvError
from worldmodel.config.options.schema import EnvOptions
from worldmodel.loop.tasks import build_task

mujoco = pytest.importorskip("mujoco")

# A camera 2 above a ball sees from −2 to 2, so a unit is a quarter of the picture.
BALL = """<mujoco><worldbody>
    <camera pos="0 0 2" fovy="90"/>
    <body><joint type="slide" axis="1 0 0"/><geom size="0.2" rgba="1 0 0 1"/></body>
</worldbody></mujoco>"""


@pytest.mark.skipif("MUJOCO_GL" not in os.environ, reason="needs OpenGL: set MUJOCO_GL")
@pytest.mark.parametrize(("position", "column"), [(0, 31.5), (1, 47.5), (-1, 15.5)])
def test_a_picture_shows_the_state_whichever_thread_asks(position, column):
    camera = Camera(mujoco.MjModel.from_xml_string(BALL), 64)
    with ThreadPoolExecutor(1) as other:
        picture = other.submit(camera.picture, [position], np.zeros((0, 3)), np.zeros((0, 4))).result()
    assert (picture.shape, picture.dtype) == ((64, 64, 3), np.uint8)
    assert np.argwhere(picture[..., 0]).mean(axis=0) == pytest.approx([31.5, column], abs=0.5)


def test_without_opengl_it_says_what_to_set(monkeypatch):
    def no_screen(*_):
        raise mujoco.FatalError("no OpenGL")

    monkeypatch.setattr(mujoco, "Renderer", no_screen, raising=False)
    with pytest.raises(EnvError, match=r"no OpenGL.*MUJOCO_GL"):
        Camera(mujoco.MjModel.from_xml_string(BALL), 64)


def test_gymnasiums_mujoco_tasks_draw_in_one_thread_each_with_its_own_context():
    current, seen = {}, []

    class Drawing(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)

        def __init__(self, render_mode=None):
            viewer = SimpleNamespace(make_context_current=lambda: current.update({threading.get_ident(): self}))
            self.mujoco_renderer = SimpleNamespace(viewer=viewer)

        def reset(self, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, 0.0, False, False, {}

        def render(self):
            seen.append(current.get(threading.get_ident()) is self)
            return np.zeros((8, 8, 3), np.uint8)

    play(build_task(EnvOptions(name=Drawing, pixels=8)), 3)
    assert (len(seen) > 3, all(seen), len(current)) == (True, True, 1)
