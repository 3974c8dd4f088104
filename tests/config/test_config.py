import json
from pathlib import Path

import numpy as np
import pytest
from helpers import saved, tiny
from hypothesis import given
from hypothesis import strategies as st

from worldmodel import InputError
from worldmodel.config import trees
from worldmodel.config.loading.plan import make_plan
from worldmodel.config.loading.presets import presets
from worldmodel.config.loading.reading import parse_assignments, parse_json
from worldmodel.config.loading.sources import as_read

MINIMAL = {"env": {"name": "PanFlute"}, "agent": {"kind": "model_based"}}
TEXT = json.dumps(MINIMAL | {"steps": 1000000}, indent=2)


def resolved(config, *assignments):
    return make_plan(config, parse_assignments(list(assignments))).resolved


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode(),
        ('// café, "quoted\r' + TEXT.replace("\n", "\r")).encode(),
        TEXT.replace("{", "{ /* a, } */ # b\n").encode(),
        TEXT.replace("\n}", ", // last\n}").replace('"\n', '",\n').encode(),
        TEXT.replace("1000000", "1e6").encode(),
        TEXT.upper().encode(),
    ],
)
def test_files_as_people_save_them(data):
    Path("c.json").write_bytes(data)
    assert resolved("c.json") == resolved(json.loads(TEXT))


@given(
    st.recursive(st.text('a/*#,]}"\\\n') | st.integers(), lambda x: st.lists(x) | st.dictionaries(st.text("a/,}"), x))
)
def test_plain_json_is_read_as_it_is(value):
    assert parse_json(json.dumps(value)) == value


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"x", "line 1, column 1"),
        (b'/* x\n */ {"a": 1,\n "b" 2}', "line 3, column 6"),
        (b"{,}", "not JSON"),
        (b'{"a": 1} /* never closed', "not JSON"),
        (b"[]", "one JSON object"),
        (b'{"steps": 1, "steps": 2}', "'steps' appears twice"),
        (b'{"a": "caf\xe9"}', "UTF-8"),
        (b" " * 1_000_001, "over 1 MB"),
        (b'{"a":' * 33 + b"1" + b"}" * 33, "32 levels"),
        (b"[" * 500_000, "32 levels"),
        (b"/*" * 400_000, "not JSON"),
        (b'"\\' * 400_000, "not JSON"),
    ],
    ids=range(12),
)
def test_bad_files_are_refused(data, message):
    Path("c.json").write_bytes(data)
    with pytest.raises(InputError, match=message):
        make_plan("c.json")


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("stpes=1", "stpes: unknown option; did you mean 'steps'"),
        ("agent.learner.temprature=1", "did you mean 'temperature'"),
        ("steps=1.5", "steps: must be an integer"),
        ("steps=true", "steps: must be an integer"),
        ('steps="100"', "steps: must be an integer"),
        ("steps=0", "steps: must be at least 1"),
        ("seed=-1", "seed: must be greater"),
        ("num_seeds=1e9", "more than 100000 runs"),
        ("agent.learner.lr=nan", "agent.learner.lr: must be a finite"),
        ("agent.learner.lr=1e300", "agent.learner.lr: must be less"),
        ("env.num_pipes=inf", "env.num_pipes: must be a finite"),
        ("agent.learner.gamma=1.1", "gamma: must be less"),
        ("agent.learner.double=1", "double: must be a boolean"),
        ("agent.model.latent=gausian", "did you mean 'gaussian'"),
        ("agent.model.kind=latnet", "did you mean 'latent'"),
        ("agent.model.kind=[]", "unknown kind"),
        ("agent.model=latent", "agent.model: must be an object"),
        ("env=PanFlute", "env: must be an object"),
        ("env.name=3", "must be an environment's name"),
        ("loop=null", "loop: must be an object"),
        ("agent.learner.epsilon=0.1", "no effect when agent.learner.exploration is 'softmax'"),
        ("agent.model.min_std=0.1", "no effect when agent.model.latent is 'categorical'"),
        ("agent.model.next_obs=mode", "no effect when agent.model.kind is 'latent'"),
        ("steps", "key=value"),
        ("sweep.steps=[1,", "not JSON"),
        ("sweep.steps=5", "needs a list"),
        ("sweep.steps=[5,5]", "twice"),
        ("sweep.seed=[1,2]", "raise num_seeds"),
        ("sweep.agent.learner.lrr=[1,2]", "did you mean 'lr'"),
        ("sweep.agent.learner.lr=[1,-2]", "not -2"),
        ("variants=[1]", "must map each label"),
        ("variants.a.stps=1", r"did you mean 'steps'\? \(in variant 'a'\)"),
    ],
)
def test_bad_options_are_refused(assignment, message):
    with pytest.raises(InputError, match=message) as refusal:
        resolved(MINIMAL, assignment)
    assert len(refusal.value.problems) == 1


def test_all_problems_are_reported_at_once():
    with pytest.raises(InputError) as refusal:
        make_plan({"agent": {"learner": {"kind": "dqn", "lr": "x"}}, "Steps": 1, "STEPS": 2, "evl": {}})
    paths = {problem.split(":")[0] for problem in refusal.value.problems}
    assert paths == {"env", "agent.learner.lr", "steps", "evl"}


def test_values_from_numpy_are_taken():
    config = MINIMAL | {"steps": np.int64(5), "sweep": {"agent.learner.lr": np.array([0.5, 1])}}
    assert (resolved(config)["steps"], resolved(config)["sweep"]) == (5, {"agent.learner.lr": [0.5, 1]})


def test_extends_reads_files_beside_the_config():
    Path("sub").mkdir()
    saved({"extends": "QuickStart", "steps": 7, "env": {"num_pipes": 3}}, "sub/base.json")
    config = resolved(saved({"extends": "base.json", "Agent": {"learner": {"LR": 0.5}}}, "sub/child.json"))
    assert trees.changed_paths(resolved("quickstart"), config) == ["env.num_pipes", "agent.learner.lr", "steps"]


@pytest.mark.parametrize(
    ("parent", "message"), [("a.json", "never ends"), ("quikstart", "did you mean"), (3, "must be")]
)
def test_bad_extends(parent, message):
    with pytest.raises(InputError, match=message):
        make_plan(saved({"extends": parent}, "a.json"))


def test_a_switch_drops_the_inherited_options_that_it_leaves_idle():
    replay = resolved("quickstart", "agent.model.kind=replay")["agent"]
    assert (replay["model"], replay["batch_size"]) == ({"kind": "replay"}, 320)
    gaussian = resolved("quickstart", "agent.model.latent=gaussian")["agent"]["model"]
    assert "num_classes" not in gaussian
    assert gaussian["network"] == resolved("quickstart")["agent"]["model"]["network"]
    assert "num_pipes" not in resolved("quickstart", "env.name=procmaze")["env"]
    with pytest.raises(InputError, match="horizon: has no effect"):
        resolved("quickstart", "agent.model.kind=replay", "agent.horizon=3")


def points_of(config, *assignments):
    return [
        (p.variant, p.sweep, p.config.as_dict()) for p in make_plan(config, parse_assignments([*assignments])).points
    ]


FIGURE = {
    "env": {"name": "PanFlute"},
    "agent": {"kind": "model_based", "horizon": 4},
    "sweep": {"env.num_pipes": [3, 4]},
    "variants": {
        "replay": {"agent": {"model": {"kind": "replay"}}, "steps": 9, "sweep": {"agent.learner.lr": [0.1, 0.2]}},
        "tuned": {"extends": "paper-procmaze-gaussian-low"},
        "fixed": {"env": {"num_pipes": 9}},
    },
}
KINDS = MINIMAL | {"agent": {"kind": "model_based", "horizon": 3}, "sweep": {"agent.model.kind": ["Replay", "latent"]}}


def test_variants_cross_their_own_sweep_with_the_shared_one():
    points = points_of(FIGURE)
    assert [(variant, *sweep.values()) for variant, sweep, _ in points] == [
        *[("replay", pipes, lr) for pipes in (3, 4) for lr in (0.1, 0.2)],
        *[("tuned", 3), ("tuned", 4), ("fixed",)],
    ]
    tuned = points[4][2]
    assert (tuned["env"]["name"], tuned["agent"]["horizon"], tuned["loop"]["updates_per_iter"]) == ("PanFlute", 4, 10)
    assert [options["steps"] for *_, options in points] == [9] * 4 + [100_000] * 2 + [20_000]


def test_set_reaches_every_variant_and_pins_a_swept_option():
    points = points_of(FIGURE, "steps=5", "env.num_pipes=6")
    assert len(points) == 4
    assert {(options["steps"], options["env"]["num_pipes"]) for *_, options in points} == {(5, 6)}


def test_a_shared_option_needs_an_effect_in_only_one_point():
    agents = [options["agent"] for *_, options in points_of(KINDS)]
    assert [(agent["batch_size"], agent.get("horizon")) for agent in agents] == [(320, None), (32, 3)]


@pytest.mark.parametrize("config", [MINIMAL, FIGURE, KINDS, tiny("gaussian"), *presets()])
def test_a_resolved_config_repeats_the_experiment(config):
    if isinstance(config, str) and config.startswith(("rebrac", "offline")):
        config = {"extends": config, "dataset": {"path": "data.npz"}}
    once = resolved(config)
    assert points_of(once) == points_of(config)
    assert resolved(once) == once


def test_an_enormous_sweep_is_refused_before_it_is_expanded():
    with pytest.raises(InputError, match="more than 10000 points"):
        make_plan(MINIMAL | {"sweep": {f"env.option{i}": range(100) for i in range(9)}})


def test_the_thirty_tuned_presets():
    assert sum(len(name.split("-")) == 4 and name.startswith("paper-") for name in presets()) == 30
    config = make_plan("paper-panflute-categorical-low").points[0].config
    assert (config.agent.learner.lr, config.agent.learner.temperature, config.agent.model.lr) == (1.6e-3, 0.05, 2e-4)
    assert (config.steps, config.loop.updates_per_iter, config.eval.every) == (100_000, 10, 50)
    assert (config.agent.learner.target_period, config.env.num_pipes) == (100, 7)


def test_another_environment_keeps_the_options_that_it_takes():
    maze = MINIMAL | {"env": {"name": "ProcMaze", "grid_size": 4, "teleport_on_termination": False, "action_repeat": 2}}
    env = resolved(maze, "env.name=buttongrid")["env"]
    assert (env["grid_size"], env["action_repeat"], "teleport_on_termination" in env) == (4, 2, False)
    swept = points_of(maze, 'sweep.env.name=["ProcMaze", "mine:Task"]')
    assert [options["env"]["grid_size"] for *_, options in swept] == [4, 4]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"agent.model.kind": "replay"}, "agent.learner.kind: actor_critic needs a model that imagines"),
        ({"agent.window_starts": 17}, "agent.window_starts: must be at most window_length"),
        ({"agent.learner.critic_head.bins": 40}, "agent.learner.critic_head.bins: must be odd"),
        ({"agent.model.blocks": 3}, "agent.model.blocks: must divide recurrent_units"),
        ({"agent.model.core": "gru", "agent.model.blocks": 2}, "agent.model.blocks: has no effect"),
        ({"agent.model.reward_head.bins": 5}, "agent.model.reward_head.bins: has no effect"),
        ({"loop.learning_starts": 127}, "loop.learning_starts: must be at least .* = 128"),
        ({"loop.buffer_size": 127}, "loop.buffer_size: must be at least"),
        ({"agent.learner": {"kind": "dqn", "encoder": "conv"}}, "agent.learner.encoder: Q sees latents"),
        ({"agent.window_length": 1.5, "agent.window_starts": 20}, "^agent.window_length: must be an int"),
    ],
)
def test_options_that_conflict_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        make_plan("dreamer-cartpole", changes)


def test_a_section_given_in_part_keeps_the_defaults_of_its_place():
    changes = {"agent.model": {"network": {"hidden_units": 5}, "optimiser": {"b1": 0.5}}}
    agent = make_plan("dreamer-cartpole", changes | {"agent.learner.optimiser.method": "adamw"}).resolved["agent"]
    assert (agent["model"]["network"]["norm"], agent["model"]["optimiser"]["eps"]) == ("rms", 1e-20)
    assert (agent["learner"]["optimiser"]["eps"], agent["learner"]["optimiser"]["warm_up"]) == (1e-5, 100)


def test_our_keys_are_read_in_any_case_and_the_users_own_keep_theirs():
    written = {
        "ENV": {"Name": "OpenGrid", "Steps": {"Seed": 1}},
        "Variants": {"Steps": {"Agent": {"Kind": "SAC", "MyRate": 2}}},
        "Sweep": {"Agent": {"Learner.LR": [1]}, "Env.Grid_Size": [3], "Agent.Model": [{"KIND": "rssm"}]},
    }
    assert as_read(written) == {
        "env": {"name": "OpenGrid", "Steps": {"Seed": 1}},
        "variants": {"Steps": {"agent": {"kind": "SAC", "MyRate": 2}}},
        "sweep": {"agent.learner.lr": [1], "env.Grid_Size": [3], "agent.model": [{"kind": "rssm"}]},
    }
