"""Atari games as the 100k benchmark plays them (Kaiser et al., 2020), through Gymnasium's preprocessing."""

from collections.abc import Mapping
from typing import Any

import gymnasium

from environments.adapters.gymnasium import GymnasiumEnvironment, adapt
from environments.contract import EnvError
from environments.names import match_name, require_extra, suggest
from environments.options import Option, check_options
from environments.registry import call_factory

MOST_FRAMES = 108_000  # half an hour of play
STACKED_FRAMES = 4
_OF_THE_GAME = {
    "repeat_action_probability": Option(float, 0.0),
    "full_action_space": Option(bool, False),
    "mode": Option(int, None),
    "difficulty": Option(int, None),
}
_OF_THE_PICTURE = {
    "noop_max": Option(int, 30),
    "frame_skip": Option(int, 4),
    "screen_size": Option(int, 84),
    "grayscale_obs": Option(bool, True),
}


def make_registered(name: str, options: Mapping[str, Any], time_limit: int | None) -> GymnasiumEnvironment:
    """An episode is a whole game, with all its lives, and rewards are not clipped."""
    for module in ("ale_py", "cv2"):
        require_extra(module, "atari", f"env.name: atari/{name}")
    import ale_py

    games = [spec.name for spec in gymnasium.registry.values() if spec.namespace == "ALE"]
    game = match_name(name.removeprefix("ALE/").removesuffix("-v5").replace("_", ""), games)
    if game is None:
        raise EnvError(f"env.name: there is no Atari game {name!r}; {suggest(name, games)}")
    own = _OF_THE_GAME | _OF_THE_PICTURE
    chosen = {key: option.default for key, option in own.items()} | check_options(options, own)
    of_the_game, of_the_picture = ({key: chosen[key] for key in part} for part in (_OF_THE_GAME, _OF_THE_PICTURE))

    def factory(**more: Any) -> Any:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # or every copy prints a banner
        env = gymnasium.make(f"ALE/{game}-v5", frameskip=1, disable_env_checker=True, **of_the_game, **more)
        return gymnasium.wrappers.AtariPreprocessing(env, **of_the_picture)

    env: Any = adapt(factory, call_factory(factory, {}), None)
    env.time_limit, env.default_frames, env.known_options = MOST_FRAMES // chosen["frame_skip"], STACKED_FRAMES, own
    return env
