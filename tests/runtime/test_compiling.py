import json
import os
import subprocess
import sys

import pytest

from worldmodel.runtime import compiling

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a priority for each thread")

# In a process of its own, as priorities last, and the pool starts only once.
TWO_COMPILATIONS = """
import json, os, jax, jax.numpy as jnp, numpy as np, psutil
from worldmodel.runtime import compiling

before, seen, give_way = os.nice(0), [], compiling._give_way
compiling._give_way = lambda module: give_way(module) or seen.append(os.nice(0) - before)
first = compiling.compiled(jax.jit(jnp.cumsum).lower(np.ones(3, np.float32)), {})
lowered = sum(os.getpriority(os.PRIO_PROCESS, each.id) != before for each in psutil.Process().threads())
compiling.compiled(jax.jit(jnp.cumprod).lower(np.ones(3, np.float32)), {})
jax.jit(jnp.sort).lower(np.ones(3, np.float32)).compile()
print(json.dumps([first(np.ones(3, np.float32)).tolist(), os.nice(0) - before, seen, lowered]))
"""


def test_only_the_thread_that_writes_our_kernels_gives_way_and_only_once():
    output = subprocess.run([sys.executable, "-c", TWO_COMPILATIONS], capture_output=True, check=True).stdout
    result, own_change, seen, lowered = json.loads(output)
    assert (result, own_change, seen) == ([1, 2, 3], 0, [min(compiling.NICENESS, 19 - os.nice(0))] * 2)
    assert lowered <= 1  # so the pool's threads are not among them


def test_a_thread_that_runs_python_keeps_its_priority():
    before = os.nice(0)
    compiling._give_way(b"")
    assert os.nice(0) == before
