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
from worldmodel.runtime.compiling import compiled

def lowered_threads():
    own = os.getpriority(os.PRIO_PROCESS, os.getpid())
    return [x for each in psutil.Process().threads() if (x := os.getpriority(os.PRIO_PROCESS, each.id) - own)]

before = os.nice(0)
first = compiled(jax.jit(jnp.cumsum).lower(np.ones(3, np.float32)), {})
after_one = lowered_threads()
compiled(jax.jit(jnp.cumprod).lower(np.ones(3, np.float32)), {})
print(json.dumps([first(np.ones(3, np.float32)).tolist(), os.nice(0) - before, after_one, lowered_threads()]))
"""


def test_only_the_thread_that_writes_kernels_gives_way_and_only_once():
    output = subprocess.run([sys.executable, "-c", TWO_COMPILATIONS], capture_output=True, check=True).stdout
    result, own_change, after_one, after_two = json.loads(output)
    expected = min(compiling.NICENESS, 19 - os.nice(0))
    assert (result, own_change, after_one, set(after_two)) == ([1, 2, 3], 0, [expected], {expected})


def test_a_thread_that_runs_python_keeps_its_priority():
    before = os.nice(0)
    compiling._give_way(b"")
    assert os.nice(0) == before
