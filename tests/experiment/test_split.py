"""One run over several devices, and over several processes."""

import os
import socket
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import COMMAND, agent_of, assert_same_run, assert_same_trees, saved, timeless, tiny, tiny_soft, trivial
from probes import Counter, Line

import worldmodel
from worldmodel import InputError
from worldmodel.experiment import checkpoints
from worldmodel.experiment.experiment import Experiment
from worldmodel.experiment.wave import Wave
from worldmodel.maths.replicas import AXIS
from worldmodel.replay.replay import Batches
from worldmodel.replay.ring import Transition
from worldmodel.results.loading import load_params
from worldmodel.runtime import hosts

SPLIT = {"devices_per_run": 2, "num_envs": 4, "learning_starts": 16}


@pytest.mark.parametrize(
    "config",
    [
        tiny_soft("sac", loop=SPLIT, agent={"normalize_states": True, "her": {}}),
        tiny("observation", {"name": Counter, "length": 3}, loop=SPLIT, agent__learner__kind="actor_critic"),
    ],
    ids=["sac", "actor_critic"],
)
def test_the_parts_see_different_rows_and_keep_one_agent(config):
    experiment = Experiment(config)
    wave = Wave.start(experiment.program(experiment.groups[0], 2), experiment.runs)
    while wave.iteration < 15:
        wave.advance(15)
    replicas = list(wave.replicas())
    assert (
        len(replicas),
        replicas[0].replay.ring.reward.shape,
        experiment.groups[0].loop.agent.sampler.batch_size,
    ) == (
        4,
        (10, 2),
        4,
    )
    assert_same_trees(replicas[0].agent, replicas[1].agent)
    assert_same_trees(replicas[2].agent, replicas[3].agent)
    assert len({replica.replay.ring.action.tobytes() for replica in replicas}) == 4
    metrics = wave.measure()
    assert metrics["train_episodes"].tolist() == [4 * (15 // (7 if "her" in config["agent"] else 3))] * 2
    losses = [replica.metrics.updates.values["critic_loss"] for replica in replicas]
    np.testing.assert_allclose(metrics["critic_loss"], np.reshape(losses, (2, 2)).mean(axis=1), 1e-5)


@pytest.mark.parametrize(
    "config", [tiny_soft("crl", {"name": Line}), tiny("replay", {"name": Counter})], ids=["crl", "dqn"]
)
def test_a_split_update_is_the_whole_batchs(config):
    agent, state = agent_of(config)
    obs, is_crl = jax.random.normal(jax.random.key(0), (8, 1, 2)), config["agent"]["kind"] == "crl"
    action = jnp.tanh(obs[..., :1]) if is_crl else (obs[..., 0] > 0).astype(int)
    batch = Transition(obs, action, obs[..., 1], obs + 1, *jnp.zeros((2, 8, 1), bool))

    def mean_gradient(batch):
        training = agent.update(state, batch if is_crl else Batches(batch), 0, jax.random.key(0))[0].training
        return (training["critic"] if is_crl else training["learner"].optimisers["q"]).mu

    halves = jax.tree.map(lambda x: x.reshape(2, 4, *x.shape[1:]), batch)
    split, whole = jax.jit(jax.vmap(mean_gradient, axis_name=AXIS))(halves), jax.jit(mean_gradient)(batch)
    jax.tree.map(lambda parts, x: np.testing.assert_allclose(parts, [x, x], atol=1e-6), split, whole)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loop__num_envs": 3}, "loop.num_envs: must be a multiple of loop.devices_per_run"),
        ({"agent__batch_size": 7}, "agent.batch_size: must be a multiple"),
        ({"loop__devices_per_run": 4}, "only 3 devices"),
    ],
)
def test_a_split_that_does_not_fit(changes, message):
    with pytest.raises(InputError, match=message):
        Experiment(tiny(loop=SPLIT, **changes))


def test_a_job_may_ask_for_more_devices_than_the_machine_that_submits_it_has():
    assert list(worldmodel.submit(tiny(loop=SPLIT | {"devices_per_run": 4}), 1, cluster="local", dry_run=True)[1]) == [
        0
    ]


@pytest.mark.parametrize(
    "flags",
    [
        ["--process", "0/2"],
        ["--coordinator", "nowhere", "--process", "0/2"],
        ["--coordinator", "127.0.0.1:1", "--process", "2/2"],
    ],
)
def test_bad_flags_are_refused_before_connecting(cli, flags):
    status, _, error = cli("train", "sac-pendulum", *flags)
    assert (status, "--coordinator" in error or "--process" in error) == (2, True)


def on_two_processes(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [*COMMAND, "train", *arguments, "--coordinator", address, "--process"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "no_proxy": "127.0.0.1"}
    processes = [subprocess.Popen([*command, f"{number}/2"], env=environment) for number in range(2)]
    try:
        return [process.wait(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.thorough
def test_two_processes_train_as_two_devices_do():
    config = tiny(env={"name": "PanFlute", "num_pipes": 2}, loop=SPLIT)
    assert on_two_processes(saved(config), "-o", "whole") == [0, 0]
    assert_same_run("whole", "whole/process-1")
    local = worldmodel.train(config, "local", progress=False)
    for name, values in timeless(worldmodel.load("whole")).items():
        np.testing.assert_allclose(values, local["metrics"][name], rtol=1e-4, atol=1e-6, err_msg=name)
    params = (load_params(Path(name, "params.pkl")) for name in ("whole", "local"))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), *params)


def test_a_process_goes_back_to_the_checkpoint_that_all_have(monkeypatch):
    worldmodel.train(trivial(num_seeds=1, checkpoint={"every": 30}), "run", progress=False)
    stored = checkpoints.Checkpoints(Path("run/checkpoints/wave-0"), keep=2)
    assert stored.latest().iteration == 60
    monkeypatch.setattr(checkpoints, "from_every_host", lambda own: np.array([[own], [30]]))
    assert stored.latest().iteration == 30
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(hosts, "from_every_host", lambda own: np.array([[own], [own]]))
    with pytest.raises(InputError, match="resume with as many"):
        stored.latest()


def test_what_another_process_refuses_is_refused_here_too(monkeypatch):
    monkeypatch.setattr(hosts, "from_every_host", lambda own: np.array([[own], [True]]))
    with pytest.raises(InputError, match="process 1 could not go on"):
        Experiment(trivial())
