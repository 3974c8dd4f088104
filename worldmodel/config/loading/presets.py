"""The configs that ship with the package."""

from functools import cache, reduce
from itertools import product
from pathlib import Path

from worldmodel.config import trees
from worldmodel.config.loading.reading import read_config_file
from worldmodel.config.trees import Tree


def presets_folder() -> Path:
    """A wheel has the presets inside the package, a checkout beside it."""
    package = Path(__file__).resolve().parents[2]
    return package / "presets" if (package / "presets").is_dir() else package.parent / "configs"


@cache
def presets() -> dict[str, Tree]:
    files = {path.stem: read_config_file(path) for path in sorted(presets_folder().glob("*.json"))}
    return (
        files
        | {"finding-tuning": _finding_tuning(files["finding"])}
        | _whole_paper()
        | _paper_presets()
        | _rebrac_presets()
        | _dreamer_presets()
    )


def _paper_presets() -> dict[str, Tree]:
    """Task × model × data regime, each with its tuned step size and temperature."""
    table = read_config_file(presets_folder() / "paper" / "tuned.json")
    made = {}
    for task, model, regime in product(table["tasks"], table["models"], table["regimes"]):
        lr, temperature = table["tuned"][task][model][regime]
        tuned = trees.nest("agent.learner", {"lr": lr, "temperature": temperature})
        parts = [table["shared"], table["tasks"][task], table["models"][model], table["regimes"][regime], tuned]
        made[f"paper-{task}-{model}-{regime}"] = reduce(trees.merge, parts)
    return made


def _rebrac_presets() -> dict[str, Tree]:
    """One for each of D4RL's datasets, with its two tuned penalties."""
    table, made = read_config_file(presets_folder() / "rebrac" / "tuned.json"), {}
    for task, entry in table["tasks"].items():
        for dataset, (actor, critic) in entry["tuned"].items():
            tuned = {"agent": {"actor_bc_coef": actor, "critic_bc_coef": critic}}
            if scores := entry.get("reference_scores", {}).get(dataset):
                tuned = trees.merge(tuned, {"eval": {"reference_scores": scores}})
            parts = [table["shared"], table["families"][entry["family"]], entry.get("options", {}), tuned]
            made[f"rebrac-{task}-{dataset}"] = reduce(trees.merge, parts)
    return made


def _dreamer_presets() -> dict[str, Tree]:
    table = read_config_file(presets_folder() / "dreamerv3" / "published.json")
    made: dict[str, Tree] = {}
    for (task, own), size in product(table["tasks"].items(), table["sizes"]):
        recurrent, units, classes, depth = table["sizes"][size]
        network = {"network": {"hidden_units": units}}
        model = {"recurrent_units": recurrent, "num_classes": classes, **network}
        model |= {"image": {"depth": depth}} if trees.has(own, "agent.model.encoder") else {}
        parts = [table["shared"], trees.without(own, "size"), {"agent": {"model": model, "learner": network}}]
        names = [f"dreamerv3-{task}-{size}", *[f"dreamerv3-{task}"] * (size == own["size"])]
        made |= dict.fromkeys(names, reduce(trees.merge, parts))
    return made


def _whole_paper() -> dict[str, Tree]:
    """The paper's main figure in each regime: every task at every size, with every model."""
    table = read_config_file(presets_folder() / "paper" / "tuned.json")
    return {
        f"paper-figure-{regime}": {
            "steps": table["regimes"][regime]["steps"],
            "variants": {
                f"{model} on {task}": {"extends": f"paper-{task}-{model}-{regime}", "sweep": table["sizes"][task]}
                for task, model in product(table["tasks"], table["models"])
            },
        }
        for regime in table["regimes"]
    }


def _finding_tuning(finding: Tree) -> Tree:
    """`finding` on seeds of its own, with a grid in place of its tuned values. PanFlute has 5 pipes by default."""
    step_sizes = [3e-4, 1e-3, 3e-3]
    grids = {  # step sizes, temperatures and runs; at 6 pipes a run either takes off or does not, so it takes more
        "PanFlute": (step_sizes, [0.03, 0.1, 0.3], 2),
        "ProcMaze": (step_sizes, [0.1, 0.4, 1.6], 2),
        "replay on 6 pipes": ([1e-3, 3e-3, 1e-2, 3e-2], [0.003, 0.01, 0.03, 0.1], 6),
        "perfect on 6 pipes": ([1e-4, 3e-4], [0.1, 0.3, 1.0], 6),
    }
    variants = {}
    for label, variant in finding["variants"].items():
        lr, temperature, runs = grids.get(label) or grids[variant["env"]["name"]]
        sweep = {"agent.learner.lr": lr, "agent.learner.temperature": temperature}
        variants[label] = trees.without(variant, "agent.learner") | {"sweep": sweep, "num_seeds": runs}
    return finding | {"seed": 100, "variants": variants}
