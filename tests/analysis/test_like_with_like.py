import numpy as np
import pytest
from helpers import made_up_results, tiny, trivial
from matplotlib.collections import LineCollection

import worldmodel
from worldmodel.analysis.comparison import Comparison
from worldmodel.analysis.curves import curves_of
from worldmodel.config import trees
from worldmodel.config.loading.auto import Auto
from worldmodel.config.loading.plan import make_plan
from worldmodel.loop.tasks import Tasks
from worldmodel.results.merging import merge_results


def comparison_of(**configs):
    return Comparison(curves_of(results_of(**configs)), None, 0.1)


def results_of(**configs):
    return {name: made_up_results(config, lambda _, progress: 10 * progress) for name, config in configs.items()}


def spread_of(figure):
    return figure.legends[0].get_title().get_text()


def methods_by_task(comparison):
    return [sorted(cell.method for cell in comparison.on_task(task)) for task in comparison.tasks]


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
    named = results_of(old=trivial(cartpole | {"gravity": 9.8, "max_episode_steps": 500}))
    named["new"] = worldmodel.train(trivial(cartpole, num_seeds=1), progress=False)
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
    assert "each run" in spread_of(limits(14)[0].figure) and "95%" not in spread_of(limits(14)[0].figure)
    assert spread_of(limits(15)[0].figure) == "means over runs, with 95% intervals"


def test_a_method_in_several_folders_keeps_its_own_name():
    comparison = comparison_of(
        **{
            f"{name}-{size}": tiny(env__grid_size=size, report={"method": name}, agent__learner__lr=lr)
            for name, lr in (("slow", 0.1), ("fast", 0.2))
            for size in (3, 4)
        }
    )
    assert set(comparison.on_all_tasks()) == {"slow", "fast"}


@pytest.mark.parametrize(
    ("name", "choice"),
    [
        ("OpenGrid", {"frame_stack": 4}),
        ("OpenGrid", {"wrap": {"frame_stack": 4}}),
        ("OpenGrid", {"pixels": 16}),
        ("gymnax/CartPole-v1", {"action_repeat": 2}),
        ("gymnax/Breakout-MinAtar", {"use_minimal_action_set": False}),
        ("navix/Empty-5x5", {"observation": "rgb"}),
        ("atari/Pong", {"screen_size": 64}),
    ],
)
def test_how_an_agent_sees_and_acts_is_its_method_and_not_its_task(name, choice):
    env = {"name": name, "max_episode_steps": 50}
    plain, other = (tiny(env=each, eval__max_steps=None) for each in (env, env | choice))
    ((key, value),) = trees.leaves(choice)
    assert methods_by_task(comparison_of(plain=plain, other=other)) == [["other", "plain"]]
    assert key in worldmodel.report(results_of(plain=plain, other=other)).partition("Options that differ")[2]
    variants = {"plain": {}, "other": {"env": choice}}
    assert methods_by_task(comparison_of(run=plain | {"variants": variants})) == [["other", "plain"]]
    swept = comparison_of(run=plain | {"sweep": {f"env.{key}": [1 if key == "action_repeat" else None, value]}})
    assert (len(swept.tasks), len(swept.cells), swept.tuned) == (1, 2, [])


def test_each_frame_stack_is_joined_with_its_own_across_tasks():
    order = [(3, 1), (4, 2), (3, 2), (4, 1)]
    named = {f"{size}x{stack}": tiny(env__grid_size=size, env__frame_stack=stack) for size, stack in order}
    assert set(comparison_of(**named).on_all_tasks()) == {"3x1 + 4x1", "4x2 + 3x2"}


def test_a_repeat_that_changes_the_score_is_another_task_and_still_another_method():
    assert methods_by_task(comparison_of(once=flute(), twice=flute(action_repeat=2))) == [["once"], ["twice"]]
    assert not comparison_of(run=flute() | {"sweep": {"env.action_repeat": [1, 2]}}).on_all_tasks()


def test_training_elsewhere_is_a_method():
    large = tiny(env__grid_size=4)
    named = {"3": tiny(env__grid_size=3), "moved": tiny(env__grid_size=3, eval__env=large["env"]), "4": large}
    assert list(comparison_of(**named).on_all_tasks()) == ["3 + 4"]


def test_auto_labels_a_swept_choice_as_a_method():
    config = {"env": {"name": "gymnax/Pendulum-v1"}, "sweep": {"env.pixels": [None, 16]}}
    variants = make_plan(config, auto=Auto(Tasks().facts_of)).resolved["variants"]
    assert [variant["report"] for variant in variants.values()] == [{"method": "pixels=null"}, {"method": "pixels=16"}]


@pytest.mark.parametrize(
    ("change", "joined"),
    [
        ({}, True),
        ({"agent.learner.gamma": 0.5}, False),
        ({"agent.horizon": 2}, False),
        ({"agent.imagine": False}, False),
        ({"steps": 999}, False),
    ],
)
def test_a_suites_folders_are_joined_only_if_the_user_set_the_same(change, joined):
    def results(task, overrides):
        auto = Auto(Tasks().facts_of)
        resolved = make_plan({"suite": "quick", "tasks": task}, overrides, auto=auto).resolved
        made_up = made_up_results(resolved, lambda _, progress: progress)
        return made_up | {"meta": {"auto": auto.choices}}

    named = {"a": results("CartPole-v1", {}), "b": results("Pendulum-v1", change)}
    assert bool(Comparison(curves_of(named), None, 0.1).on_all_tasks()) == joined


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("change", [{"env": {"grid_size": 4}}, {"agent": {"model": {"kind": "perfect"}}}])
def test_variants_with_one_name_are_not_pooled(change):
    named = results_of(run=tiny(report={"method": "ours"}, variants={"a": {}, "b": change}))
    assert len(worldmodel.plot(named).axes[0].lines) == 2
    assert [len(cell.finals) for cell in Comparison(curves_of(named), None, 0.1).cells] == [2, 2]


def test_a_run_counts_once():
    (cell,) = comparison_of(run=tiny(report={"method": "ours"}, variants={"a": {}, "b": {}})).cells
    assert len(cell.finals) == 2
    for seed, has_band in ((0, False), (1, True)):
        named = results_of(a=tiny(num_seeds=8), b=tiny(num_seeds=8, seed=seed))
        assert ("95%" in spread_of(worldmodel.plot(named, by="env.name"))) == has_band


def test_methods_whose_names_would_be_alike_are_all_shown():
    config = tiny(sweep={"agent.learner.lr": [0.1, 0.10000001]})
    assert len(worldmodel.plot(results_of(run=config), panel="lr").axes) == 2
    named = results_of(a=tiny(variants={"b, c": {}}), **{"a, b": tiny(variants={"c": {}})})
    assert len(Comparison(curves_of(named), None, 0.1).cells) == 2


def test_runs_that_are_behind_are_not_averaged_with_finished_ones():
    results = results_of(run=tiny(num_seeds=4))["run"] | {"meta": {"finished": False}}
    for values in results["metrics"].values():
        values[2:, 2:] = np.nan
    (cell,) = Comparison(curves_of({"run": results}), None, 0.1).cells
    assert cell.finals.tolist() == [10, 10]
    with pytest.warns(UserWarning, match="come furthest"):
        assert worldmodel.plot(results, x="steps").axes[0].lines[0].get_ydata().tolist() == [10]


def test_other_code_is_said():
    named = results_of(a=tiny(), b=tiny(seed=1))
    for number, results in enumerate(named.values()):
        results["meta"] |= {"code": {"mine:Task": number}, "versions": {"gymnax": f"1.{number}"}}
    assert "different versions of mine:Task" in worldmodel.report(named)
    assert "more than one version of gymnax" in worldmodel.report(merge_results(list(named.items()))[0])


def test_one_shard_of_each_of_two_seeds_is_no_whole():
    named = results_of(a=tiny(), b=tiny(seed=1))
    for results in named.values():
        results["meta"]["shards"] = [[0, 2]]
    assert merge_results(list(named.items()))[0]["meta"]["shards"] == [[0, 2], [0, 2]]
