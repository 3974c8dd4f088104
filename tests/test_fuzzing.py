import os
import subprocess
import sys
from pathlib import Path

import pytest

CASES = 250


@pytest.mark.thorough
@pytest.mark.parametrize("reader", ["configs", "assignments", "results", "npz", "hdf5"])
def test_damaged_input_loads_or_is_refused_within_the_caps(reader):
    command = [sys.executable, Path(__file__).with_name("fuzzing.py"), reader, str(CASES)]
    # Each of OpenBLAS's threads reserves address space, which the cap counts.
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr
    assert 0 < int(done.stdout) < CASES
