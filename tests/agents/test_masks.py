"""Masks in acting, warm-up, targets, imagination and search."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NETWORK, agent_of, tiny

import worldmodel
from environments import Box, Discrete, MultiBinary, Step
from worldmodel.migrations.spaces import FIRST_SPACES
from worldmodel.models.contract import TimeStep
from worldmodel.models.rollouts import Rollout
from worldmodel.replay.ring import Transition, blank_rows

KEY = jax.random.key(0)
MASKS = jnp.array([[False, True, True, False], [True, False, False, True]])  # by parity


class Alternating:
    """Each parity allows two of four actions. An illegal one, were it taken, would pay the most."""

    action_space = Discrete(4)
    time_limit = 6

    def __init__(self, source="step"):
        self.source = source
        self.observation_space = {"parity": Box(0, 1, ())} | (
            {"action_mask": MultiBinary(4)} if source == "obs" else {}
        )

    def reset(self, key):
        return 0, self._obs(0), *([MASKS[0]] if self.source == "step" else [])

    def step(self, key, parity, action):
        step = Step(1 - parity, self._obs(1 - parity), jnp.where(MASKS[parity, action], action / 4, 100.0), False)
        return step._replace(action_mask=MASKS[1 - parity]) if self.source == "step" else step

    def _obs(self, parity):
        return {"parity": 1.0 * parity, "action_mask": MASKS[parity]}


class ByMethod(Alternating):
    def __init__(self):
        super().__init__("method")

    def action_masks(self, parity):
        return MASKS[parity]


@pytest.mark.parametrize("env", [Alternating("step"), Alternating("obs"), ByMethod()])
def test_random_play_is_uniform_over_the_legal_actions(env):
    data = worldmodel.collect(tiny(env={"name": env}), 400, random=True)
    np.testing.assert_allclose(np.bincount(data["actions"]) / 400, 0.25, atol=0.07)
    np.testing.assert_array_equal(data["action_masks"], MASKS[np.arange(400) % 2])
    assert data["rewards"].max() == 0.75


def with_outputs(params, outputs):
    """A network of one hidden layer that gives these, whatever it is shown."""
    return jax.tree.map(lambda x: jnp.float32(outputs) if x.shape == (len(outputs),) else 0 * x, params)


@pytest.mark.parametrize("double", [False, True])
def test_targets_values_and_exploration_leave_out_illegal_actions(double):
    options = {"double": double, "gamma": 0.5, "exploration": "epsilon_greedy", "epsilon": 0.5}
    agent, state = agent_of(tiny(env={"name": Alternating}, agent__learner=options))
    learner, hyper, obs = agent.learner, state.hyper["learner"], jnp.zeros((1, 1))
    params = with_outputs(state.params["learner"], [9, 2, 4, 7])
    row = Transition(obs, jnp.array([3]), jnp.ones(1), obs, jnp.zeros(1, bool), jnp.zeros(1, bool))
    row = row._replace(action_mask=MASKS[1:], next_action_mask=MASKS[:1])
    assert learner.loss(params, params, hyper, Rollout.of(row))[0] == (7 - (1 + 0.5 * 4)) ** 2
    assert learner.value(params, obs, MASKS[:1]).tolist() == [4]
    np.testing.assert_allclose(jnp.exp(learner.logits(params, hyper, obs, MASKS[:1])), [[0, 0.25, 0.75, 0]], atol=1e-6)


def test_an_actor_spreads_its_chances_over_the_legal_actions_alone():
    learner = {"kind": "actor_critic", "unimix": 0.4, "network": NETWORK}
    agent, state = agent_of(tiny("perfect", {"name": Alternating}, agent__learner=learner))
    params = with_outputs(state.params["learner"], [50, np.log(3), 0, 50])
    chances = jax.nn.softmax(agent.learner.logits(params, {}, jnp.zeros((1, 1)), MASKS[:1]))
    np.testing.assert_allclose(chances, np.array([[0, 0.6 * 0.75 + 0.1, 0.6 * 0.25 + 0.1, 0]]) / 0.8, atol=1e-6)


def test_search_expands_no_illegal_action(monkeypatch):
    planner = {"kind": "mcts", "simulations": 12}
    agent, state = agent_of(tiny("perfect", {"name": Alternating, "source": "obs"}, agent__planner=planner))
    tried, step = [], agent.model.step

    def spy(params, node, action, key):
        jax.debug.callback(lambda *pair: tried.append(tuple(int(x[0]) for x in pair)), node.task.simulator, action)
        return step(params, node, action, key)

    monkeypatch.setattr(agent.model, "step", spy)
    simulator, obs = agent.task.batch(1).reset(KEY)
    timestep = TimeStep.at_start(obs, agent.task.action_space, MASKS[:1])._replace(extras=simulator)
    jax.block_until_ready(jax.jit(agent.act, static_argnums=4)(state, agent.initial_carry(1), timestep, KEY, True))
    assert {(0, 1), (0, 2)} < set(tried) <= {(0, 1), (0, 2), (1, 0), (1, 3)}


@pytest.mark.thorough
def test_a_recurrent_model_and_an_actor_train_under_masks():
    config = tiny("rssm", {"name": Alternating}, agent__learner={"kind": "actor_critic"}, num_seeds=1)
    metrics = worldmodel.train(config, progress=False)["metrics"]
    assert (metrics["replay_highest_reward"][-1], 0 < metrics["mask_loss"][-1] < metrics["mask_loss"][1]) == (
        0.75,
        True,
    )


def test_a_mask_that_is_not_observed_is_learned_for_imagination():
    loop = {"random_steps": 50, "random_hold": 3, "bursts": {"share": 0.5}}
    config = tiny(
        "observation",
        {"name": Alternating},
        num_seeds=1,
        steps=900,
        eval__every=300,
        loop=loop,
        agent__model__lr=0.01,
    )
    metrics = worldmodel.train(config, "run", progress=False)["metrics"]
    assert (metrics["replay_highest_reward"][-1], metrics["mask_error"][-1] < 0.02) == (0.75, True)
    policy = worldmodel.load_policy("run", env=Alternating)
    assert set(policy(np.zeros((50, 1)), explore=True, action_mask=np.tile([1, 0, 0, 0], (50, 1))).tolist()) == {0}
    with pytest.raises(worldmodel.InputError, match="may act illegally"):
        policy([0.0])
    agent, rows = policy.setup.agent, blank_rows(policy.setup.task, 64, 1)
    rollout = agent.imagine(policy.state(), rows, KEY, KEY).rollout
    np.testing.assert_array_equal(rollout.action_masks[0], np.tile(MASKS[0], (64, 1)))
    assert jnp.take_along_axis(rollout.action_masks[:-1], rollout.actions[..., None], axis=2).all()


@pytest.mark.thorough
def test_a_dataset_brings_its_masks_with_or_without_an_environment():
    config = tiny(
        "observation", {"name": Alternating}, num_seeds=1, steps=0, offline_updates=4, loop__learning_starts=0
    )
    worldmodel.collect(config | {"steps": 20, "offline_updates": 0}, 24, "data.npz", random=True)
    config |= {"dataset": {"path": "data.npz"}}
    for folder, env in (("with", config["env"]), ("without", None)):
        assert worldmodel.train(config | {"env": env}, folder, progress=False)["metrics"]["mask_loss"][-1] > 0
    assert worldmodel.load_policy("without")({"parity": 0}, action_mask=[0, 0, 1, 0]) == 2


def test_the_first_releases_reading_has_no_masks_and_is_another_experiment():
    config = tiny(env={"name": Alternating}, num_seeds=1, loop__random_steps=60)
    metrics = worldmodel.train(config | {"migrated": FIRST_SPACES}, "run", progress=False)["metrics"]
    assert metrics["replay_highest_reward"][-1] == 100
    resumed = worldmodel.train(config | {"steps": 80}, "run", resume=True)
    assert (resumed["config"]["migrated"], resumed["metrics"]["replay_highest_reward"][-1]) == (FIRST_SPACES, 100)
    with pytest.raises(worldmodel.InputError, match=r"migrated was 'spaces of .* and is now None"):
        worldmodel.train(config | {"steps": 90, "migrated": None}, "run", resume=True)
