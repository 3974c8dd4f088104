"""The `.out` and `.params` files of Young et al."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from worldmodel.config import trees
from worldmodel.config.loading.flat import AGENT_TYPES, clean_flat, to_nested
from worldmodel.config.loading.reading import plain
from worldmodel.config.options.parsing import parse, without_idle
from worldmodel.errors import InputError
from worldmodel.migrations.stored import migrated_paper_config
from worldmodel.results.record import FORMAT, Results, run_options

_PAPER_NAMES = {"encoder": "phi", "prior": "next_phi", "decoder": "obs", "continuation": "termination"}


def to_paper_results(results: Results) -> dict[str, Any]:
    """The layout has one column of times, and no evaluation before training."""
    runs, metrics = results["runs"], results["metrics"]
    if any((run["variant"], run["sweep"]) != (runs[0]["variant"], runs[0]["sweep"]) for run in runs):
        raise InputError("the paper's format holds a single set-up, not a sweep or variants; use csv or npz")
    steps = np.fmax.reduce(metrics["steps"], axis=1)
    trained = steps > 0
    config = results["meta"].get("paper_config") or _flat_summary(results)
    return {
        "config": SimpleNamespace(**config),
        "metrics": {
            "reward_rates": list(metrics["score"][trained].astype(np.float32)),
            "eval_times": [int(time) for time in steps[trained]],
        },
        "format": FORMAT,
        "options": run_options(results["config"], runs[0]),  # a flat config cannot say them all
    }


def _flat_summary(results: Results) -> dict[str, Any]:
    """For a nested config: the keys that analysis code labels its curves with, and the whole under `nested`."""
    options = run_options(results["config"], results["runs"][0])
    return {
        "environment": trees.get(options, "env.name"),
        "agent_type": AGENT_TYPES.get(trees.get(options, "agent.model.kind"), options["agent"]["kind"]),
        "seed": options["seed"],
        "num_seeds": len(results["runs"]),
        "num_steps": options["steps"],
        "eval_frequency": options["eval"]["every"],
        "nested": options,
    }


def to_paper_params(params: list[dict[str, Any]]) -> dict[str, Any]:
    models = [{_PAPER_NAMES.get(name, name): part for name, part in run["model"].items()} for run in params]
    for model in models:
        if "statistics" in model:  # the layout has no key for them, and they belong to this network
            model["next_obs"] = model["next_obs"] | {"statistics": model.pop("statistics")}
    return {"Q": [run["learner"]["q"] for run in params]} | ({"model": models} if any(models) else {})


def from_paper_results(stored: dict[str, Any]) -> Results:
    written = plain(vars(stored["config"]))
    flat, _ = clean_flat(written)
    scores = np.array(stored["metrics"]["reward_rates"], float)
    steps = np.array(stored["metrics"]["eval_times"], float)
    if "format" not in stored:  # the paper's own code labels each evaluation one period early
        steps += flat["eval_frequency"]
    scores = scores.reshape(len(steps), -1 if len(steps) else flat["num_seeds"])
    config = migrated_paper_config(stored, stored.get("options") or written.get("nested") or to_nested(flat))
    if (parsed := parse(without_idle(config))).config is not None and not parsed.invalid:
        config = parsed.config.as_dict()
    run: dict[str, Any] = {"seed": flat.get("seed", 0), "variant": None, "sweep": {}}
    diverged = np.isnan(scores).any(axis=0)
    unknown = np.full_like(scores, np.nan)
    return {
        "format": FORMAT,
        "config": config,
        "meta": {"paper_config": written},
        "runs": [run | {"index": i, "status": "diverged" if bad else "ok"} for i, bad in enumerate(diverged)],
        "metrics": {
            "steps": np.broadcast_to(steps[:, None], scores.shape).copy(),
            "updates": unknown,
            "seconds": unknown.copy(),
            "score": scores,
        },
    }
