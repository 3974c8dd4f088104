"""Train the small presets, and check the mean of their last three evaluations. Exits 1 on a miss."""

import argparse
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import worldmodel


class Check(NamedTuple):
    preset: str
    lowest: float = -math.inf
    highest: float = math.inf
    overrides: dict[str, Any] | None = None
    dataset: str | None = None  # a file in --data


# The RSSM's sizes and batch, without its memory.
ONE_STEP_AGENT = {
    "model": {
        "kind": "latent",
        "num_latents": 8,
        "num_classes": 8,
        "network": {"hidden_layers": 2, "hidden_units": 64},
    },
    "batch_size": 16,
    "window_length": 16,
}
CHECKS = {
    "quickstart": Check("quickstart", 0.18),
    "cartpole-replay": Check("cartpole-replay", 400),
    "cartpole-observation": Check("cartpole-observation", 400),
    "actor-critic-panflute": Check("actor-critic-panflute", 0.18),
    "dreamer-cartpole": Check("dreamer-cartpole", 450),
    "dreamer-pendulum": Check("dreamer-pendulum", -200),
    "dreamer-memory": Check("dreamer-memory", 0.9),
    "one-step-memory": Check("dreamer-memory", -0.15, 0.15, {"agent": ONE_STEP_AGENT}),
    "sac-pendulum": Check("sac-pendulum", -170),
    "sac-gymnasium": Check("sac-pendulum", -170, overrides={"env.name": "gymnasium/Pendulum-v1"}),
    "her-pointmaze": Check("her-pointmaze", 0.9),
    "crl-pointmaze": Check("crl-pointmaze", 0.9),
    "sac-pointmaze": Check("her-pointmaze", overrides={"agent.her": None}),
    "her-corner": Check("her-pointmaze", overrides={"env.layout": "u_corner"}),
    "crl-corner": Check("crl-pointmaze", overrides={"env.layout": "u_corner"}),
    "crl-reacher": Check("crl-reacher", 0.8),
    "her-fetch-reach": Check("her-fetch-reach", 0.9),
    "td3-pendulum": Check("td3-pendulum", -170),
    "td3-eight-updates": Check("td3-pendulum", -170, overrides={"loop.updates_per_iter": 8, "steps": 4000}),
    "population-pendulum": Check("population-pendulum", -170),
    "pbt-pendulum": Check("pbt-pendulum", -170),
    "pbt-switched-off": Check("pbt-pendulum", overrides={"population.pbt": None}),
    "rebrac-pendulum": Check("rebrac-pendulum", -170, dataset="pendulum_v1.1.0.h5"),
    "offline-model-cartpole": Check("offline-model-cartpole", 190, dataset="cartpole_v1.1.0.h5"),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"default: {' '.join(CHECKS)}")
    parser.add_argument("--seed", type=int, nargs="+", default=[0])
    parser.add_argument("--runs", type=int, help="of each seed (default: the preset's)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write the run folders here")
    parser.add_argument("--data", type=Path, metavar="DIR", help="d3rlpy's datasets; without it, their checks skip")
    options = parser.parse_args()
    if unknown := set(options.checks) - set(CHECKS):
        parser.error(f"no check is called {', '.join(sorted(unknown))}")

    print("|Check|`--seed`|Untrained|Score|Its runs|Expected|Compile, s|Core-seconds per run|\n" + "|-" * 8 + "|")
    missed = False
    for name in options.checks or CHECKS:
        for seed in options.seed:
            check, folder = CHECKS[name], options.keep and options.keep / f"{name}-{seed}"
            overrides = (check.overrides or {}) | ({"num_seeds": options.runs} if options.runs else {})
            if check.dataset and not options.data:
                continue
            overrides |= {"dataset.path": str(options.data / check.dataset)} if check.dataset else {}
            results = worldmodel.train(check.preset, folder, seed=seed, overrides=overrides, progress=False)
            scores, meta = results["metrics"]["score"], results["meta"]
            runs = scores[-3:].mean(axis=0)
            missed |= not check.lowest <= runs.mean() <= check.highest
            cells = (
                *(name, seed, f"{scores[0].mean():.3g}", f"{runs.mean():.3g}", ", ".join(f"{x:.3g}" for x in runs)),
                " to ".join(f"{limit:g}" for limit in check[1:3] if math.isfinite(limit)),
                f"{meta['compile_seconds']:.0f}",
                f"{meta['training_seconds'] / math.ceil(len(runs) / meta['devices']):.0f}",
            )
            print("", *cells, "", sep="|", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
