import json
import sys
from functools import reduce
from pathlib import Path

import jax
import numpy as np
import pytest
import trivial_agent  # noqa: F401 (it adds its kind)

import worldmodel
from worldmodel.agents.building import hyper_of
from worldmodel.config import trees
from worldmodel.config.loading.plan import make_plan
from worldmodel.loop.acting import Script, record_windows
from worldmodel.loop.build import build
from worldmodel.results.loading import load, load_params
from worldmodel.trained.policy import Actor, Policy

COMMAND = [sys.executable, str(Path(__file__).with_name("cheap_random.py"))]  # draws as the tests' own process does
BRIEFLY = {"steps": 60, "num_seeds": 2, "loop.learning_starts": 20, "eval.every": 30, "eval.model_errors": False}
BRIEFLY |= {"eval.episodes": 2, "eval.max_steps": 10}
NETWORK = {"hidden_layers": 1, "hidden_units": 16}
MODELS = {
    "replay": {"kind": "replay"},
    "perfect": {"kind": "perfect"},
    "observation": {"kind": "observation", "network": NETWORK},
    "categorical": {"kind": "latent", "num_latents": 3, "num_classes": 4, "network": NETWORK},
    "gaussian": {"kind": "latent", "latent": "gaussian", "num_latents": 3, "network": NETWORK},
    "tanh_gaussian": {"kind": "latent", "latent": "tanh_gaussian", "num_latents": 3, "network": NETWORK},
    "ensemble": {"kind": "ensemble", "members": 2, "head_units": 16, "network": NETWORK},
}
RSSM = {
    "kind": "rssm",
    "num_latents": 3,
    "num_classes": 4,
    "recurrent_units": 8,
    "encoder_layers": 1,
    "network": NETWORK,
}
GRID_MODEL = {"kind": "grid", "history": 5, "cell_units": 8, "summary_units": 8, "network": NETWORK}


def tiny(model="replay", env=None, **changes):
    """A config that trains in an instant. In `changes`, a double underscore stands for a dot."""
    config = {
        "env": env or {"name": "OpenGrid", "grid_size": 3},
        "agent": {
            "kind": "model_based",
            "batch_size": 8,
            "model": (MODELS | {"rssm": RSSM, "grid": GRID_MODEL})[model],
            "learner": {"network": NETWORK},
        },
        "steps": 60,
        "num_seeds": 2,
        "loop": {"learning_starts": 10, "buffer_size": 40},
        "eval": {"every": 20, "episodes": 4, "max_steps": 10, "model_errors": False},
    }
    if model == "rssm":
        config["agent"]["window_length"] = 4
    return changed(config, changes)


def tiny_soft(kind, env=None, **changes):
    """The same for the model-free agents."""
    networks = (
        {"network": NETWORK, "repr_dim": 4}
        if kind == "crl"
        else dict.fromkeys(("actor_network", "critic_network"), NETWORK)
    )
    config = tiny(env=env or {"name": "PointMaze", "max_episode_steps": 7})
    return changed(config | {"agent": {"kind": kind, "batch_size": 8, **networks}}, changes)


def trivial(env=None, **changes):
    """The same with the agent of trivial_agent.py, for tests in which it does not matter what is learned."""
    return changed(tiny(env=env) | {"agent": {"kind": "trivial"}}, changes)


def changed(config, changes):
    return reduce(trees.merge, (trees.nest(key.replace("__", "."), value) for key, value in changes.items()), config)


def thorough_but(cases, *always):
    """Parameters of which only these run by default."""
    assert all(case in cases for case in always)
    return [pytest.param(case, marks=() if case in always else pytest.mark.thorough) for case in cases]


def agent_of(config):
    """The agent of a config, and a fresh state for it."""
    checked = make_plan(config).points[0].config
    agent = build(checked).agent
    return agent, jax.jit(agent.init)(jax.random.key(0), hyper_of(checked))


def untrained(config):
    """A policy whose weights are all in play."""
    setup, random = build(make_plan(config).points[0].config), np.random.default_rng(0)
    state = jax.eval_shape(setup.agent.init, jax.random.key(0), hyper_of(setup.config))._replace(
        hyper=hyper_of(setup.config), training=None
    )

    def drawn(path, x):
        values = random.normal(0, 0.3, x.shape)
        return (1 + np.abs(values) if "statistics" in str(path) else values).astype(x.dtype)

    return Policy(Actor(setup), {0: state._replace(params=jax.tree.map_with_path(drawn, state.params))})


def play(task, steps, actions=None):
    """Rows [steps, ...] of one environment."""
    script = None if actions is None else jax.device_put(Script(np.array(actions), np.ones(steps, bool)))
    rows = record_windows(None, None, task.batch(1), jax.random.key(0), steps, script=script)
    return jax.tree.map(lambda x: np.asarray(x)[0], rows)


def line_data(rows=40, length=5):
    """A dataset of `probes.Line`, in episodes that time out."""
    random = np.random.default_rng(0)
    actions = random.uniform(-1, 1, (rows // length, length, 1))
    positions = np.concatenate([0 * actions[:, :1], actions.cumsum(axis=1)], axis=1)
    obs = np.concatenate([positions, np.broadcast_to(random.normal(size=(len(actions), 1, 1)), positions.shape)], -1)
    data = {"observations": obs[:, :-1], "actions": actions, "next_observations": obs[:, 1:]}
    data = {name: values.reshape(rows, -1).astype(np.float32) for name, values in data.items()}
    data["rewards"] = (np.abs(np.diff(data["next_observations"])[:, 0]) < 0.5).astype(np.float32)
    return data | {"terminals": np.zeros(rows, bool), "timeouts": np.arange(rows) % length == length - 1}


def stopping_at(steps):
    """An `on_eval` that stops the run there."""

    def on_eval(now, *_):
        if now == steps:
            raise KeyboardInterrupt

    return on_eval


def saved(config, name="config.json"):
    Path(name).write_text(json.dumps(config))
    return name


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_same_trees(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for x, y in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_array_equal(x, y, strict=True)


def timeless(results, columns=slice(None)):
    return {name: values[:, columns] for name, values in results["metrics"].items() if name != "seconds"}


def assert_same_run(first, second):
    """Two run folders agree bit for bit, timings aside."""
    assert load(first)["runs"] == load(second)["runs"]
    assert_same_trees(timeless(load(first)), timeless(load(second)))
    assert_same_trees(*(load_params(Path(folder) / "params.pkl") for folder in (first, second)))
    lines = [
        [
            trees.without(json.loads(line), "seconds")
            for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()
        ]
        for folder in (first, second)
    ]
    assert lines[0] == lines[1]


def made_up_results(config, score, evaluations=5):
    """Results without training: `score(run, progress)` gives each run's curve, NaN once it has diverged."""
    plan = make_plan(config)
    runs = [run.description() for run in plan.runs()]
    progress = np.linspace(0, 1, evaluations)
    scores = np.transpose([np.broadcast_to(score(run, progress), evaluations) for run in runs]).astype(float)
    steps = np.repeat(np.round(progress * plan.points[0].config.steps)[:, None], len(runs), axis=1)
    for run, curve in zip(runs, scores.T, strict=True):
        run["status"] = "diverged" if np.isnan(curve).any() else "ok"
    metrics = {"steps": steps, "updates": steps, "seconds": steps / 100, "score": scores}
    return {"format": 1, "config": plan.resolved, "meta": {"finished": True}, "runs": runs, "metrics": metrics}


def train_briefly(monkeypatch):
    """From now on `worldmodel.train` takes a few steps, whatever it is asked. Gives the list of its results."""
    trained, train = [], worldmodel.train

    def briefly(*arguments, **options):
        trained.append(train(*arguments, **options, overrides=BRIEFLY))
        return trained[-1]

    monkeypatch.setattr(worldmodel, "train", briefly)
    return trained
