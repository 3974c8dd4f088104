"""An episode as a GIF."""

import math
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from PIL import Image

from environments.drawing import draw_observation
from environments.host.task import HostTask
from environments.task import Task
from worldmodel.agents.contract import AgentState
from worldmodel.loop.acting import Player
from worldmodel.runtime.files import replacing
from worldmodel.runtime.signals import impatiently

MAX_FRAMES = 1000
SMALLEST_SIDE = 192


def save_video(player: Player, agent: AgentState, key: Array, path: Path, command: str | None = None) -> None:
    """Record until the episode ends, or for as many steps as an evaluation plays."""
    moments = list(islice(_episode(player, agent, key), min(player.setup.eval_steps + 1, MAX_FRAMES)))
    states, observations, actions = zip(*moments, strict=True)
    pictures = _own_pictures(player.task, states, actions[:-1])
    shown = player.task.frames.newest(np.array(observations)) if player.task.frames else np.array(observations)
    pictures = pictures or draw_observations(player.task, shown, shown)
    save_gif([enlarged(picture) for picture in pictures], path, command=command)


def _own_pictures(task: Task, states: Sequence[Any], actions: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The task's own pictures of its states; none, if it cannot draw them."""
    if not isinstance(task, HostTask):
        return [task.env.render(task.simulator(state)) for state in states] if hasattr(task.env, "render") else []
    try:
        with impatiently():  # in the main thread, which some windowing systems insist on
            return [np.asarray(picture, np.uint8) for picture in task.pictures(int(states[0].seed), actions)]
    except Exception as error:  # no pygame, no OpenGL, or a factory that takes no render_mode
        warnings.warn(f"the video shows observations, as the environment did not draw itself: {error}", stacklevel=2)
        return []


def draw_observations(task: Task, observations: np.ndarray, real: np.ndarray) -> list[np.ndarray]:
    """Observations [N, ...] as the task draws them, or else as bars or grids on the scale of the `real` ones."""
    env = task.env
    if not hasattr(env, "render_observation"):
        if task.images:
            return list(task.images.pictures(observations))
        scale = np.abs(real.astype(float)).max(axis=0)
        return [draw_observation(obs, scale) for obs in observations]
    try:
        return [env.render_observation(obs) for obs in observations]
    except (TypeError, IndexError):  # a task that indexes with its observation cannot draw a decoder's means
        return [env.render_observation(obs) for obs in observations.astype(float).round().astype(real.dtype)]


def enlarged(picture: np.ndarray) -> Image.Image:
    image = Image.fromarray(np.asarray(picture, np.uint8))
    factor = math.ceil(SMALLEST_SIDE / max(image.size))
    return image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)


def save_gif(
    frames: list[Image.Image], path: Path, milliseconds: int | None = None, command: str | None = None
) -> None:
    duration = milliseconds or (200 if len(frames) <= 101 else 40)
    with replacing(path, command) as file:
        frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)


def _episode(player: Player, agent: AgentState, key: Array) -> Iterator[tuple[Any, Any, Any]]:
    """(state, observation, the action taken there) from the first to the last."""

    def at(tree: Any, step: int) -> Any:
        return jax.tree.map(lambda x: x[step], tree)

    for rows, before, after in player.play(agent, key):
        for step in range(len(rows.reward)):
            yield at(before, step), rows.obs[step], rows.action[step]
            if rows.terminated[step] or rows.truncated[step]:
                yield at(after, step), rows.next_obs[step], None
                return
