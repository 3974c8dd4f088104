"""The flat configs of Young et al., translated into the nested format."""

from typing import Any

from environments.contract import WINDOW_STEPS
from environments.names import match_name, suggest
from worldmodel.config import trees
from worldmodel.config.options.parsing import without_idle
from worldmodel.config.trees import Tree
from worldmodel.errors import brief

_MODEL, _LEARNER = "agent.model.", "agent.learner."


def _both(path: str) -> tuple[str, str]:
    return _MODEL + path, _LEARNER + path


# Keys that only change their name. Those that a config's model does not use are dropped afterwards.
RENAMED: dict[str, tuple[str, ...]] = {
    "environment": ("env.name",),
    "episodic_env": ("env.episodic",),
    "num_hidden_layers": _both("network.hidden_layers"),
    "num_hidden_units": _both("network.hidden_units"),
    "activation": _both("network.activation"),
    "b1_adam": _both("optimiser.b1"),
    "b2_adam": _both("optimiser.b2"),
    "eps_adam": _both("optimiser.eps"),
    "wd_adam": _both("optimiser.weight_decay"),
    "Q_alpha": (_LEARNER + "lr",),
    "alpha_adam": (_LEARNER + "lr",),
    "exploration_strat": (_LEARNER + "exploration",),
    "softmax_temp": (_LEARNER + "temperature",),
    "epsilon": (_LEARNER + "epsilon",),
    "gamma": (_LEARNER + "gamma",),
    "use_target": (_LEARNER + "use_target",),
    "target_update_frequency": (_LEARNER + "target_period",),
    "double_DQN": (_LEARNER + "double",),
    "model_alpha": (_MODEL + "lr",),
    "KL_prior_weight": (_MODEL + "kl_prior_weight",),
    "KL_posterior_weight": (_MODEL + "kl_posterior_weight",),
    "posterior_entropy_weight": (_MODEL + "entropy_weight",),
    "reward_weight": (_MODEL + "reward_weight",),
    "termination_weight": (_MODEL + "continuation_weight",),
    "obs_prediction_weight": (_MODEL + "obs_weight",),
    "latent_type": (_MODEL + "latent",),
    "num_features": (_MODEL + "num_latents",),
    "feature_width": (_MODEL + "num_classes",),
    "learn_obs_variance": (_MODEL + "learn_obs_std",),
    "min_std": (_MODEL + "min_std",),
    "std_act": (_MODEL + "std_act",),
    "batch_size": ("agent.batch_size",),
    "rollout_length": ("agent.horizon",),
    "rollout_batch_size": ("agent.rollout_batch_size",),
    "num_steps": ("steps",),
    "num_seeds": ("num_seeds",),
    "seed": ("seed",),
    "buffer_size": ("loop.buffer_size",),
    "training_start_time": ("loop.learning_starts",),
    "updates_per_step": ("loop.updates_per_iter",),
    "eval_frequency": ("eval.every",),
    "eval_steps": ("eval.max_steps",),
    "eval_batch_size": ("eval.episodes",),
}
_FLAGS = ("binary_obs", "seperate_rollout_batch_size", "save_params", "save_final_params")
_KEYS = (*RENAMED, *_FLAGS, "env_config", "save_frequency", "agent_type")
_DEFAULTS = {"episodic_env": False, "double_DQN": False, "updates_per_step": 1, "save_params": True}

AGENT_TYPES = {"replay": "ER", "perfect": "perfect_model", "observation": "simple_model", "latent": "latent_model"}


def is_flat(raw: Tree) -> bool:
    return match_name("environment", raw) is not None


def clean_flat(raw: Tree) -> tuple[Tree, list[str]]:
    """The known keys in their proper spelling, with defaults; and the problems that translating would hide."""
    flat: Tree = {}
    problems = []
    for typed, value in raw.items():
        key = match_name(typed, _KEYS)
        if key is None:
            problems.append(f"{typed}: unknown key of a flat config; {suggest(typed, _KEYS)}")
        elif key in flat:
            problems.append(f"{key}: given twice, in different letter case")
        elif key in _FLAGS and not isinstance(value, bool):
            problems.append(f"{key}: must be true or false, not {brief(value)}")
        elif key == "env_config" and not isinstance(value, dict | None):
            problems.append(f"env_config: must be an object, not {brief(value)}")
        elif key == "save_frequency" and not _is_count(value):
            problems.append(f"save_frequency: must be a positive integer, not {brief(value)}")
        else:
            flat[key] = value
    if flat.get("seperate_rollout_batch_size") and "rollout_batch_size" not in flat:
        problems.append("rollout_batch_size: required when seperate_rollout_batch_size is true")
    return _DEFAULTS | flat, problems


def model_kind(flat: Tree) -> str:
    marks = {"latent_type": "latent", "obs_prediction_weight": "observation", "rollout_length": "perfect"}
    return next((kind for key, kind in marks.items() if key in flat), "replay")


def to_nested(flat: Tree) -> Tree:
    kind = model_kind(flat)
    options = {"agent.kind": "model_based", _MODEL + "kind": kind, "env": flat.get("env_config") or {}}
    options |= {path: flat[key] for key in _keys_in_use(flat) for path in RENAMED[key]}
    if "binary_obs" in flat:
        options[_MODEL + "obs_loss"] = "bernoulli" if flat["binary_obs"] else "gaussian"
    options[_MODEL + "next_obs"] = "mode"  # the nearest to what the paper's code draws
    options["eval.step_cap"] = WINDOW_STEPS
    period, updates = flat.get("target_update_frequency", 100), flat["updates_per_step"]
    if _is_count(period) and _is_count(updates):
        options[_LEARNER + "target_period"] = period * updates  # flat configs count environment steps
    return without_idle(trees.from_paths(options))


def in_flat_terms(problem: str, flat: Tree) -> str:
    """A problem with the translation, renamed to the key that the user wrote."""
    path, colon, reason = problem.partition(":")
    key = next((key for key in _keys_in_use(flat) if path in RENAMED[key]), None)
    return (key or (f"env_config.{path[4:]}" if path.startswith("env.") else path)) + colon + reason


def _keys_in_use(flat: Tree) -> list[str]:
    own_rate, other_rate = "Q_alpha", "alpha_adam"
    if model_kind(flat) in ("replay", "perfect"):
        own_rate, other_rate = other_rate, own_rate
    unused = {
        other_rate: own_rate in flat,
        "rollout_batch_size": not flat.get("seperate_rollout_batch_size"),
        "learn_obs_variance": flat.get("binary_obs", True),
    }
    return [key for key in flat if key in RENAMED and not unused.get(key)]


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and value >= 1 and value % 1 == 0
