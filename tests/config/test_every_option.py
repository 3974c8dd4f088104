"""Every option of the schema has an effect: on what a program computes, or else on what a run leaves behind."""

import functools
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import MODELS, changed, line_data, tiny, tiny_soft
from jax.extend.core import Literal, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from probes import Counter, Line

import worldmodel
from environments import Discrete
from worldmodel.agents.building import hyper_of
from worldmodel.config import trees
from worldmodel.config.loading.plan import make_plan
from worldmodel.config.options.schema import Config
from worldmodel.config.options.section import TRACED, OnlyIf, PlugIn, choices_of, kinds_of, section_classes
from worldmodel.experiment.experiment import loop_for
from worldmodel.loop import build as build_module
from worldmodel.loop.acting import Playing, choose
from worldmodel.loop.build import build
from worldmodel.loop.evaluation import measure, select_members
from worldmodel.migrations.spaces import FIRST_SPACES
from worldmodel.results.loading import load_params

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Keyed(Line):
    observation_keys = {"position": slice(0, 1)}  # noqa: RUF012


class Hopping(Line):
    def __init__(self):
        super().__init__()
        self.action_space = Discrete(2)

    def step(self, key, state, action):
        return super().step(key, state, jnp.ones(1) * action)


class Masked(Hopping):
    def action_masks(self, state):
        return jnp.array([False, True])


DIAL, COUNTER = {"name": "probes:Dial"}, {"name": "probes:Counter"}
ACTOR_CRITIC = {"agent.learner.kind": "actor_critic", "agent.horizon": 2}
OFFLINE = tiny_soft("td3", {"name": Line}, dataset={"path": "data.npz"}, offline_updates=10)
FITTING = {"dataset": {"path": "data.npz"}, "steps": 0, "offline_updates": 10}
FITTING["agent"] = {"kind": "model_only", "batch_size": 6, "window_length": 2, "model": MODELS["ensemble"]}
TABLE = FITTING | {"dataset": {"path": "data.csv", "observations": "x", "actions": "u"}}
STATE_SPACE = changed(TABLE, {"agent.window_length": 4, "agent.batch_size": 12})
STATE_SPACE["agent"]["model"] = {"kind": "state_space", "members": 2, "history": 2}
PLANT = TABLE | {"dataset": TABLE["dataset"] | {"reward": "day"}, "init_from": {"run": "fitted"}}
PLANT["agent"] = {"kind": "dpc", "horizon": 2, "batch_size": 2, "model": STATE_SPACE["agent"]["model"]}
FAILING = {"agent.use_calibration": True, "agent.reward_shift": 1, "dataset.path": "failing.npz"}
# Where each kind or section is tried.
HOMES = {
    "": tiny(env=COUNTER),
    "agent=model_based": tiny("observation", COUNTER, agent__window_length=2),
    "agent.model=observation": tiny("observation", COUNTER),
    "agent.model=latent": tiny("categorical", COUNTER),
    "agent.model=rssm": tiny("rssm", COUNTER),
    "agent.model=ensemble": tiny("ensemble", COUNTER),
    "agent.model.memory": tiny("ensemble", COUNTER, agent__model__memory={}, agent__window_length=3),
    "agent.model=grid": tiny("grid", agent__window_length=6),
    "agent.learner=dqn": tiny(env={"name": "probes:Rain"}),
    "agent.learner=sac": tiny("perfect", {"name": "probes:Rain", "continuous": True}, agent__learner__kind="sac"),
    "agent.learner=actor_critic": changed(tiny("perfect", COUNTER), ACTOR_CRITIC),
    "agent.planner=mcts": tiny("perfect", COUNTER, agent__planner={"kind": "mcts"}),
    "agent.planner=mppi": changed(tiny("perfect", DIAL, agent__planner={"kind": "mppi"}), ACTOR_CRITIC),
    "agent.planner=gradient": changed(tiny("perfect", DIAL, agent__planner={"kind": "gradient"}), ACTOR_CRITIC),
    "agent=model_only": FITTING,
    "agent=dpc": PLANT,
    "agent.model=state_space": STATE_SPACE,
    "agent=sac": tiny_soft("sac", {"name": Line}),
    "agent=crl": tiny_soft("crl", {"name": Line}),
    "agent=td3": tiny_soft("td3", {"name": Keyed}),
    "dataset": OFFLINE,
    "population": tiny_soft("td3", {"name": Line}, population={"size": 4}),
    "eval.env": tiny(env=COUNTER, eval__env=COUNTER),
    "init_from": tiny(env=COUNTER, init_from={"run": "first", "parts": ["learner"], "variant": "a", "point": 0}),
}
# What an option needs besides, by the end of its path.
NEEDS = {
    "migrated": {"env.name": Masked},
    "block_layers": {"agent.network.blocks": 1},
    "step_cap": {"eval.max_steps": None},
    "window_starts": {"agent.window_length": 3},
    "model_errors": {"agent.model.kind": "observation"},
    "reset_opts": OFFLINE,
    "use_calibration": OFFLINE,
    "critic_bc_coef": OFFLINE,
    "every_updates": OFFLINE,
    "offline_updates": OFFLINE,
    "failure_reward": FAILING,
    "sparse_reward": FAILING,
    "dataset.max_episode_steps": {"dataset.path": "unmarked.npz"},
    "real_batch_size": {"agent.learner.real_n_step": 1},
    "rollout_lambda": {"agent.model.kind": "perfect"},
    "immediate": {"dataset.inputs": "y"},
    "preview": {"dataset.inputs": "y"},
    "origin": {"agent.model.history": 1},
    "random_hold": {"loop.random_steps": 5},
    "checkpoint.keep": {"checkpoint.every": 10},
}
# Where the next number, or the other choice, will not do.
VALUES = {
    "migrated": FIRST_SPACES,
    **{"bins": 5, "env.name": "probes:Drift", "eval.env.name": functools.partial(Counter, 2)},
    **{"episodic": False, "obs_key": "position", "obs_loss": "bernoulli", "reference_scores": [0, 1]},
    **{"dataset.path": "failing.npz", "search": {"tau": [0.1, 0.2]}, "clip_norm": 0.5, "learner.unimix": 0.5},
    **{"model.blocks": 2, "block_layers": 3, "pbt.fraction": 0.5, "pbt.every": 8, "checkpoint.every": 10},
    **{"cell_units": 16, "origin": [1.0, 1.0]},
    **{"project": "other", "entity": "team", "video_every": 60, "population.size": 6, "prior_layers": 2},
    **{"init_from.run": "second", "parts": ["learner.q.linear"], "freeze": ["learner"], "variant": "b"},
    **{
        "extra_losses": {"x": {"kind": "plugged:Consistency"}},
        "random_steps": 3,
        "random_hold": 4,
        "eval_averaging": 0.5,
        "model_averaging": 0.5,
        "shocks": 3,
    },
}
OF_TABLES = {
    "observations": ["y"],
    "actions": ["y"],
    "episode": "day",
    "time": None,
    "encoding": "cp1252",
    "reward": "y",
}
OF_PLANTS = {"inputs": ["y"], "immediate": ["y"], "cost": lambda now, _: now["u"], "preview": 1}
OF_PLANTS |= {"limits": {"x": [0, 1]}, "max_change": {"u": 0.1}, "levels": {"u": [0, 1]}}
VALUES |= {f"dataset.{name}": value for name, value in OF_PLANTS.items()} | {"model.members": 4}
OF_TABLES |= {"action_low": [-9], "action_high": [9], "step": 2, "missing": ["1"]}
VALUES |= {f"dataset.{name}": value for name, value in OF_TABLES.items()} | {"agent.batch_size": 12}
ON_THE_HOST = ("seed", "num_seeds", "checkpoint", "log", "eval.video_every", "eval.keep_params", "init_from")


def options(cls, prefix="", home=HOMES[""]):
    """(label, path, field, a config in which the option applies), for every option."""
    for name, field in cls.model_fields.items():
        path, config = prefix + name, home
        for mark in (mark for mark in field.metadata if isinstance(mark, OnlyIf)):
            if trees.get(resolved(home), prefix + mark.switch) not in mark.values:
                base = beside_an_encoder(home) if mark.switch == "encoder" else home
                switched = make_plan(resolved(base) | {"extends": None}, {prefix + mark.switch: mark.values[0]})
                config = switched.points[0].config.as_dict()
        if kinds := kinds_of(field):
            if path == "agent.model" and (home is FITTING or home is PLANT):  # the others are tried in model_based
                kinds = {"state_space": kinds["state_space"]} if home is FITTING else {}
            for kind, section in kinds.items():
                # ReBRAC is TD3 with other defaults, `auto` is written out as model_based, and the rest have no options.
                if kind not in ("rebrac", "auto", "replay", "perfect"):
                    below = options(section, f"{path}.", HOMES[f"{path}={kind}"])
                    yield from ((label or kind, *rest) for label, *rest in below)
        elif name == "machine":  # whose options need a `Trainer`; see tests/machine
            continue
        elif (sections := section_classes(field)) and sections[0].model_fields:
            if name == "her" and home["agent"]["kind"] == "model_based":
                config = tiny(env={"name": Hopping})
            config = HOMES.get(path) or (changed(config, {path: {}}) if field.default is None else config)
            yield from options(sections[0], f"{path}.", config)
        elif name != "kind" and prefix != "report.":  # which only labels; see test_suites.py
            yield "", path, field, config


def beside_an_encoder(config):
    return HOMES["agent.model.memory"] if config is HOMES["agent.model=ensemble"] else config


def resolved(config):
    return _point(json.dumps(config, default=_remember)).as_dict()


_OBJECTS = {}


def _remember(item):
    _OBJECTS[id(item)] = item
    return {"object": id(item)}


@functools.cache
def _point(text):
    raw = json.loads(text, object_hook=lambda found: _OBJECTS.get(found.get("object"), found))
    return make_plan(raw).points[0].config


def by_ending(table, path):
    return next((table[ending] for ending in sorted(table, key=len)[::-1] if path.endswith(ending)), ...)


def another_value(path, field, now):
    if (value := by_ending(VALUES, path)) is not ...:
        return value
    choices = choices_of(field.annotation) + [x for m in field.metadata if isinstance(m, PlugIn) for x in m.built_in]
    if choices:
        return next(choice for choice in choices if choice != now)
    return not now if isinstance(now, bool) else 2 if now is None else now + 1 if type(now) is int else now / 2 or 0.5


def computation(function, *arguments):
    """What is left of a function once dead code is gone: comparable, and with the inputs that it reads."""
    closed = jax.make_jaxpr(function)(*arguments)
    jaxpr, used = dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars))
    return _steps(jaxpr), [np.asarray(x).tobytes() for x in closed.consts], used


def _steps(jaxpr):
    numbers = {variable: number for number, variable in enumerate((*jaxpr.constvars, *jaxpr.invars))}
    steps = []
    for equation in jaxpr.eqns:
        inputs = [str(x.val) if isinstance(x, Literal) else numbers[x] for x in equation.invars]
        settings = [
            x for x in equation.params.values() if isinstance(x, int | str) or "PRESET" in repr(type(x)).upper()
        ]
        inner = list(map(_steps, jaxprs_in_params(equation.params)))
        steps.append((equation.primitive.name, inputs, [x.aval for x in equation.outvars], settings, inner))
        numbers |= {variable: (len(steps), place) for place, variable in enumerate(equation.outvars)}
    return steps, [str(x.val) if isinstance(x, Literal) else numbers[x] for x in jaxpr.outvars]


class Behaviour:
    """Its aspects are traced only when they are asked for, the cheapest first."""

    ASPECTS = ("schedule", "start", "data", "acting", "learning", "advancing", "measuring", "selecting")

    def __init__(self, config):
        self.setup, self.hyper, self.key = build(config), hyper_of(config), jax.random.key(0)
        self.aspect = functools.cache(lambda name: getattr(self, name)())

    @functools.cached_property
    def loop(self):
        return loop_for(self.setup)

    def schedule(self):
        schedule = self.setup.schedule
        events = schedule.phase_at, schedule.next_evaluation, schedule.next_selection
        return schedule.slots, [[event(at) for event in events] for at in range(schedule.iterations)]

    def start(self):
        return computation(lambda key: self.setup.agent.init(key, self.hyper).params, self.key)

    def acting(self):
        agent, envs = self.setup.agent, self.setup.task.batch(self.setup.schedule.num_envs)

        def act(hyper, state, key):
            state, playing = state._replace(hyper=hyper), Playing.begun(agent, envs, key)
            return [choose(agent, explore, envs, state, playing, key, 0)[1] for explore in (True, False)]

        state = jax.eval_shape(agent.init, self.key, self.hyper)
        return computation(act, state.hyper, state, self.key)

    def learning(self):
        loop, state, schedule = self.loop, self.loop.state_spec, self.setup.schedule

        def learn(hyper, state, clock, phase, offline, key):
            state = loop.begin_iteration(state._replace(agent=state.agent._replace(hyper=hyper)), clock, phase)
            agent = loop.update(state.agent, state.replay, clock, phase, offline, key)[0]
            return agent.params, agent.training

        start = schedule.clock_at(0), schedule.phase_at(0)[0]
        return computation(learn, state.agent.hyper, state, *start, loop.offline, self.key)

    def data(self):
        return [x.tobytes() for x in jax.tree.leaves(self.loop.offline)], repr(self.setup.task.action_space)

    def advancing(self):
        block = self.setup.schedule.clock_at(0), self.setup.schedule.phase_at(0)[0], 1, self.loop.offline
        return computation(self.loop.advance, self.loop.state_spec, *block)

    def measuring(self):
        return computation(functools.partial(measure, self.setup), self.loop.state_spec, 0)

    def selecting(self):
        pbt = self.setup.config.population and self.setup.config.population.pbt
        return pbt and computation(functools.partial(select_members, self.setup), self.loop.state_spec, None, 0)

    def reads(self, path):
        paths = [
            jax.tree_util.keystr(at, simple=True, separator=".") for at, _ in jax.tree.leaves_with_path(self.hyper)
        ]
        return any(self.aspect(name)[2][paths.index(path.removeprefix("agent."))] for name in ("acting", "learning"))

    def differs_from(self, other):
        return any(self.aspect(name) != other.aspect(name) for name in self.ASPECTS)


@functools.lru_cache(8)
def behaviour_of(text):
    return Behaviour(_point(text))


@functools.cache
def left_behind(text):
    """The files of a real run, its parameters, and what it told Weights & Biases."""
    told, quiet = [], SimpleNamespace(**dict.fromkeys(("log", "finish", "define_metric"), lambda *_, **__: None))
    wandb = SimpleNamespace(
        init=lambda **how: told.append((how["project"], how["entity"])) or quiet, Settings=dict, __spec__=True
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "wandb", wandb)
        worldmodel.train(json.loads(text), "run", overwrite=True, progress=False)
    files = {path.parts[:4] for path in Path("run").rglob("*")}
    return files, [x.tobytes() for x in jax.tree.leaves(load_params(Path("run/params.pkl")))], told


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("options"), line_data()
    np.savez(folder / "data.npz", **data)
    np.savez(folder / "failing.npz", **data | {"rewards": 0 * data["rewards"]})
    np.savez(folder / "unmarked.npz", **{k: v for k, v in data.items() if k not in ("timeouts", "next_observations")})
    table = {
        "t": range(40, 0, -1),
        "day": np.arange(40) // 20,
        "x": range(40),
        "y": np.cos(range(40)),
        "u": np.sin(range(40)),
    }
    pd.DataFrame(table).to_csv(folder / "data.csv", index=False)
    stored = HOMES[""] | {"sweep": {"agent.learner.lr": [0.1, 0.2]}}
    stored["variants"] = {"a": {}, "b": {"agent": {"learner": {"gamma": 0.1}}}}
    for seed, name in enumerate(("first", "second")):
        worldmodel.train(stored, folder / name, seed=seed, progress=False)
    return folder


ALL = list(options(Config))


@pytest.mark.thorough
@pytest.mark.parametrize(("path", "field", "config"), [x[1:] for x in ALL], ids=[f"{x[0]}:{x[1]}" for x in ALL])
def test_an_option_has_an_effect(path, field, config, folder, monkeypatch):
    monkeypatch.chdir(folder)
    if path.endswith(("encoder", "image.depth", "image.patch", "keypoints", "random_shift")):
        config = beside_an_encoder(config)
        is_discrete = trees.get(resolved(config), "agent.learner.kind") == "dqn"
        config = config | {
            "env": {"name": "gymnax/" + ("Catch-bsuite" if is_discrete else "Pendulum-v1"), "pixels": 32}
        }
    config = TABLE if path.removeprefix("dataset.") in OF_TABLES else config
    config = PLANT if path.removeprefix("dataset.") in OF_PLANTS else config
    if path == "agent.model.history" and config["agent"]["model"]["kind"] == "ensemble":
        config = FITTING
    if path in ("dataset.decimal", "dataset.sheet"):
        pytest.skip("it acts only on a file that leaves it open; see forecasting/test_tables.py")
    if path == "agent.model.ignored" or (path == "agent.model.extra_losses" and config is STATE_SPACE):
        pytest.skip("the first acts when the scales are fitted, and the second is refused; see control/test_plant.py")
    if path in ("agent.online_lr", "agent.adaptation"):
        pytest.skip("they act only on a machine; see control/test_plant.py")
    if path == "dataset.limits":
        pytest.skip("it changes only arrays within a nested program; see control/test_plant.py")
    if path == "agent.value_gradient":
        config = changed(HOMES["agent.model=rssm"], ACTOR_CRITIC)
    needs = by_ending(NEEDS, path)
    config = config if needs is ... else needs if needs is OFFLINE else changed(config, needs)
    config = changed(config, {"loop.num_envs": 2}) if path == "loop.devices_per_run" else config
    text = json.dumps(config, default=_remember)
    if TRACED in field.metadata:
        assert behaviour_of(text).reads(path)
        return
    value = 1 if path == "init_from.point" else another_value(path, field, trees.get(resolved(config), path))
    if path == "loop.deterministic":
        pytest.skip("it acts only on a GPU; see runtime/test_accelerators.py")
    if path == "dataset.encoding":
        with pytest.raises(worldmodel.InputError, match="no text in utf-32"):
            Behaviour(make_plan(config, {path: "utf-32"}).points[0].config)
    elif path.startswith(ON_THE_HOST):
        assert left_behind(json.dumps(changed(config, {path: value}))) != left_behind(text)
    else:
        assert Behaviour(make_plan(config, {path: value}).points[0].config).differs_from(behaviour_of(text))


def test_what_has_no_effect_is_seen_to_have_none(folder, monkeypatch):
    monkeypatch.chdir(folder)
    for home in ("agent.model=latent", "dataset"):
        configs = (make_plan(HOMES[home], {"checkpoint.keep": keep}).points[0].config for keep in (1, 2))
        assert not Behaviour.differs_from(*map(Behaviour, configs))
    assert not Behaviour(make_plan(HOMES[""]).points[0].config).reads("agent.learner.epsilon")
    assert left_behind(json.dumps(HOMES[""] | {"precision": "float32"})) == left_behind(json.dumps(HOMES[""]))


def test_the_options_that_the_cache_ignores_change_no_program(folder, monkeypatch):
    monkeypatch.chdir(folder)
    changes = {"steps": 99, "checkpoint": {"every": 7}, "log": {"tensorboard": True}, "eval.every": 7}
    changes |= {"eval.every_updates": 3, "eval.video_every": 9, "eval.keep_params": True}
    assert set(changes) == set(build_module.ON_THE_HOST)
    usual, other = (Behaviour(make_plan(OFFLINE, each).points[0].config) for each in ({}, changes))
    assert all(usual.aspect(name) == other.aspect(name) for name in ("start", "advancing", "measuring"))
