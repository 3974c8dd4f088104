"""What JAX makes of `join_hosts`' arguments. Its service and its client are mocks, so nothing listens or calls."""

import os
import socket
from unittest import mock

import jax
import pytest
from jax._src import distributed

from worldmodel.runtime.hosts import join_hosts

SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "node[1-3]", "SLURM_NTASKS": "5", "SLURM_PROCID": "1"}


@pytest.fixture
def joined(monkeypatch):
    """Gives the GPUs that JAX was left to see, or None for all; and the address on which it listened."""

    def join(environment, *arguments):
        runtime, settings = mock.Mock(), {}
        monkeypatch.setattr(os, "environ", dict(environment))
        monkeypatch.setattr(distributed, "_jax", runtime)
        monkeypatch.setattr(distributed.config, "update", settings.__setitem__)
        monkeypatch.setattr(jax.config, "update", settings.__setitem__)
        monkeypatch.setattr(jax.distributed, "initialize", distributed.State().initialize)
        join_hosts(*arguments)
        service = runtime.get_distributed_runtime_service.call_args
        return settings.get("jax_cuda_visible_devices"), service and service.args[0]

    return join


@pytest.mark.parametrize(
    ("tasks", "number", "more", "gpus"),
    [
        ("1(x3)", 0, {}, None),
        ("2(x2),1", 1, {}, "2,3"),
        ("1,4", 3, {}, "3"),
        ("4(x2)", 3, {"CUDA_VISIBLE_DEVICES": "0"}, None),  # SLURM has bound one to each task
        ("2(x2)", 1, {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_ON_NODE": "4"}, None),
        ("2(x2)", 1, {"SLURM_GPUS_PER_TASK": "4"}, None),
        ("1(x3)", 0, {"JAX_LOCAL_DEVICE_IDS": "1,2"}, "1,2"),
        ("1(x3)", 0, {"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}, "0,1"),
    ],
)
def test_a_hosts_processes_share_all_its_gpus(joined, tasks, number, more, gpus):
    place = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_NODEID": "1", "SLURM_LOCALID": str(number)}
    assert joined(SRUN | place | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"} | more)[0] == gpus


@pytest.mark.parametrize(
    ("host", "resolved", "bound"),
    [
        ("node1", "127.0.1.1", "[::]"),
        ("node1", "192.0.2.7", "node1"),
        ("localhost", "127.0.0.1", "localhost"),
        ("127.0.0.1", "127.0.0.1", "127.0.0.1"),
    ],
)
def test_the_coordinator_listens_where_the_others_can_reach_it(joined, monkeypatch, host, resolved, bound):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(socket.AF_INET, 0, 0, "", (resolved, 0))])
    assert joined({}, f"{host}:9000", (0, 2))[1] == f"{bound}:9000"
