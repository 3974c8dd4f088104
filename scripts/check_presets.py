"""Train the small presets, and check the mean of their last three evaluations. Exits 1 on a miss."""

import argparse
import sys
import time

import worldmodel

EXPECTED = {"quickstart": 0.18, "cartpole-replay": 400, "cartpole-observation": 400}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", help=f"default: {' '.join(EXPECTED)}")
    parser.add_argument("--seed", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()

    print("|Preset|`--seed`|Score|Its runs|Expected|Seconds|\n|-|-|-|-|-|-|")
    missed = False
    for preset in options.presets or EXPECTED:
        for seed in options.seed:
            started = time.perf_counter()
            runs = worldmodel.train(preset, seed=seed, progress=False)["metrics"]["score"][-3:].mean(axis=0)
            missed |= not runs.mean() >= EXPECTED[preset]
            scores = f"{runs.mean():.3g}", ", ".join(f"{score:.3g}" for score in runs)
            print(
                "",
                preset,
                seed,
                *scores,
                EXPECTED[preset],
                f"{time.perf_counter() - started:.0f}",
                "",
                sep="|",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
