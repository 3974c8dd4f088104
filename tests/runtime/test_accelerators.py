"""What differs on a GPU, with the device mocked."""

import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import assert_same_trees, timeless, tiny, tiny_soft
from jax.extend.core import jaxprs_in_params

import worldmodel
from worldmodel.agents import building
from worldmodel.config.loading.plan import make_plan
from worldmodel.experiment import budget, experiment, program
from worldmodel.experiment.experiment import Experiment, loop_for
from worldmodel.experiment.program import Program
from worldmodel.experiment.wave import Wave
from worldmodel.loop.build import build
from worldmodel.runtime.devices import compiler_options, free_device_memory, tree_bytes

CART_POLE = {"name": "gymnax/CartPole-v1", "max_episode_steps": 7}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    def mock():
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        monkeypatch.setattr(experiment, "loop_for", loop_for)  # not the loops that the tests share

    return mock


def decisions(config):
    """The depth of each branch, and of each loop whose length is data, in the training program."""
    loop = loop_for(build(make_plan(config).points[0].config))
    block = loop.setup.schedule.clock_at(0), loop.setup.schedule.phase_at(0)[0], np.int32(0), loop.offline

    def found(jaxpr, depth):
        for equation in jaxpr.eqns:
            if decides := equation.primitive.name in ("while", "cond"):
                yield depth
            for inner in jaxprs_in_params(equation.params):
                yield from found(inner, depth + decides)

    return list(found(jax.make_jaxpr(loop.advance)(loop.state_spec, *block).jaxpr, 0))


@pytest.mark.parametrize("model", ["observation", "rssm", "ensemble"])
def test_nothing_within_an_iteration_waits_for_the_host(model, as_on_a_gpu):
    as_on_a_gpu()
    assert decisions(tiny(model, CART_POLE)) == [0, 0]


def test_a_slow_reset_is_still_skipped(as_on_a_gpu):
    as_on_a_gpu()
    assert 1 in decisions(tiny("replay", {"name": "ProcMaze", "grid_size": 3}))


def test_the_loops_of_known_length_give_the_same_run(as_on_a_gpu):
    np.savez("data.npz", observations=np.eye(4), actions=[0, 1, 1, 0], rewards=np.ones(4), terminals=[0, 0, 0, 1])
    config = tiny("replay", CART_POLE, num_seeds=1, offline_updates=3, dataset={"path": "data.npz"})
    config["loop"] |= {"updates_per_iter": 2}
    config["eval"] |= {"env": CART_POLE | {"max_episode_steps": 100}, "max_steps": 9}
    with pytest.warns(UserWarning):
        expected = timeless(worldmodel.train(config, progress=False))
        as_on_a_gpu()
        found = timeless(worldmodel.train(config, progress=False))
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-4, err_msg=name)


def test_waves_shrink_until_their_working_memory_fits(monkeypatch):
    monkeypatch.setattr(Experiment, "program", lambda self, group, runs: Program(group.loop, self.devices[:1], runs))
    monkeypatch.setattr(Program, "scratch_bytes", lambda self: self.width * 10**9)
    for module in (budget, experiment):
        monkeypatch.setattr(module, "free_device_memory", lambda _: 24 * 10**9)
    laid_out = Experiment(tiny(num_seeds=40), devices=1)
    assert [[len(wave) for wave in waves] for waves in (laid_out.waves(), laid_out.fitted_waves(list))] == [
        [40],
        [20, 20],
    ]
    fitted = laid_out.program_for_wave(laid_out.groups[0], 20)
    laid_out.check_fits(fitted, 20)

    monkeypatch.setattr(Program, "scratch_bytes", lambda self: self.width * 30 * 10**9)
    with pytest.raises(worldmodel.InputError, match="training needs 30"):
        worldmodel.train(tiny(num_seeds=40), devices=1, progress=False)


def test_a_wave_reaches_the_host_a_few_runs_at_a_time(monkeypatch):
    laid_out = Experiment(tiny("observation", num_seeds=7))
    loop, copies = laid_out.groups[0].loop, []
    wave = Wave.start(Program(loop, laid_out.devices[:2], 4), laid_out.runs)
    whole, rows = list(wave.replicas()), program._rows
    monkeypatch.setattr(program, "COPY_BYTES", 3 * tree_bytes(loop.state_spec))
    monkeypatch.setattr(program, "_rows", lambda *given: copies.append(given[-1]) or rows(*given))
    assert_same_trees(list(wave.replicas()), whole)
    assert copies == [3, 1, 3]


@pytest.mark.parametrize(
    ("stats", "limit", "free"), [({"bytes_limit": 9e9, "bytes_in_use": 1e9}, "99", 8e9), (None, "0.5", 5e8)]
)
def test_free_memory_is_the_devices_or_the_users_limit(stats, limit, free, monkeypatch):
    gpu = SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
    monkeypatch.setenv("WORLDMODEL_MEMORY_GB", limit)
    assert free_device_memory([gpu]) == free
    monkeypatch.setenv("WORLDMODEL_MEMORY_GB", "0.25")
    assert free_device_memory([gpu]) == 2.5e8


def test_bfloat16_falls_back_before_ampere(monkeypatch, as_on_a_gpu):
    config = tiny(precision="bfloat16")
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(compute_capability="7.5")])
    as_on_a_gpu()
    with pytest.warns(UserWarning, match="older than Ampere"):
        assert building._usable_precision(make_plan(config).points[0].config) == "float32"
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(compute_capability="12.0")])
    assert building._usable_precision(make_plan(config).points[0].config) == "bfloat16"


def test_xla_knows_the_deterministic_option(monkeypatch):
    gpu = SimpleNamespace(platform="gpu")
    monkeypatch.setattr(program, "compiler_options", lambda _, *rest: compiler_options(gpu, *rest))
    loops = (Experiment(tiny(loop__deterministic=flag)).groups[0].loop for flag in (False, True))
    usual, options = (Program(loop, jax.devices()[:1], 1)._options for loop in loops)
    assert (usual, options) == ({}, {"xla_gpu_deterministic_ops": True})
    assert jax.jit(lambda x: x + 1).lower(1.0).compile(options)(1.0) == 2


@pytest.mark.threefry
def test_physics_is_lowered_at_full_precision(as_on_a_gpu):
    as_on_a_gpu()
    config = make_plan(tiny_soft("sac", {"name": "brax/inverted_pendulum"})).points[0].config
    task, key = build(config).task, jax.random.key(0)
    traced = jax.jit(task.step).trace(key, jax.eval_shape(task.reset, key)[0], np.zeros(1, np.float32))
    products = re.findall(r"stablehlo\.dot_general.*", traced.lower(lowering_platforms=("cuda",)).as_text())
    assert products and all("[HIGHEST, HIGHEST]" in line for line in products)
