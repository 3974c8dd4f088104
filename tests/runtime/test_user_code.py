import sys
from pathlib import Path

import pytest
from helpers import saved, trivial
from probes import Counter

import worldmodel
from worldmodel.config.loading.plan import make_plan
from worldmodel.results.merging import merge_results
from worldmodel.runtime.user_code import code_checksums

SOURCE = """
import probes

class Mine(probes.Counter):
    def step(self, key, state, action):
        return super().step(key, state, action)._replace(reward=1.0)
"""


def write(source):
    """As a new process would meet it."""
    Path("edited.py").write_text(source)
    sys.modules.pop("edited", None)


def test_an_edited_environment_is_named_on_resuming_and_in_all_that_follows(cli):
    write(SOURCE)
    config = saved(trivial({"name": "edited:Mine"}, steps=20))
    first = worldmodel.train(config, "run", seed=0)
    write(f"# only a comment\n{SOURCE}")
    error = cli("train", config, "-o", "run", "--resume")[2]
    assert "had already finished" in error and "edited since" not in error

    write(SOURCE.replace("1.0", "10.0"))
    with pytest.warns(UserWarning, match="edited:Mine was edited since this run began"):
        worldmodel.load_policy("run", trust_code=True)
    with pytest.warns(UserWarning, match="edited:Mine was edited since run began"):
        worldmodel.train(config, "run", resume=True, overrides={"steps": 40})
    assert "run was trained with more than one version of edited:Mine" in worldmodel.report("run")

    other = first | {"runs": [run | {"seed": 1} for run in first["runs"]]}
    for code, edited in ((first["meta"]["code"], []), ({"edited:Mine": 0}, ["edited:Mine"])):
        merged, _ = merge_results([("a", first), ("b", other | {"meta": {"code": code}})])
        assert merged["meta"]["code_edited"] == edited


def test_objects_are_known_by_their_class_and_built_in_names_not_at_all():
    def checksums(env):
        return code_checksums([make_plan(trivial({"name": env})).points[0].config])

    assert checksums("PanFlute") == {}
    assert list(checksums(Counter)) == ["Counter"] and checksums(Counter) == checksums(Counter())
