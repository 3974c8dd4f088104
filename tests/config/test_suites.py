import pytest
from helpers import made_up_results, saved, tiny

import worldmodel
from worldmodel import InputError
from worldmodel.analysis.curves import curves_of
from worldmodel.config import trees
from worldmodel.config.loading.auto import Auto
from worldmodel.config.loading.plan import make_plan
from worldmodel.config.loading.suites import built_in_suites
from worldmodel.loop.tasks import Tasks

AGENT = {"agent": {"kind": "model_based"}, "num_seeds": 2}


def configs(config):
    return [point.config for point in make_plan(config).points]


def test_each_variant_runs_on_each_task_with_that_tasks_settings():
    variants = {"long": {}, "short": {"steps": 100}}
    found = configs(AGENT | {"suite": "quick", "tasks": "pendulum-v1,gymnax/CartPole-v1", "variants": variants})
    assert [(each.report.method, each.report.task, each.steps) for each in found] == [
        ("long", "CartPole-v1", 10_000),
        ("long", "Pendulum-v1", 4000),
        ("short", "CartPole-v1", 100),
        ("short", "Pendulum-v1", 100),
    ]


def test_a_task_that_needs_memory_takes_any_agent():
    (config,) = configs(AGENT | {"suite": "quick", "tasks": ["MemoryChain-bsuite"]})
    assert config.agent.model.kind == "latent"


@pytest.mark.parametrize("in_file", [False, True])
def test_a_suite_of_ones_own(in_file):
    tasks = ["PanFlute", {"env": {"name": "ProcMaze", "grid_size": 3}, "steps": 77}]
    found = configs(AGENT | {"suite": saved({"suite": tasks}) if in_file else tasks, "eval": {"episodes": 3}})
    assert [(each.env.name, each.eval.episodes) for each in found] == [("PanFlute", 3), ("ProcMaze", 3)]
    assert found[1].steps == 77


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"suite": "quik"}, "quick"),
        ({"suite": "quick", "tasks": "Pendulm-v1"}, "Pendulum-v1"),
        ({"suite": "quick", "env": {"name": "PanFlute"}}, "only one of them"),
        ({"tasks": "a", "env": {"name": "PanFlute"}}, "there is no suite"),
        ({"suite": ["PanFlute", "PanFlute"]}, "two tasks are called PanFlute"),
        ({"suite": [{"steps": 5}]}, "each task needs"),
        ({"suite": [{"env": {"name": "PanFlute"}, "extends": "quickstart"}]}, "cannot have its own `extends`"),
        ({"suite": "config.json"}, "also sets steps, so it is a config"),
        ({"suite": []}, "suite: must be"),
    ],
)
def test_a_bad_suite_is_explained(config, message):
    saved({"suite": ["PanFlute"], "steps": 5})
    with pytest.raises(InputError, match=message):
        make_plan(AGENT | config)


def test_published_scores_are_those_of_the_reference():
    published = built_in_suites()["control"].published
    means = {method: round(sum(each["scores"].values()) / 12) for method, each in published.items()}
    assert (means.pop("BRO, half way"), means.pop("BRO")) == (526, 720)
    assert means == {"EfficientZero V2": 605, "TD-MPC2": 568, "MR.Q": 450, "DreamerV3": 299}


def test_the_report_has_published_scores_the_cost_and_the_steps_saved():
    variants = {"model": {}, "control": {"agent": {"imagine": False}}}
    config = AGENT | {"suite": "control", "tasks": "CheetahRun,walker-walk", "variants": variants}
    # The control ends at 380, which the model passes a quarter of the way.
    results = made_up_results(config, lambda run, x: 400 * x if "control" in run["variant"] else 800 * x**0.5, 21)
    results["metrics"]["seconds"] *= 8  # 10 ms a step, for eight runs that took turns
    lines = [" ".join(line.replace("|", " ").split()) for line in worldmodel.report(results).splitlines()]
    (row,) = (line for line in lines if line.startswith("CheetahRun † "))
    assert row == "CheetahRun † 6.34 1000 780 800 10 380 400 10 373 228 455 310 212 228"
    assert "Decisions 25,000 25,000 50,000 25,000 25,000 25,000 25,000 25,000" in lines
    assert "Simulator steps 50,000 50,000 50,000 25,000 50,000 50,000 50,000 50,000" in lines
    assert "WalkerWalk model 380 6,250 23,750 0.26 +0.42" in lines


def test_the_report_says_where_published_scores_are_not_like_ours():
    def text(suite, **changes):
        return worldmodel.report(made_up_results(AGENT | {"suite": suite} | changes, lambda _, x: x))

    assert "walker does not see its height" in text("playground") and "another budget" not in text("control")
    assert "SpaceInvaders, and so its reference, are of other versions" in text("minatar")
    assert "steps=5000 in place of 25000" in text("control", steps=5000)


@pytest.mark.parametrize(("env", "kept"), [({}, True), ({"frame_stack": 2}, True), ({"grid_size": 6}, False)])
def test_a_suites_figures_are_not_used_for_a_changed_task(env, kept):
    results = made_up_results(AGENT | {"suite": "quick", "tasks": "ProcMaze", "env": env}, lambda _, x: x)
    assert ("-20.8" in worldmodel.report(results)) == kept
    assert (curves_of({"run": results})[0].reference_scores is not None) == kept


@pytest.mark.parametrize(
    ("task", "env", "compared"),
    [("Catch-bsuite", {}, True), ("Catch-bsuite", {"frame_stack": 2}, False), ("MemoryChain-bsuite", {}, False)],
)
def test_steps_are_saved_only_against_a_control_that_sees_as_much(task, env, compared):
    variants = {"model": {"env": env}, "none": {"agent": {"imagine": False}}}
    config = {"suite": "quick", "tasks": task, "variants": variants}
    resolved = make_plan(config, auto=Auto(Tasks().facts_of)).resolved
    assert ("Real steps saved" in worldmodel.report(made_up_results(resolved, lambda _, x: x))) == compared


def test_a_suite_trains_from_the_command_line(cli):
    config, suite = (
        saved(trees.without(tiny(), "env")),
        saved({"suite": [{"env": tiny()["env"]}, "PanFlute"]}, "own.json"),
    )
    assert cli("train", config, "--suite", suite, "--tasks", "opengrid", "-o", "run")[0] == 0
    assert [run["variant"] for run in worldmodel.load("run")["runs"]] == ["OpenGrid"] * 2
    assert cli("train", "run/config.json", "-o", "run", "--resume")[0] == 0
