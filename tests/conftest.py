import gc
import os
import tempfile
from pathlib import Path

import pytest

# Many tests, and the processes that they start, compile the same few programs.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="worldmodel-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "3")
# The tests' programs run for an instant, and compile three times as fast like this.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1",
)
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ["WORLDMODEL_CACHE"] = "off"  # tests patch the code, which its trace_cache would not notice
os.environ["WANDB_MODE"] = "offline"

import hypothesis
import jax
import submitit  # noqa: F401 (its import closes the streams of old log handlers, so it must precede capturing)

from worldmodel.cli.main import main
from worldmodel.experiment import experiment, program
from worldmodel.loop.build import program_key

gc.set_threshold(100_000, 50, 100)  # tracing makes millions of objects that stay alive
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
hypothesis.settings.load_profile("seeded")

SLOWEST_FILES = ("docs", "pairs", "examples", "every_option", "loop", "resume", "commands", "stored_formats")


def pytest_collection_modifyitems(items):
    """The slowest go first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in SLOWEST_FILES)


def pytest_sessionfinish():
    gc.freeze()  # or pytest's last collections take so long that the workers are interrupted


@pytest.fixture(scope="session", autouse=True)
def trace_each_program_once():
    """Many tests train the same few configs, and tracing one takes far longer than running it."""
    loops, programs = {}, {}

    def loop_of(setup, make=experiment.Loop):
        key = program_key(setup.config)
        names = [env.name for env in (setup.config.env, setup.config.eval.env) if env]
        if setup.dataset or ":" in str(names):  # these may change under one name
            return make(setup)
        return loops[key] if key in loops else loops.setdefault(key, make(setup))

    def program_of(loop, devices, width):
        fresh = program.Program(loop, devices, width)
        if loop in loops.values():
            key = loop, tuple(devices), width
            if key in programs and "compiled" in vars(programs[key]):
                fresh._lower = lambda: map(Compiled, programs[key].compiled)
            else:
                programs[key] = fresh
        return fresh

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(experiment, "Loop", loop_of)
        patch.setattr(experiment, "Program", program_of)
        yield


class Compiled:
    def __init__(self, function):
        self.compile = lambda options: function


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """Run a command in this process: (status, stdout, stderr)."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def reference():
    folder = Path(__file__).parents[2] / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("the paper's own files are not beside the checkout")
    return folder


@pytest.fixture
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real datasets are not beside the checkout")
    return folder
