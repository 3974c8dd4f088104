"""An episode as a GIF."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from PIL import Image

from environments.drawing import draw_observation
from worldmodel.agents.contract import AgentState
from worldmodel.results.files import replacing
from worldmodel.run.playback import Player

MAX_FRAMES = 1000
SMALLEST_SIDE = 192


def save_video(player: Player, agent: AgentState, key: Array, path: Path) -> None:
    """Until the episode ends, or for as many steps as an evaluation plays."""
    moments = list(islice(_episode(player, agent, key), min(player.setup.eval_steps + 1, MAX_FRAMES)))
    env: Any = player.task.env
    if hasattr(env, "render"):
        pictures = [env.render(player.task.simulator(state)) for state, _ in moments]
    else:
        observations = np.array([obs for _, obs in moments])
        pictures = draw_observations(env, observations, observations)
    save_gif([enlarged(picture) for picture in pictures], path)


def draw_observations(env: Any, observations: np.ndarray, real: np.ndarray) -> list[np.ndarray]:
    """As the task draws them, or else on the scale of its `real` ones. Both are [N, ...]."""
    if not hasattr(env, "render_observation"):
        return [draw_observation(obs, np.abs(real.astype(float)).max(axis=0)) for obs in observations]
    try:
        return [env.render_observation(obs) for obs in observations]
    except (TypeError, IndexError):  # a task that indexes with its observation cannot draw a decoder's means
        return [env.render_observation(obs) for obs in observations.astype(float).round().astype(real.dtype)]


def enlarged(picture: np.ndarray) -> Image.Image:
    image = Image.fromarray(np.asarray(picture, np.uint8))
    factor = -(-SMALLEST_SIDE // max(image.size))
    return image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)


def save_gif(frames: list[Image.Image], path: Path, milliseconds: int | None = None) -> None:
    duration = milliseconds or (200 if len(frames) <= 101 else 40)
    with replacing(path) as file:
        frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)


def _episode(player: Player, agent: AgentState, key: Array) -> Iterator[tuple[Any, Any]]:
    """(state, observation) from the first to the last."""

    def at(tree: Any, step: int) -> Any:
        return jax.tree.map(lambda x: x[step], tree)

    for rows, before, after in player.play(agent, key):
        for step in range(len(rows.reward)):
            yield at(before, step), rows.obs[step]
            if rows.terminated[step] or rows.truncated[step]:
                yield at(after, step), rows.next_obs[step]
                return
