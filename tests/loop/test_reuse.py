import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_same_run, assert_same_trees, changed, snapshot, tiny, tiny_soft

import worldmodel
from worldmodel import InputError
from worldmodel.experiment.experiment import Experiment
from worldmodel.results.loading import load_params


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    worldmodel.train(tiny("categorical", sweep={"agent.model.lr": [0.001, 0.01]}, seed=5), folder)
    return folder


def reusing(source, **options):
    return tiny("categorical", init_from={"run": str(source), "point": 1, **options})


def differs(first, second):
    return all(not np.array_equal(x, y) for x, y in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True))


def test_each_run_starts_from_its_own_and_frozen_pieces_never_change(source):
    config = reusing(source, parts=["Model", "learner"], freeze=["model.encoder", "model.prior", "learner"])
    config = changed(config, {"agent.model.optimiser.weight_decay": 0.01, "eval.keep_params": True})
    worldmodel.train(config, "run")
    for number, (then, now) in enumerate(
        zip(load_params(source / "params.pkl")[2:], load_params(Path("run/params.pkl")), strict=True)
    ):
        assert_same_trees(load_params(Path(f"run/snapshots/run-{number}/0.pkl"))[0], then)
        assert_same_trees(now["learner"], then["learner"])
        for name in ("encoder", "prior"):
            assert_same_trees(now["model"][name], then["model"][name])
        assert differs(now["model"]["decoder"], then["model"]["decoder"])
    worldmodel.train(config | {"steps": 40}, "extended")
    worldmodel.train(config, "extended", resume=True)
    assert_same_run("run", "extended")


def test_a_loaded_learner_bootstraps_from_itself(source):
    experiment = Experiment(reusing(source, parts=["model", "learner"]), only=[1])
    loop, stored = experiment.groups[0].loop, experiment.stored_parts[0]
    state = loop.start(*loop.identity_spec[:3], stored, None).agent
    assert_same_trees(state.training["learner"].target, load_params(source / "params.pkl")[3]["learner"])


def test_a_frozen_model_keeps_its_statistics_and_outlives_its_source():
    config = tiny("observation", {"name": "probes:Drift"}, num_seeds=1)
    worldmodel.train(config, "source")
    worldmodel.train(config | {"init_from": {"run": "source", "freeze": ["model"]}, "seed": 1}, "run")
    then, now = (load_params(Path(f"{name}/params.pkl"))[0] for name in ("source", "run"))
    assert_same_trees(now["model"], then["model"])
    assert "statistics" in now["model"] and differs(now["learner"], then["learner"])
    shutil.rmtree("source")
    assert_same_trees(worldmodel.load_policy("run", trust_code=True).params, now)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"agent.model.network.hidden_units": 8}, "does not fit: model.continuation.linear.b is [16] there and [8]"),
        ({"agent.model.num_latents": 4, "agent.model.num_classes": 3}, "agent.model.num_latents is 3 there and 4 here"),
        ({"agent.model.network.activation": "relu"}, "activation is 'elu' there and 'relu' here"),
        ({"init_from.parts": ["model.encodr"]}, "no parameters called model.encodr; did you mean 'encoder'"),
        ({"init_from.freeze": ["model.x"]}, "init_from.freeze: this agent has no parameters called model.x"),
        ({"init_from.freeze": ["learner"]}, "learner is not among the parts that are loaded"),
        ({"init_from.point": None}, '0 is {"agent.model.lr": 0.001}; 1 is'),
        ({"init_from.variant": "big"}, "init_from.variant: must name one of"),
        ({"init_from.run": "nowhere"}, "nowhere is no run folder"),
        ({"init_from.freeze": ["extra_losses"]}, "takes `model`, `learner` or pieces of them"),
        ({"agent.model.network.kind": "plugged:Renamed"}, "network is mlp there and Renamed here"),
        ({"num_seeds": 3}, "none with the number 2"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(source, changes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Experiment(changed(reusing(source), changes))


def test_other_agents_have_no_parts(source):
    with pytest.raises(InputError, match="sac has neither"):
        Experiment(tiny_soft("sac", init_from={"run": str(source)}))


def test_the_source_is_never_overwritten(source):
    before = snapshot(source)
    with pytest.raises(InputError, match="is what init_from reads"):
        worldmodel.train(reusing(source), source, overwrite=True)
    assert snapshot(source) == before


def test_runs_yet_to_start_are_not_resumed_from_a_changed_source():
    config = tiny(num_seeds=1)
    worldmodel.train(config, "source")
    reuse = config | {"init_from": {"run": "source", "parts": ["learner"]}, "sweep": {"agent.batch_size": [8, 4]}}

    def stop(steps, *_):
        if steps == 20:
            raise KeyboardInterrupt

    worldmodel.train(reuse, "run", on_eval=stop)
    worldmodel.train(config, "source", seed=1, overwrite=True)
    with pytest.raises(InputError, match=r"the parameters in init_from\.run have changed"):
        worldmodel.train(reuse, "run", resume=True)
    worldmodel.train(config, "source", overwrite=True)
    assert not worldmodel.train(reuse, "run", resume=True, on_eval=stop)["meta"]["finished"]
