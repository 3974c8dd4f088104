"""Which options make the task that a run is scored on, and which are its method's choice of how to see and act."""

from environments.registry import HANDICAPS, OURS
from worldmodel.config import trees
from worldmodel.config.trees import Tree

SCORING_LIMITS = ("eval.max_steps", "eval.step_cap")  # scores under other ones are of another task
_NEUTRAL = {"max_episode_steps": None, "episodic": None, "action_repeat": 1, "sticky_actions": 0}
# These change what an agent is shown or may do, but not the rules or the rewards.
_INTERFACE = ("wrap", "frame_stack")
_LIBRARIES_INTERFACE = {
    "atari": ("screen_size", "grayscale_obs", "full_action_space"),
    "gymnax": ("use_minimal_action_set",),
    "navix": ("observation",),
}


def scored_task(options: Tree) -> Tree:
    """The task on which runs were scored, and for how long. Scores are comparable where this is equal."""
    env = _scored_env(options)
    limits = {key: value for key in SCORING_LIMITS if (value := trees.get(options, key))}
    task = trees.without(env, *_interface_of(env))
    # Whole episodes are as long at any repeat. A reward per decision, or a limit in decisions, is not the same score.
    if env.get("episodic") and env.get("max_episode_steps") and not limits:
        task = trees.without(task, "action_repeat")
    return {key: value for key, value in task.items() if _NEUTRAL.get(key, ...) != value} | limits


def env_choices(options: Tree, written: Tree) -> Tree:
    """What a method chose under `env`: how it sees and acts, and where it trains, if not on the task that is scored.

    `options` have the tasks' defaults filled in, which are nobody's choice; `written` do not.
    """
    training, scored = options.get("env") or {}, _scored_env(options)
    own = [key for key in _interface_of(training) if key == "wrap" or trees.has(written, f"env.{key}")]
    elsewhere = [key for key in training | scored if training and training.get(key) != scored.get(key)]
    choices = {key: training.get(key) for key in (*own, *elsewhere)}
    choices["action_repeat"] = training.get("action_repeat", 1)
    return {key: value for key, value in choices.items() if value is not None}


def is_of_the_task(key: str, options: Tree) -> bool:
    """Whether a sweep over this option is one over tasks, rather than over methods."""
    section, _, rest = key.partition(".")
    choices = (*_interface_of(_scored_env(options)), *OURS, "action_repeat")
    return section == "env" and (rest.removeprefix("wrap.") in HANDICAPS or rest.partition(".")[0] not in choices)


def _scored_env(options: Tree) -> Tree:
    return trees.get(options, "eval.env") or options.get("env") or {"name": trees.get(options, "dataset.path")}


def _interface_of(env: Tree) -> tuple[str, ...]:
    library = str(env.get("name")).partition("/")[0].lower()
    return *_INTERFACE, *_LIBRARIES_INTERFACE.get(library, ())
