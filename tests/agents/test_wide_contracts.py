"""What agents, learners and models may do within their contracts, on values that are known."""

import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NETWORK, agent_of, assert_same_run, changed, line_data, stopping_at, tiny, tiny_soft
from probes import Corridor, Line

import worldmodel
from environments.registry import make
from worldmodel import InputError, extend
from worldmodel.agents.building import hyper_of
from worldmodel.agents.plug_in_checks import _AgentTrial, _PartsTrial
from worldmodel.config.loading.plan import make_plan
from worldmodel.loop.build import build
from worldmodel.loop.tasks import build_task
from worldmodel.replay.replay import Batches
from worldmodel.replay.ring import blank_rows

KEY = jax.random.key(0)
EXAMPLES = Path(__file__).parents[2] / "examples"
NStepDQN = runpy.run_path(str(EXAMPLES / "n_step_dqn.py"))["NStepDQN"]
MixedDQN = runpy.run_path(str(EXAMPLES / "mixed_dqn.py"))["MixedDQN"]


def with_agent(kind, env=None, **changes):
    return changed(tiny(env=env) | {"agent": {"kind": kind, "batch_size": 8}}, changes)


def numbered_windows(agent, length=1):
    """Row i has the reward i."""
    rows = blank_rows(agent.task, agent.sampler.batch_size, length)
    return rows._replace(reward=jnp.arange(rows.reward.size, dtype=float).reshape(rows.reward.shape))


def test_the_example_agent_resumes_exactly_and_is_played_and_reported_like_ours(cli, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    config = with_agent("n_step_dqn:NStepDQN", agent__network=NETWORK, sweep={"agent.lr": [0, 0.01]}, num_seeds=1)
    results = worldmodel.train(config, "whole")
    assert results["meta"]["compilations"] == 1
    assert not worldmodel.train(config, "stopped", on_eval=stopping_at(20))["meta"]["finished"]
    assert cli("train", "stopped/config.json", "-o", "stopped", "--resume")[0] == 0
    assert_same_run("whole", "stopped")
    assert "would import n_step_dqn:NStepDQN; pass --trust-code" in cli("eval", "whole")[2]
    assert cli("eval", "whole", "--trust-code")[0] == cli("report", "whole")[0] == 0
    assert "has no model that imagines" in cli("dream", "whole", "-o", "dream", "--trust-code")[2]


def test_the_example_agent_learns_the_corridors_values():
    config = with_agent(NStepDQN, {"name": Corridor}, agent={"network": NETWORK, "gamma": 0.5, "lr": 0.01, "tau": 0.1})
    worldmodel.train(config | {"steps": 1500, "num_seeds": 1}, "run", overrides={"eval.every": 1500})
    policy = worldmodel.load_policy("run", env=Corridor, plug_ins=[NStepDQN])
    assert policy.setup.agent.q(policy.params, jnp.eye(3)[:2]).max(axis=1) == pytest.approx([0.5, 1], abs=0.1)


def test_an_agent_does_what_it_declares_and_no_more():
    population = {"size": 3, "search": {"lr": [1e-4, 1e-2]}}
    results = worldmodel.train(with_agent(NStepDQN, agent__network=NETWORK, population=population, num_seeds=1))
    assert len(set(results["metrics"]["member_lr"][-1, 0])) == 3
    halved = build(make_plan(with_agent(NStepDQN, loop={"devices_per_run": 2, "num_envs": 2})).points[0].config)
    assert halved.agent.sampler.batch_size == 4
    with pytest.raises(InputError) as refused:
        make_plan(
            with_agent(Stamping, population={}, init_from={"run": "x"}, loop={"devices_per_run": 2, "num_envs": 2})
        )
    assert sorted(problem.split(":")[0] for problem in refused.value.problems) == [
        "init_from",
        "loop.devices_per_run",
        "population",
    ]
    assert make_plan(with_agent(Stamping, loop__num_envs=8)).points[0].config.loop.updates_per_iter == 2


class Stamping(extend.Agent):
    """It stores each observation's sum plus 1 with its row."""

    class Options(extend.Agent.Options):
        steps_per_update = 4

    def init(self, key, hyper):
        return extend.AgentState({"w": jnp.zeros(1)}, hyper, {"count": jnp.zeros(())})

    def extras(self, simulator):
        return jnp.zeros(len(simulator.elapsed))

    def act(self, state, carry, timestep, key, explore):
        return extend.Decision(carry, timestep.last_action + 0.5, timestep.obs.sum(axis=1) + 1)

    def update(self, state, batch, updates, key):
        stamped = jnp.isclose(batch.extras, batch.obs.sum(axis=2) + 1, atol=1e-5)
        return state, {"stamped": stamped.mean(), "blank": (batch.extras == 0).mean()}


def test_what_acting_returns_is_stored_and_a_datasets_rows_get_zeros():
    np.savez("data.npz", **line_data())
    config = with_agent(Stamping, {"name": "probes:Line"}, dataset={"path": "data.npz", "mixing_ratio": 0.75})
    metrics = worldmodel.train(config)["metrics"]
    assert (metrics["stamped"][-1].tolist(), metrics["blank"][-1].tolist()) == ([0.75] * 2, [0.25] * 2)


@pytest.mark.filterwarnings("ignore:Field name")
def test_a_declaration_with_a_type_is_refused():
    class Typed(extend.Agent.Options):
        steps_per_update: int = 4

    with pytest.raises(InputError, match="steps_per_update is a declaration, not an option"):
        make_plan(with_agent(broken(Options=Typed)))


def test_a_plug_ins_actions_are_clipped_its_state_may_be_empty_and_its_policy_has_no_extras():
    def act(self, state, carry, timestep, key, explore):
        return carry, timestep.extras[:, None] + 5

    def update(self, state, batch, updates, key):
        return state, {"largest": batch.action.max()}

    def init(self, key, hyper):
        return extend.AgentState({"w": jnp.zeros(1), "empty": jnp.zeros((0, 3))}, hyper, jnp.zeros(0))

    kind = broken(act=act, update=update, init=init)
    assert worldmodel.train(with_agent(kind, {"name": Line}), "run")["metrics"]["largest"][-1].tolist() == [1, 1]
    with pytest.raises(InputError, match=r"with None for `timestep\.extras`, but it raised TypeError"):
        worldmodel.load_policy("run", env=Line, plug_ins=[kind])(np.zeros(2))


def broken(**members):
    return type("Mine", (Stamping,), members)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (type("Mine", (), {"__init__": lambda *_: None}), "must be a subclass of worldmodel.extend's Agent"),
        (broken(__init__=lambda *_: None), "calls super().__init__(options, task)"),
        (type("Mine", (extend.Agent,), {}), "abstract class Mine"),
        (broken(init=lambda *_: {}), "init(key, hyper) must give AgentState(a dict of parameters"),
        (broken(act=lambda *given: (None, given[3].obs)), "act(state, carry, timestep, key, explore) must give"),
        (broken(act=lambda _, state, *rest: state.training["count"]), "without reading state.training"),
        (broken(extras=lambda *_: None), "actions [E, ...] and any extras"),
        (broken(update=lambda _, state, *rest: (state._replace(params={}), {})), "a state like the one"),
        (broken(update=lambda _, state, *rest: (state, {"score": 0.0})), "already have a metric 'score'"),
        (
            broken(init=lambda _, key, hyper: extend.AgentState({"w": extend.Decision(key, key)}, hyper, None)),
            "cannot hold a Decision",
        ),
        (broken(model=object.__new__(extend.RSSM)), 'must be params["model"]'),
        (broken(Options=NStepDQN.Options), "a member can have no carry or extras"),
    ],
)
def test_a_broken_agent_is_named(kind, message):
    with pytest.raises(InputError, match=re.escape(message)) as refused:
        worldmodel.train(with_agent(kind, {"name": "probes:Line"}))
    assert "Mine" in str(refused.value)


@pytest.mark.parametrize("config", [tiny("rssm"), tiny("perfect"), tiny(), tiny_soft("sac"), tiny_soft("td3")])
def test_our_own_agents_keep_the_contracts_that_plug_ins_are_held_to(config):
    checked = make_plan(config).points[0].config
    agent, hyper = build(checked).agent, hyper_of(checked)
    whole, parts = _AgentTrial(agent, hyper), _PartsTrial(agent, hyper)
    whole.metrics -= {"model_loss", "model_grad_norm"}  # reserved for this very agent
    whole.whole()
    assert "q_mean" in whole.metrics
    if agent.model:
        parts.model()
        parts.learner()


class Witness(extend.DQN):
    """It keeps what it is given."""

    def initial_state(self, params):
        return {"updates": jnp.zeros(6, int), "draws": jnp.zeros(6), "rewards": jnp.zeros((6, 3, 2))}

    def update(self, params, state, hyper, experience, updates, key):
        rollout, real = experience.rollout, experience.starts
        seen = {"updates": updates, "draws": jax.random.uniform(key), "rewards": real.reward}
        # Each row's observation holds its reward.
        misplaced = jnp.abs(rollout.features[0, :, 0] - real.reward.ravel()).max()
        return params, jax.tree.map(lambda xs, x: xs.at[updates].set(x), state, seen), {"misplaced": misplaced}


def test_the_model_and_the_learner_each_step_at_their_own_rate():
    sizes = {"batch_size": 4, "window_length": 2, "model_updates": 5, "learner_updates": 3, "learner_batch_size": 3}
    agent, state = agent_of(tiny("observation", {"name": Corridor}, agent=sizes, agent__learner__kind=Witness))
    batch = numbered_windows(agent, 2)
    batch = batch._replace(obs=batch.reward[..., None] + jnp.zeros((1, 1, 3)))
    assert len(batch.reward) == 5 * 4
    for number in range(2):
        state, metrics, _ = jax.jit(agent.update)(state, Batches(batch), number, jax.random.key(number))
    seen = state.training["learner"]
    assert state.training["model"].count == 10 and seen["updates"].tolist() == list(range(6))
    assert len(set(seen["draws"].tolist())) == 6 and metrics["misplaced"] == 0
    assert (np.diff(seen["rewards"]) == 1).all() and len({x.tobytes() for x in np.array(seen["rewards"])}) == 6


@pytest.mark.parametrize("share", [0, 1])
def test_the_example_learner_learns_from_real_or_imagined_rows(share):
    learner = {"kind": MixedDQN, "real_share": share, "gamma": 0}
    agent, state = agent_of(tiny("perfect", {"name": Corridor}, agent={"learner": learner, "horizon": 1}))
    state.params["learner"] = jax.tree.map(jnp.zeros_like, state.params["learner"])
    simulator = jax.tree.map(lambda x: x[:, None], agent.task.batch(8).reset(KEY)[0])
    metrics = jax.jit(agent.update)(state, Batches(numbered_windows(agent)._replace(extras=simulator)), 0, KEY)[1]
    # The real rewards are 0 to 7. The corridor's first step pays nothing.
    assert (metrics["real_share"], metrics["q_loss"]) == (share, share * np.mean(np.arange(8) ** 2))


class Curious(extend.ImaginingModel):
    """It counts its steps in a large state, and adds a bonus for them."""

    class Options(extend.Options):
        bonus: extend.Weight = 10.0

    def encode(self, params, obs, key):
        return jnp.zeros((len(obs), 1))

    def starts(self, params, rows, key):
        return jnp.zeros((len(rows.obs), 777))

    def present_state(self, carry, features, timestep):
        return jnp.zeros((len(features), 777))

    def features(self, state):
        return state[..., :1]

    def step(self, params, state, action, key):
        return state + 1

    def outcomes(self, params, states, actions, next_states):
        return (ones := jnp.ones(actions.shape)), ones

    def imagine_step(self, params, hyper, state, action, key):
        step = super().imagine_step(params, hyper, state, action, key)
        count = step.state[:, 0]
        return step._replace(reward=step.reward + hyper["bonus"] * count, extras={"count": count})


def test_a_models_own_step_gives_a_bonus_and_extras_and_only_its_features_are_stacked():
    config = tiny(agent={"horizon": 3}, agent__model={"kind": Curious})
    agent, state = agent_of(config)

    def imagine():
        return agent.imagine(state, numbered_windows(agent), KEY, KEY).rollout

    rollout = jax.jit(imagine)()
    assert rollout.rewards[:, 0].tolist() == [11, 21, 31] and rollout.extras["count"][:, 0].tolist() == [1, 2, 3]
    assert rollout.features[:, 0, 0].tolist() == [0, 1, 2, 3]
    assert "[8,777]" in (program := str(jax.make_jaxpr(imagine)())) and ",8,777]" not in program

    start, actions = jnp.zeros((1, 777)), jnp.zeros((2, 1), int)
    world = agent.imagination(state)
    assert world.imagine(start, actions, KEY).rewards.ravel().tolist() == [11, 21]
    assert world.step(start, actions[0], KEY)[1] == 11
    assert agent.model.imagine({}, start, actions, KEY).rewards.ravel().tolist() == [1, 1]  # as a dream asks


def test_n_step_rows_stop_at_the_first_ending():
    flags = np.zeros((2, 4, 3), bool)
    flags[0, 1, 1] = flags[1, 2, 0] = flags[0, 2, 1] = flags[0, 3, 2] = True
    steps = np.tile(np.arange(3.0), (4, 1))
    rows, discounts = extend.n_step_rows(extend.Transition(steps, steps, 2**steps, steps + 1, *flags), 0.1)
    np.testing.assert_allclose(rows.reward, [1.24, 1.2, 1, 1.24], rtol=1e-6)
    np.testing.assert_allclose(discounts, [0.001, 0, 0.1, 0], rtol=1e-6)
    assert (rows.obs.tolist(), rows.next_obs.tolist()) == ([0] * 4, [3, 2, 1, 3])


def test_an_observations_entries_keep_their_names_and_shapes():
    import gymnasium
    from gymnasium import spaces

    class Store(gymnasium.Env):
        action_space = spaces.Discrete(2)
        observation_space = spaces.Dict(day=spaces.Discrete(3), stock=spaces.Box(0, 9, (2, 2)))

        def reset(self, seed=None):
            return {"day": 1, "stock": np.array([[1, 2], [3, 4]], np.float32)}, {}

        def step(self, action):
            return self.reset()[0], 0.0, False, False, {}

    task = build_task(make_plan(tiny(env={"name": Store})).points[0].config.env)
    entries = task.entries(task.batch(1).reset(KEY)[1])
    assert {name: x.tolist() for name, x in entries.items()} == {"day": [[0, 1, 0]], "stock": [[[1, 2], [3, 4]]]}
    assert extend.Task(make("gymnax/Catch-bsuite")).entries(np.zeros((2, 10, 5)))["observation"].shape == (2, 10, 5)
