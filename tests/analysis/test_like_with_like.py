import numpy as np
import pytest
from helpers import made_up_results, tiny
from matplotlib.collections import LineCollection

import worldmodel
from worldmodel.analysis.comparison import Comparison
from worldmodel.analysis.curves import curves_of


def comparison_of(**configs):
    return Comparison(curves_of(results_of(**configs)), None, 0.1)


def results_of(**configs):
    return {name: made_up_results(config, lambda _, progress: 10 * progress) for name, config in configs.items()}


def flute(**options):
    return tiny(env={"name": "PanFlute", **options}, eval__max_steps=None)


def test_a_return_is_never_compared_with_a_reward_per_step():
    named = {"rate": flute(), "also": flute(episodic=False), "sum": flute(episodic=True)}
    comparison = comparison_of(**named)
    assert comparison.tasks == ["PanFlute episodic=false", "PanFlute episodic=true"]
    assert [cell.method for cell in comparison.on_task("PanFlute episodic=false")] == ["rate + sum", "also"]


def test_one_task_however_it_is_written():
    named = {"a": flute(), "b": flute(num_pipes=5), "c": flute(num_pipes=5.0, spontaneous_reward=True)}
    assert len(comparison_of(**named).tasks) == 1
    (axes,) = worldmodel.plot(results_of(**named), by="env.num_pipes").axes
    assert [line.get_label() for line in axes.lines] == ["num_pipes=5 (6 runs)"]


def test_a_librarys_defaults_are_known_from_any_result_that_recorded_them():
    cartpole = {"name": "gymnax/CartPole-v1"}
    named = results_of(old=tiny(env=cartpole | {"gravity": 9.8, "max_episode_steps": 500}))
    named["new"] = worldmodel.train(tiny(env=cartpole, num_seeds=1), progress=False)
    assert len(Comparison(curves_of(named), None, 0.1).tasks) == 1


def test_how_runs_are_scored_and_how_long_they_train_is_not_tuned():
    comparison = comparison_of(run=tiny(sweep={"eval.max_steps": [10, 20]}))
    assert (comparison.tuned, len(comparison.tasks), list(comparison.on_all_tasks())) == ([], 2, ["run"])
    for key, values in {"eval.episodes": [1, 9], "steps": [60, 600]}.items():
        comparison = comparison_of(run=tiny(sweep={key: values}))
        assert (comparison.tuned, len(comparison.cells)) == ([], 2)


def test_different_lengths_and_options_are_said():
    text = worldmodel.report(results_of(short=tiny(), long=tiny(steps=600, agent__learner__lr=0.5, seed=4)))
    assert "different lengths are ranked, each at its own end (short: 60 steps; long: 600 steps)" in text
    table = [line.split() for line in text.partition("Options that differ\n")[2].splitlines()]
    assert table == [["Option", "short", "long"], ["agent.learner.lr", "0.0002", "0.5"], ["steps", "60", "600"]]
    assert "dataset.path" in worldmodel.report(results_of(a=tiny(), b=tiny(dataset={"path": "data.npz"})))
    alike = worldmodel.report(results_of(a=tiny(), b=tiny(seed=1)))
    assert "different lengths" not in alike and "Options that differ" not in alike


def test_reference_scores_normalise_across_tasks():
    comparison = comparison_of(
        a=tiny(env__grid_size=3, eval__reference_scores=[-10, 70]),
        b=tiny(env__grid_size=4, eval__reference_scores=[0, 20]),
    )
    assert np.array(comparison.on_all_tasks()["a + b"]).tolist() == [[0.25, 0.25], [0.5, 0.5]]
    named = results_of(a=tiny(eval__reference_scores=[0, 1]), b=tiny(eval__reference_scores=[0, 2]), c=flute())
    assert "disagree on its reference scores" in worldmodel.report(named)


@pytest.mark.parametrize("x", [None, "steps"])
def test_few_runs_are_drawn_and_more_get_a_band(x):
    def limits(seeds):
        results = made_up_results(tiny(num_seeds=seeds), lambda run, progress: progress * 500 * (run["index"] % 2))
        (axes,) = worldmodel.plot(results, x=x).axes
        return axes, axes.dataLim.intervaly.tolist()

    axes, span = limits(2)
    assert span == [0, 500]
    assert x or len(next(each for each in axes.collections if isinstance(each, LineCollection)).get_paths()) == 2
    assert limits(6)[1][1] == pytest.approx(250 + 2.5706 * 273.861 / 6**0.5, rel=1e-4)


def test_a_method_in_several_folders_keeps_its_own_name():
    comparison = comparison_of(
        **{
            f"{name}-{size}": tiny(env__grid_size=size, report={"method": name}, agent__learner__lr=lr)
            for name, lr in (("slow", 0.1), ("fast", 0.2))
            for size in (3, 4)
        }
    )
    assert set(comparison.on_all_tasks()) == {"slow", "fast"}
