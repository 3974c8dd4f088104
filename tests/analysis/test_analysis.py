import csv
import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from helpers import made_up_results, tiny

import worldmodel
from worldmodel import InputError
from worldmodel.analysis.comparison import Comparison
from worldmodel.analysis.curves import curves_of
from worldmodel.config.loading.plan import make_plan

LR = "agent.learner.lr"
CONFIG = tiny(
    num_seeds=4,
    sweep={"env.grid_size": [3, 4], LR: [0.001, 0.01, 0.1]},
    variants={"replay": {}, "perfect": {"agent": {"model": {"kind": "perfect"}}}},
)


def score(run, progress):
    """The middle step size is best, `perfect` is 1 better, and the larger grid's scores are ten times as large."""
    level = {0.001: 1, 0.01: 3, 0.1: 2}[run["sweep"][LR]] + (run["variant"] == "perfect")
    return progress * level * {3: 1, 4: 10}[run["sweep"]["env.grid_size"]]


RESULTS = made_up_results(CONFIG, score)


def lines(axes):
    return {line.get_label(): line.get_ydata().tolist() for line in axes.lines}


def test_the_papers_kind_of_figure():
    (axes,) = worldmodel.plot(RESULTS, x="env.grid_size", by="variant", best_over=LR).axes
    assert lines(axes) == {"replay (4 runs)": [3, 30], "perfect (4 runs)": [4, 40]}
    assert axes.lines[0].get_xdata().tolist() == [3, 4]


def test_final_is_the_share_that_is_averaged():
    (axes,) = worldmodel.plot(RESULTS, x="grid_size", best_over="lr", final=0.5).axes
    assert lines(axes)["replay (4 runs)"] == [3 * 0.75, 30 * 0.75]


def test_panels_lines_and_smoothing():
    small, large = worldmodel.plot(RESULTS, panel="grid_size", window=2).axes
    assert (small.get_title(), len(small.lines)) == ("grid_size=3", 6)
    assert lines(large)["replay, lr=0.001 (8 runs)"] == [0, 1.25, 3.75, 6.25, 8.75]


def test_pooling_different_settings_is_said():
    with pytest.warns(UserWarning, match="pool runs that differ in agent.learner.lr"):
        figure = worldmodel.plot(RESULTS, by="variant", panel="grid_size")
    assert "pool runs that differ in agent.learner.lr" in figure.legends[0].get_title().get_text()


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.PDF", b"%PDF"), ("a.svg", b"<?xml")])
def test_file_formats(name, start):
    worldmodel.plot(RESULTS, name, x=LR, panel="variant")
    assert Path(name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "scor"}, "did you mean 'score'"),
        ({"by": "varient"}, "did you mean 'variant'"),
        ({"by": "kind"}, "could be agent.kind or"),
        ({"window": 0}, "--window"),
        ({"final": 2}, "--final"),
        ({"x": LR, "best_over": LR}, "cannot also be shown"),
        ({"output": "a.txt"}, "must end in"),
    ],
)
def test_bad_plot_options(options, message):
    with pytest.raises(InputError, match=message):
        worldmodel.plot(RESULTS, **options)


def only_cell(results):
    (cell,) = Comparison(curves_of({"r": results}), None, 0.1).cells
    return cell


@pytest.mark.parametrize(
    ("seeds", "finals", "said"),
    [(4, [0, 0], "scored on 2 others"), (3, [0], "scored on 1 other"), (2, [0], "on 1 seed"), (1, [9], "only run")],
)
def test_a_lucky_setting_is_scored_on_other_seeds(seeds, finals, said):
    def lucky(run, _):
        return 1 if run["sweep"][LR] == 0.1 else 9 * (run["index"] % 2 == 0)

    results = made_up_results(tiny(num_seeds=seeds, sweep={LR: [0.1, 0.2]}), lucky)
    assert (only_cell(results).setting, only_cell(results).finals.tolist()) == ("lr=0.2", finals)
    assert said in worldmodel.report(results)


def test_a_diverged_run_counts_as_the_lowest_score():
    results = made_up_results(tiny(), lambda run, _: [-4, 8, 8, 8, 8] if run["index"] else [0, 9, 9, np.nan, np.nan])
    assert only_cell(results).finals.tolist() == [-4, 8]
    assert "1 of 2 runs diverged" in worldmodel.report(results)
    assert lines(worldmodel.plot(results).axes[0]) == {"run (2 runs, 1 diverged)": [-2, 8.5, 8.5, 2, 2]}


def test_scores_are_normalised_per_task():
    scores = Comparison(curves_of({"r": RESULTS}), None, 0.1).on_all_tasks()
    assert {name: np.array(tasks).tolist() for name, tasks in scores.items()} == {
        "perfect": [[1, 1], [1, 1]],
        "replay": [[0.75, 0.75], [0.75, 0.75]],
    }


def test_folders_that_differ_only_in_their_task_are_one_method():
    named = {f"size{n}": made_up_results(tiny(env__grid_size=n), lambda _, progress: progress) for n in (3, 4)}
    assert list(Comparison(curves_of(named), None, 0.1).on_all_tasks()) == ["size3 + size4"]


def test_the_report_is_self_contained_and_writes_the_winning_configs():
    text = worldmodel.report(RESULTS, "page.html")
    page = Path("page.html").read_text()
    assert "1.00 [0.40, 1.00]" in text
    assert page.count("<img") == page.count('src="data:image/png') == 3
    assert "http" not in page.split("base64")[0]
    winners = [make_plan(path).points for path in sorted(Path().glob("page-best-*.json"))]
    assert [(p.config.agent.model.kind, p.config.env.grid_size, p.config.agent.learner.lr) for (p,) in winners] == [
        (kind, size, 0.01) for kind in ("replay", "perfect") for size in (3, 4)
    ]


def test_a_run_in_progress():
    results = made_up_results(CONFIG, score) | {"meta": {"finished": False}}
    for values in results["metrics"].values():
        values[3:], values[:, 14:] = np.nan, np.nan
    assert "has not finished" in worldmodel.report(results, "page.html")
    assert len(worldmodel.to_dataframe(results)) == 3 * 14
    with pytest.warns(UserWarning, match="has not finished"):
        assert len(worldmodel.plot(results).axes[0].lines) == 4


def test_the_dataframe_has_a_row_per_run_and_evaluation():
    frame = worldmodel.to_dataframe(RESULTS)
    assert len(frame) == 48 * 5
    chosen = frame[
        (frame.variant == "perfect") & (frame[LR] == 0.1) & (frame["env.grid_size"] == 4) & (frame["index"] == 2)
    ]
    assert (chosen.steps.tolist(), chosen.score.tolist()) == ([0, 15, 30, 45, 60], [0, 7.5, 15, 22.5, 30])
    assert worldmodel.to_dataframe({"a": RESULTS, "b": RESULTS}).source.value_counts().to_dict() == {"a": 240, "b": 240}


def test_export_npz_and_paper():
    worldmodel.export(RESULTS, "r.npz")
    with np.load("r.npz") as file:
        np.testing.assert_array_equal(file["score"], RESULTS["metrics"]["score"])
        assert json.loads(file["run_sweep"][-1]) == {"env.grid_size": 4, LR: 0.1}
    with pytest.raises(InputError, match="single set-up"):
        worldmodel.export(RESULTS, "r.out")


def text_of(markup):
    parser, found = HTMLParser(), []
    parser.handle_data = found.append
    parser.feed(markup)
    return found


@pytest.mark.parametrize("name", ["<b>x</b>", "=1+1", "$x$", "a; b", "_x $\\frac$"])
def test_users_text_stays_text(name):
    results = made_up_results(tiny(variants={name: {}, "other": {"steps": 61}}), lambda _, progress: -progress)
    worldmodel.report({name: results}, "page.html")
    assert {name, f"Report: {name}"} <= set(text_of(Path("page.html").read_text()))
    worldmodel.plot(results, "lines.svg")
    assert f"{name} (2 runs)" in text_of(Path("lines.svg").read_text())
    for place in ("x", "panel"):
        worldmodel.plot(results, "other.svg", **{place: "variant"})
        assert name in text_of(Path("other.svg").read_text())
    worldmodel.export(results, "r.csv")
    row = list(csv.DictReader(Path("r.csv").read_text().splitlines()))[4]
    assert (row["variant"], row["score"]) == ("'=1+1" if name == "=1+1" else name, "-1.0")


def test_a_sweep_stopped_in_its_first_model_names_that_model():
    results = made_up_results(tiny(sweep={"agent.model.kind": ["replay", "perfect"]}), lambda run, progress: progress)
    results["metrics"]["steps"][:, 2:] = np.nan
    results["meta"]["finished"] = False
    with pytest.warns(UserWarning, match="stopped has not finished"):
        figure = worldmodel.plot({"stopped": results})
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["stopped, replay (2 runs)"]
    assert "stopped, replay" in worldmodel.report({"stopped": results})
