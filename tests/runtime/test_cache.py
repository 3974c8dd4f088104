import os
from pathlib import Path

import jax
import pytest
from helpers import saved, tiny, tiny_soft, trivial

from worldmodel.config.loading.plan import make_plan
from worldmodel.experiment.experiment import Experiment
from worldmodel.loop.build import build, with_trace_cache
from worldmodel.runtime import cache
from worldmodel.runtime.cache import NO_TRACE_CACHE, TraceCache, cache_folder


@pytest.fixture(autouse=True)
def own_cache(in_a_scratch_folder, monkeypatch):
    monkeypatch.setenv("WORLDMODEL_CACHE", str(Path("my caché").absolute()))


def test_programs_that_may_come_from_jaxs_own_cache_are_not_kept():
    assert jax.config.values["jax_compilation_cache_dir"]
    experiment = Experiment(trivial(steps=21), trace_cache=True)
    assert experiment.program(experiment.groups[0], 1).compiled
    assert len(list((cache_folder() / "programs").iterdir())) == 1  # the state's shapes


def test_a_damaged_entry_is_made_again():
    trace_cache = TraceCache.of("a")
    assert [trace_cache.remembered("x", lambda value=value: value) for value in ("old", "new")] == ["old", "old"]
    (entry,) = (cache_folder() / "programs").iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"old", b"odd"))
    assert [trace_cache.remembered("x", lambda value=value: value) for value in ("new", "newer")] == ["new", "new"]


def test_other_flags_or_sources_miss(monkeypatch):
    TraceCache.of("a").remembered("x", lambda: 1)
    monkeypatch.setenv("XLA_FLAGS", "--other")
    assert TraceCache.of("a").remembered("x", lambda: 2) == 2
    Path("package").mkdir()
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(cache, "TRACED_PACKAGES", ("package",))
    monkeypatch.setattr(cache, "_sources", cache._sources.__wrapped__)
    for value, text in ((3, "a = 1"), (4, "a = 10")):
        Path("package/__init__.py").write_text(text)
        assert TraceCache.of("a").remembered("x", lambda value=value: value) == value


def test_the_oldest_entries_make_room(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    trace_cache = TraceCache.of("a")
    for age, name in enumerate("xyz"):
        trace_cache.remembered(name, lambda name=name: name * 1000)
        os.utime(max((cache_folder() / "programs").iterdir(), key=os.path.getmtime), (age, age))
    assert [trace_cache.remembered(name, lambda: "gone")[0] for name in "zyx"] == ["z", "y", "g"]


def test_a_folder_that_cannot_be_made_or_that_others_can_write_is_not_used(monkeypatch):
    cache_folder().chmod(0o777)
    with pytest.warns(UserWarning, match="others can write"):
        assert cache_folder() is None
    monkeypatch.setenv("WORLDMODEL_CACHE", saved({}) + "/cache")
    with pytest.warns(UserWarning, match="compiled programs are not kept"):
        assert TraceCache.of("a").remembered("x", lambda: 1) == 1


@pytest.mark.parametrize(
    ("config", "taken"),
    [
        (tiny(), True),
        (tiny(env={"name": "probes:Counter"}), False),
        (tiny(agent__learner__kind="plugged:ShiftedDQN"), False),
        (tiny_soft("crl", agent__loss="jax.numpy:sum"), False),
        (tiny(env={"name": "gymnasium/CartPole-v1"}), False),
    ],
)
def test_only_our_own_code_takes_shortcuts(config, taken):
    assert (with_trace_cache(build(make_plan(config).points[0].config)).trace_cache is not NO_TRACE_CACHE) == taken
