"""Pictures of a MuJoCo model, by its own renderer."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np

from environments.blame import raised
from environments.contract import EnvError


class Camera:
    """Its first camera, if it has one. OpenGL belongs to one thread, so all pictures are taken in one of our own."""

    def __init__(self, model: Any, size: int) -> None:
        self._model, self._size, self._thread = model, size, ThreadPoolExecutor(1)
        try:
            self._thread.submit(lambda: self._renderer).result()
        except Exception as error:
            raise EnvError(
                f"env.pixels: MuJoCo cannot draw here ({raised(error)}); without a screen, set MUJOCO_GL=egl or osmesa"
            ) from error

    def picture(self, qpos: Any, mocap_pos: Any, mocap_quat: Any) -> np.ndarray:
        return self._thread.submit(self._picture, *map(np.asarray, (qpos, mocap_pos, mocap_quat))).result()

    @cached_property
    def _renderer(self) -> Any:
        import mujoco

        self._data = mujoco.MjData(self._model)
        return mujoco.Renderer(self._model, self._size, self._size)

    def _picture(self, qpos: np.ndarray, mocap_pos: np.ndarray, mocap_quat: np.ndarray) -> np.ndarray:
        import mujoco

        self._data.qpos, self._data.mocap_pos, self._data.mocap_quat = qpos, mocap_pos, mocap_quat
        mujoco.mj_fwdPosition(self._model, self._data)
        self._renderer.update_scene(self._data, camera=0 if self._model.ncam else -1)
        return self._renderer.render()
