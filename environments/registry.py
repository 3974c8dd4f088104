"""From a name, a factory or an object to an environment, with the options that we add to any.

Listing the names imports nothing.
"""

import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from environments.contract import EnvError, Environment
from environments.names import import_object, match_name, raised, suggest
from environments.options import Option, check_options, options_of, whole_number

BUILT_IN = {
    "PanFlute": "environments.paper.pan_flute:PanFlute",
    "ButtonGrid": "environments.paper.button_grid:ButtonGrid",
    "ProcMaze": "environments.paper.mazes:ProcMaze",
    "OpenGrid": "environments.paper.mazes:OpenGrid",
    "PointMaze": "environments.goals.maze:PointMaze",
    "Reacher": "environments.goals.tabletop:Reacher",
    "Pusher": "environments.goals.tabletop:Pusher",
    "Inventory": "environments.inventory:Inventory",
    "FaintGoal": "environments.faint_goal:FaintGoal",
}

# Known without importing JAX, so that a config can switch tasks and keep what they share. A test checks it.
_MAZE = {"grid_size": 10, "spontaneous_termination": True, "teleport_on_termination": True}
_GOAL = {"dense_reward": False, "terminate_on_success": False}
BUILT_IN_DEFAULTS: dict[str, dict[str, Any]] = {
    "PanFlute": {"num_pipes": 5, "spontaneous_reward": True},
    "ButtonGrid": {"grid_size": 10, "num_buttons": 3, "spontaneous_reset": True, "activate_on_reset": True},
    "ProcMaze": _MAZE,
    "OpenGrid": _MAZE,
    "PointMaze": {"layout": "u", **_GOAL},
    "Reacher": _GOAL,
    "Pusher": _GOAL,
    "Inventory": {},
    "FaintGoal": {},
}
BUILT_IN_OPTIONS = {name: tuple(defaults) for name, defaults in BUILT_IN_DEFAULTS.items()}
CONTINUING = ("PanFlute", "ButtonGrid")

# A family's function takes the name after the slash, the options, and the time limit asked for.
FAMILIES = {
    "gymnax": "environments.adapters.gymnax:make_registered",
    "playground": "environments.adapters.playground:make_registered",
    "dm_control": "environments.adapters.dm_control:make_registered",
    "brax": "environments.adapters.brax:make_registered",
    "gymnasium": "environments.adapters.gymnasium:make_registered",
    "craftax": "environments.adapters.craftax:make_registered",
    "navix": "environments.adapters.navix:make_registered",
    "atari": "environments.adapters.atari:make_registered",
}

# A test keeps this equal to gymnax's own list, which takes seconds to import.
GYMNAX_NAMES = (
    *("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"),
    *(f"{game}-MinAtar" for game in ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")),
    *(f"{task}-bsuite" for task in ("Catch", "DeepSea", "MemoryChain", "UmbrellaChain")),
    *(f"{task}-bsuite" for task in ("DiscountingChain", "SimpleBandit")),
    *(f"{task}-misc" for task in ("Snake", "FourRooms", "MetaMaze", "PointRobot", "BernoulliBandit")),
    *(f"{task}-misc" for task in ("GaussianBandit", "Reacher", "Swimmer", "Pong", "FrozenLake")),
)
BRAX_NAMES = (
    *("ant", "halfcheetah", "hopper", "humanoid", "humanoidstandup", "inverted_pendulum"),
    *("inverted_double_pendulum", "pusher", "reacher", "swimmer", "walker2d"),
)
CRAFTAX_NAMES = tuple(f"Craftax-{game}{view}-v1" for game in ("Classic-", "") for view in ("Symbolic", "Pixels"))
BRAX_GOAL_TASKS = {
    "goal_reacher": "environments.adapters.brax_goals:GoalReacher",
    "goal_pusher": "environments.adapters.brax_goals:GoalPusher",
    "goal_ant": "environments.adapters.brax_goals:GoalAnt",
    "goal_ant_maze": "environments.adapters.brax_goals:GoalAntMaze",
}
HANDICAPS = {  # which make another, harder task
    "keep": Option(Any, None),
    "observation_noise": Option(Annotated[float, Field(ge=0, le=1e30)], None),
    "action_delay": Option(Annotated[int, Field(ge=0, le=1024)], None),
}
OURS = HANDICAPS | {
    "frame_stack": Option(Annotated[int, Field(ge=1, le=1024)], None),
    "pixels": Option(Annotated[int, Field(ge=8, le=512)], None),
    "workers": Option(Annotated[int, Field(ge=1, le=1024)], None),
}


class GymnaxPair:
    """What `gymnax.make` returns, as one object, which a config does not take for a list."""

    def __init__(self, env: Any, params: Any) -> None:
        self.env, self.params = env, params
        self.__qualname__ = type(env).__qualname__  # the name under which a run stores it


def environment_names() -> list[str]:
    brax = (f"brax/{name}" for name in (*BRAX_NAMES, *BRAX_GOAL_TASKS))
    return [
        *BUILT_IN,
        *(f"gymnax/{name}" for name in GYMNAX_NAMES),
        *brax,
        *(f"craftax/{name}" for name in CRAFTAX_NAMES),
    ]


def canonical_name(name: str) -> str:
    return match_name(name, environment_names()) or name


def make(source: Any, options: Mapping[str, Any] | None = None, time_limit: int | None = None) -> Environment:
    """Make the environment that `source` stands for.

    `time_limit` reaches the libraries that keep their own clock; `Task` applies it to all.
    """
    options = options or {}
    if isinstance(source, str):
        family, slash, name = source.partition("/")
        if slash and family.lower() in FAMILIES:
            return _from_family(family.lower(), name, dict(options), time_limit)
        source = _look_up(source)
    factory, source = None, (source.env, source.params) if isinstance(source, GymnaxPair) else source
    if _is_factory(source):
        factory = partial(source, **check_options(options, *options_of(source)))
        source, options = call_factory(factory, {}), {}
    if "gymnasium" in sys.modules and isinstance(source, sys.modules["gymnasium"].Env):
        check_options(options, {})
        return import_object("environments.adapters.gymnasium:adapt")(factory, source, time_limit)
    env, params = source if isinstance(source, tuple | list) and len(source) == 2 else (source, None)
    if library := _library_of(env):
        return import_object(f"environments.adapters.{library}:adapt")(env, params, options, time_limit)
    check_options(options, {})
    return env


def default_options(source: Any, env: Any) -> dict[str, Any]:
    """The defaults, where they are plain values, of the options that `make(source)` took to make `env`."""
    if isinstance(source, str) and source.partition("/")[0].lower() not in FAMILIES:
        source = _look_up(source)
    known = getattr(env, "known_options", {}) | (options_of(source)[0] if _is_factory(source) else {})
    return {name: option.default for name, option in known.items() if type(option.default) in (bool, int, float, str)}


def call_factory(factory: Callable[..., Any], options: Mapping[str, Any]) -> Any:
    try:
        return factory(**options)
    except EnvError:
        raise
    except Exception as error:
        # No signature shows what becomes of **kwargs that are passed on, so only Python's own message can.
        unknown = re.findall(r"unexpected keyword argument '(\w+)'", str(error)) if isinstance(error, TypeError) else []
        raise EnvError(f"env: making it raised {raised(error)}", unknown=unknown) from error


def _from_family(family: str, name: str, options: dict[str, Any], time_limit: int | None) -> Environment:
    """Where there are no physics that JAX could draw, `randomize` is the environment's own option."""
    has_physics = family not in ("gymnasium", "dm_control", "atari", "navix")
    draw = options.pop(match_name("randomize", options) or "", None) if has_physics else None
    env = import_object(FAMILIES[family])(name, options, time_limit)
    return env if draw is None else import_object("environments.wrappers:Randomised")(env, draw)


def _look_up(name: str) -> Any:
    if ":" in name:
        return import_object(name)
    if known := match_name(name, BUILT_IN):
        return import_object(BUILT_IN[known])
    own = f"{name.removesuffix('.py')}:ClassName" if Path(name).suffix == ".py" else "module:factory"
    hint = suggest(name, environment_names(), f"`worldmodel list` shows the names, and your own is {own}")
    raise EnvError(f"env.name: unknown environment {name!r}; {hint}")


def _is_factory(source: Any) -> bool:
    return isinstance(source, type) or (callable(source) and not hasattr(source, "step"))


def _library_of(env: Any) -> str | None:
    """Whose interface an object has, if not ours."""
    if (package := type(env).__module__.partition(".")[0]) in ("craftax", "navix"):
        return package
    if hasattr(env, "action_set") and hasattr(env, "termination_fn"):
        return "navix"
    if callable(getattr(env, "action_space", None)):
        return "gymnax"
    return "brax" if hasattr(env, "action_size") and not hasattr(env, "action_space") else None


class Wrap(NamedTuple):
    frame_stack: int | None = None  # None: as the environment says, or else 1
    workers: int | None = None  # None: Python environments are stepped in this process
    action_delay: int = 0  # decisions
    discrete: bool | None = None  # whether the agent needs a list of actions, or reals, if it cares


def make_and_wrap(source: Any, options: Mapping[str, Any], time_limit: int | None) -> tuple[Environment, Wrap]:
    """An option of ours is offered to the environment first, unless it is given under `wrap`."""
    options, ours = dict(options), {}
    if isinstance(options.get(key := match_name("wrap", options) or ""), dict):
        ours = _checked(options.pop(key), "env.wrap.")
    while True:
        try:
            env: Any = make(source, options, time_limit)
            break
        except EnvError as error:
            refused = {key: options.pop(key) for key in list(options) if key in error.unknown and match_name(key, OURS)}
            if not refused:
                raise
        if twice := set(ours) & set(found := _checked(refused, "env.")):
            raise EnvError(f"env.{min(twice)}: given under env.wrap too; give only one")
        ours |= found
    env = _observed(env, *(ours.pop(name, None) for name in ("pixels", "keep", "observation_noise")))
    return env, Wrap(**ours)


def _observed(env: Any, size: int | None, keep: Any, noise: float | None) -> Any:
    """Its wrappers are imported late, as they import JAX."""
    if size and keep is not None:
        raise EnvError("env.keep: chooses among the entries that env.pixels replaces; give only one of them")
    if size:
        pixels = import_object("environments.wrappers:Pixels")
        env = env.as_pixels(size) if hasattr(env, "as_pixels") else pixels(env, size)
    if (keep is None and not noise) or not hasattr(env, "observation_space"):  # the checker will name that
        return env
    sensors = import_object("environments.spaces.sensors:Sensors")(env, _kept(keep), noise)
    return import_object("environments.wrappers:sensed")(env, sensors)


def _kept(keep: Any) -> list[int | str] | None:
    """One name or position need not be in a list."""
    if keep is None:
        return None
    listed = [whole_number(each) for each in (keep if isinstance(keep, list | tuple) else [keep])]
    if not listed or any(type(each) not in (int, str) for each in listed) or len(set(listed)) < len(listed):
        raise EnvError(f"env.keep: must list names or positions, each once, not {keep!r:.200}")
    return listed


def _checked(options: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    try:
        return check_options({key: value for key, value in options.items() if value is not None}, OURS)
    except EnvError as error:
        raise EnvError(*(prefix + problem.removeprefix("env.") for problem in error.problems)) from None
