"""Many runs: none depends on how it is batched, sharded or accompanied."""

import dataclasses
import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_same_trees, timeless, tiny, trivial

import worldmodel
from worldmodel import InputError
from worldmodel.experiment.experiment import Experiment
from worldmodel.experiment.program import Program
from worldmodel.experiment.wave import Wave, wave_of
from worldmodel.loop.drivers import CompiledLoop, SplitLoop
from worldmodel.results.loading import load_params
from worldmodel.runtime.cache import NO_TRACE_CACHE

LR = "agent.lr"
CONFIG = trivial(num_seeds=4, sweep={LR: [0.001, 0.01]})
REAL = tiny("observation", num_seeds=4, sweep={"agent.learner.lr": [0.001, 0.01]})


def train(config, output=None, **options):
    return worldmodel.train(config, output, progress=False, **options)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return train(CONFIG, folder), load_params(folder / "params.pkl")


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """For what depends on an agent's arithmetic or size."""
    folder = tmp_path_factory.mktemp("real")
    return train(REAL, folder), load_params(folder / "params.pkl")


def test_two_devices_give_the_same_bits_as_three(real):
    assert real[0]["meta"]["devices"] == 3
    assert_same_trees(timeless(train(REAL, "run", devices=2)), timeless(real[0]))
    assert_same_trees(load_params(Path("run/params.pkl")), real[1])


def test_one_run_can_be_repeated_alone(whole):
    alone = train(CONFIG, "run", only=[2], overrides={LR: 0.01})
    assert [run["index"] for run in alone["runs"]] == [2]
    assert_same_trees(timeless(alone), timeless(whole[0], [6]))
    assert_same_trees(load_params(Path("run/params.pkl")), whole[1][6:7])


def test_sweep_points_share_their_streams_and_seeds_do_not(whole):
    def first_weights(seed):
        seen = []
        train(CONFIG, seed=seed, on_eval=lambda *args: seen.append(args[2]))
        return [seen[0].state(run).params["w"].tobytes() for run in range(8)]

    zero, one = first_weights(0), first_weights(1)
    assert zero[:4] == zero[4:]
    assert len({*zero, *one}) == 8
    assert (whole[0]["metrics"]["loss"][-1, :4] != whole[0]["metrics"]["loss"][-1, 4:]).all()


def test_merged_shards_are_the_unsharded_experiment(whole):
    for number in (2, 0):
        train(CONFIG, f"shards/shard-{number}-of-3", shard=(number, 3))
    with pytest.warns(UserWarning, match="only 2 of 3 shards"):
        worldmodel.merge(["shards"], "some")
    train(CONFIG, "last", shard=(1, 3))
    worldmodel.merge(["last", "some"], "merged")
    merged = worldmodel.load("merged")
    assert (merged["runs"], merged["config"], merged["meta"]["shards"]) == (whole[0]["runs"], whole[0]["config"], [])
    assert_same_trees(timeless(merged), timeless(whole[0]))
    assert_same_trees(load_params(Path("merged/params.pkl")), whole[1])


def test_a_program_that_cannot_be_compiled_in_the_free_memory_is_refused(monkeypatch):
    monkeypatch.setenv("WORLDMODEL_MEMORY_GB", "0.005")
    monkeypatch.setattr("worldmodel.experiment.experiment.loop_for", CompiledLoop)  # which no test has compiled
    with pytest.raises(InputError, match=r"compiling needs at least \d+\.\d MB of memory, and 5.0 MB is free"):
        train(REAL, "run")
    assert not Path("run/config.json").exists()


def test_runs_that_do_not_fit_together_go_in_waves(real, monkeypatch):
    monkeypatch.setenv("WORLDMODEL_MEMORY_GB", "0.0002")
    waves = Experiment(REAL).waves()
    assert len(waves) > 1
    monkeypatch.delenv("WORLDMODEL_MEMORY_GB")
    monkeypatch.setattr(Experiment, "waves", lambda self: waves)
    results = train(REAL)
    assert results["meta"]["compilations"] == 1
    assert_same_trees(timeless(results), timeless(real[0]))


@pytest.mark.parametrize(("devices", "width"), [(1, 1), (2, 4)], ids=["one device", "vmapped as on an accelerator"])
def test_other_programs_start_the_same_and_differ_only_in_rounding(real, devices, width):
    experiment = Experiment(REAL)
    loop = experiment.groups[0].loop
    wave = Wave.start(Program(loop, experiment.devices[:devices], width), experiment.runs)
    assert_same_trees(wave.params(), Wave.start(Program(loop, experiment.devices, 1), experiment.runs).params())
    while wave.iteration < 60:
        wave.advance(60)
    for ours, expected in zip(jax.tree.leaves(wave.params()), jax.tree.leaves(real[1]), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4)
    np.testing.assert_array_equal(wave.measure()["score"], real[0]["metrics"]["score"][-1])


def test_how_often_a_run_is_evaluated_does_not_change_it(whole):
    train(CONFIG, "run", overrides={"eval.every": 7})
    assert_same_trees(load_params(Path("run/params.pkl")), whole[1])


def test_a_four_by_four_sweep_compiles_once(caplog):
    sweep = {"agent.learner.lr": [0.001, 0.003, 0.01, 0.03], "agent.learner.temperature": [0.1, 0.3, 1, 3]}
    config = tiny(num_seeds=4, sweep=sweep)
    with jax.log_compiles():
        results = train(config, overrides={"loop.buffer_size": 41})  # a program that no other test has compiled
    assert sum(record.getMessage().startswith("Compiling") for record in caplog.records) == 3  # init, advance, measure
    assert len(set(results["metrics"]["q_loss"][-1])) == 64


def test_a_diverging_point_is_marked_and_harms_no_other(real):
    results = train(REAL, overrides={"sweep.agent.learner.lr": [0.001, 1e30, 0.01]})
    assert [run["status"] for run in results["runs"]] == ["ok"] * 4 + ["diverged"] * 4 + ["ok"] * 4
    assert np.isnan(results["metrics"]["score"][1:, 4:8]).all()
    assert_same_trees(timeless(results, [0, 1, 2, 3, 8, 9, 10, 11]), timeless(real[0]))


def test_variants_with_other_shapes_and_lengths_share_one_result():
    variants = {"short": {"steps": 30}, "model": {"agent": REAL["agent"], "sweep": REAL["sweep"]}}
    results = train(tiny(num_seeds=3, variants=variants), "run")
    assert [run["variant"] for run in results["runs"]] == ["short"] * 3 + ["model"] * 6
    np.testing.assert_array_equal(results["metrics"]["steps"][:, [0, 3]].T, [[0, 20, 30, np.nan], [0, 20, 40, 60]])
    assert np.isnan(results["metrics"]["obs_loss"][1]).tolist() == [True] * 3 + [False] * 6
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [(line["steps"], line["runs"][0]) for line in lines] == [
        (0, 0),
        (20, 0),
        (30, 0),
        (0, 3),
        (20, 3),
        (40, 3),
        (60, 3),
    ]
    assert worldmodel.evaluate_run("run", run=8, episodes=2)["run"] == [8]


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"loop__buffer_size": 2e9, "env__grid_size": 100}, "lower loop.buffer_size"),
        ({"agent__learner__network": {"hidden_units": 1e6, "hidden_layers": 2}}, "hidden_units"),
        ({"agent__batch_size": 2e9, "agent__learner__network": {"hidden_units": 1000}}, "lower agent.batch_size"),
        ({"num_seeds": 1e5, "agent__learner__network": {"hidden_units": 3000, "hidden_layers": 2}}, "lower num_seeds"),
    ],
)
def test_what_cannot_fit_is_refused_before_it_starts(changes, advice):
    with pytest.raises(InputError, match=f"memory.*{advice}"):
        train(tiny(**changes), "new/run")
    assert not Path("new").exists()


@pytest.mark.parametrize("offline_updates", [0, 7])
def test_learning_as_a_program_of_its_own_gives_the_same_runs(offline_updates):
    config = trivial(num_seeds=4, loop={"steps_per_iter": 3, "learning_starts": 9, "buffer_size": 20})
    if offline_updates:
        train(config, "source")
        worldmodel.collect("source", 30, "data.npz")
        config |= {"dataset": {"path": "data.npz"}, "offline_updates": offline_updates}
    experiment, found = Experiment(config), []
    setup = dataclasses.replace(experiment.groups[0].loop.setup, trace_cache=NO_TRACE_CACHE)
    for kind in (CompiledLoop, SplitLoop):
        program = Program(kind(setup), experiment.devices, 1)
        wave = wave_of(program).start(program, experiment.runs)
        while wave.iteration < setup.schedule.iterations:
            wave.advance(setup.schedule.iterations)
        found.append(list(wave.replicas()))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), *found)


def test_the_next_variant_is_compiled_while_this_one_trains(monkeypatch):
    begun, seen, begin = {}, [], Program.begin_compiling

    def noting(program):
        begun[program.loop.setup.config.agent.batch_size] = True
        begin(program)

    monkeypatch.setattr(Program, "begin_compiling", noting)
    config = trivial(num_seeds=1, sweep={"agent.batch_size": [2, 3, 4]})
    train(config, on_eval=lambda steps, *_: steps or seen.append(list(begun)))
    assert seen == [[2, 3], [2, 3, 4], [2, 3, 4]]
