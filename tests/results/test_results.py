import os
import pickle
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_trees, changed, made_up_results, tiny

import worldmodel
from worldmodel import InputError
from worldmodel.results.record import Record
from worldmodel.results.safe_pickle import read_pickle
from worldmodel.runtime.files import replacing, write_pickle

RESULTS = made_up_results(tiny(), lambda run, progress: progress + run["index"])


def stored(data):
    Path("r.pkl").write_bytes(data if isinstance(data, bytes) else pickle.dumps(data))
    return Path("r.pkl")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_is_read_in_every_protocol(protocol):
    matrix = np.arange(24.0).reshape(2, 3, 4)
    arrays = [
        matrix,
        matrix.T,
        matrix.transpose(1, 0, 2),
        matrix.astype(">i2"),
        matrix > 3,
        np.float32(2),
        np.zeros((0, 3)),
    ]
    data = {"arrays": arrays, "config": SimpleNamespace(a=(1, "é")), "jax": jnp.arange(3), "ordered": OrderedDict(a=1)}
    read = read_pickle(stored(pickle.dumps(data, protocol)))
    for ours, original in zip(read["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(ours, original)
    assert (read["config"], read["ordered"]) == (data["config"], {"a": 1})
    assert (type(read["jax"]), read["jax"].tolist()) == (np.ndarray, [0, 1, 2])


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (RESULTS | {"meta": MakesAFolder()}, "names posix.mkdir"),
        (RESULTS | {"meta": Path()}, "names pathlib"),
        (RESULTS | {"meta": np.array([None])}, "names an array of object"),
        (pickle.dumps(RESULTS)[:-50], "truncated"),
        (b"", "truncated"),
        (b'{"steps": 1}', "not a pickle"),
        (RESULTS | {"format": 3}, "format 3, newer"),
        ([1], "holds a list"),
        (RESULTS | {"config": RESULTS["config"] | {"sweep": {"steps": 1}}}, "config's sweep has the wrong type"),
        (RESULTS | {"metrics": RESULTS["metrics"] | {"score": np.zeros((5, 2, 2))}}, "score is not an array of 5"),
        (b"\x80\x04]r\x00\x00\x00\x01.", "object 16777216 comes after only 2 others"),
        (RESULTS | {"meta": {"finished": np.zeros(3)}}, "meta's finished has the wrong type"),
        (RESULTS | {"meta": {"shards": [[0, 0]]}}, "meta's shards has the wrong type"),
        ({"a": 1}, "not a results file"),
        (RESULTS | {"runs": RESULTS["runs"][:1]}, "not an array of 5 evaluations by 1 runs"),
    ],
    ids=range(15),
)
def test_other_files_are_refused(data, message):
    with pytest.raises(InputError, match=message):
        worldmodel.load(stored(data))
    assert not Path("made").exists()


def test_a_damaged_file_is_read_or_refused_but_never_crashes():
    data, rng, refused = pickle.dumps(RESULTS), np.random.default_rng(0), 0
    for position in rng.integers(0, len(data), 300):
        try:
            worldmodel.load(stored(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]))
        except InputError:
            refused += 1
    assert 0 < refused < 300


def test_the_papers_own_file_is_read_with_true_times(reference):
    results = worldmodel.load(reference / "panflute5-categorical.out")
    assert results["metrics"]["steps"][:, 0].tolist() == list(range(1000, 15001, 1000))
    assert results["metrics"]["score"][-3:].mean() == pytest.approx(0.194, abs=0.0005)
    assert (len(results["runs"]), results["config"]["agent"]["model"]["num_classes"]) == (3, 4)


def test_our_paper_files_are_read_back_unshifted():
    worldmodel.export(RESULTS, "r.out")
    read = worldmodel.load("r.out")
    assert read["config"] == RESULTS["config"]
    for name in ("steps", "score"):
        np.testing.assert_allclose(read["metrics"][name], RESULTS["metrics"][name][1:])


def test_a_failed_write_leaves_the_old_file():
    write_pickle(Path("r.pkl"), RESULTS)
    with pytest.raises(InputError, match=r"cannot write r\.pkl: No space"), replacing(Path("r.pkl")) as file:
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert_same_trees(worldmodel.load("r.pkl")["metrics"], RESULTS["metrics"])
    assert [path.name for path in Path().iterdir()] == ["r.pkl"]


def test_a_record_pads_what_a_run_lacks_with_nan():
    record = Record({}, [{}, {}, {}], {})
    for step in range(40):
        record.append([0, 2], {"steps": np.full((1, 2), step), "loss": np.array([[1.0, 2]])})
    record.append([1], {"steps": np.array([[0], [5]])})
    metrics = record.results()["metrics"]
    np.testing.assert_array_equal(metrics["steps"][[0, 1, 39]], [[0, 0, 0], [1, 5, 1], [39, np.nan, 39]])
    np.testing.assert_array_equal(metrics["loss"][0], [1, np.nan, 2])


def saved_run(name, **changes):
    write_pickle(Path(name) / "results.pkl", made_up_results(tiny(**changes), lambda run, _: run["seed"]))
    return name


def test_merging_seeds_sorts_them_and_refuses_mixtures_and_repeats():
    merged = worldmodel.merge([saved_run("b", seed=5), saved_run("a", seed=1, num_seeds=1)], "both")
    assert [(run["seed"], run["index"]) for run in merged["runs"]] == [(1, 0), (5, 0), (5, 1)]
    assert worldmodel.load("both")["metrics"]["score"][-1].tolist() == [1, 5, 5]
    for runs, output, message in [
        (["a", saved_run("c", agent__learner__lr=0.5)], "new", "different configs: agent.learner.lr"),
        (["a", "both"], "new", "both hold run 0 of seed 1"),
        (["a", "b"], "a", "one of the runs"),
        (["a", "b"], "both", "exists"),
    ]:
        with pytest.raises(InputError, match=message):
            worldmodel.merge(runs, output)
    assert not Path("new").exists()


def test_merging_restores_the_order_however_swept_values_were_typed():
    sweep = {"agent.learner.temperature": [3, 1, 0.5], "agent.model.kind": ["Replay", "perfect"]}
    whole = made_up_results(tiny(num_seeds=1, sweep=sweep), lambda *_: 0)
    for name, part in [("odd", slice(1, None, 2)), ("even", slice(0, None, 2))]:
        metrics = {key: values[:, part] for key, values in whole["metrics"].items()}
        write_pickle(Path(name) / "results.pkl", whole | {"runs": whole["runs"][part], "metrics": metrics})
    assert worldmodel.merge(["odd", "even"])["runs"] == whole["runs"]


@pytest.mark.parametrize("config", [{"environment": "mine:Task"}, tiny(eval__env={"name": "mine:Task"})])
def test_no_key_of_a_stored_config_imports_code_untrusted(config):
    write_pickle(Path("run/results.pkl"), RESULTS | {"config": config})
    write_pickle(Path("run/params.pkl"), {"params": [{}, {}]})
    with pytest.raises(InputError, match="would import mine:Task"):
        worldmodel.load_policy("run")


def test_a_planner_that_is_not_imported_may_have_options_of_its_own():
    config = changed(
        RESULTS["config"], {"agent.model.kind": "perfect", "agent.planner": {"kind": "mine:P", "depth": 2}}
    )
    write_pickle(Path("run/results.pkl"), RESULTS | {"config": config})
    write_pickle(Path("run/params.pkl"), {"params": [{}, {}]})
    assert "OpenGrid" in worldmodel.report("run")
    with pytest.raises(InputError, match="would import mine:P"):
        worldmodel.load_policy("run")
