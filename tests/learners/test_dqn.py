import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import agent_of, assert_same_trees, tiny
from probes import Corridor

from worldmodel.learners.contract import Experience
from worldmodel.models.rollouts import Rollout

KEY = jax.random.key(0)
ROLLOUT = Rollout(
    features=jnp.eye(4)[:, None],
    actions=jnp.zeros((3, 1), int),
    rewards=jnp.array([[-1], [-0.5], [0]]),
    continuations=jnp.array([[0.9], [0.5], [0.8]]),
)
EXPERIENCE = Experience(ROLLOUT, None, None, None)


def table(values):
    """With no hidden layer and one-hot features, Q is its weights."""
    return {"q": {"linear": {"w": jnp.array(values, jnp.float32), "b": jnp.zeros(2)}}}


def dqn(model="replay", episodic=None, **options):
    env = {"name": Corridor, "episodic": episodic}
    agent, state = agent_of(tiny(model, env, agent__learner={"network": {"hidden_layers": 0}, **options}))
    return agent.learner, state.hyper["learner"]


@pytest.mark.parametrize("model", ["replay", "categorical"])
@pytest.mark.parametrize(("double", "expected"), [(False, 0.100099), (True, 0.072087)])
def test_loss_worked_example(model, double, expected):
    learner, hyper = dqn(model, double=double)
    # The example's steps are not a chain of consistent values, so each is a rollout with its weight applied here.
    online, target = [[-2, -1], [0, -1], [0.1, 0.2]], [[-1, -1.5], [-0.4, -0.1], [0, 0.3]]
    losses = []
    for t, q in enumerate([-2, -1, -0.2]):
        step = Rollout(jnp.eye(2)[:, None], *(x[t : t + 1] for x in ROLLOUT[1:4]))
        losses.append(learner.loss(table([[q, 9], online[t]]), table([[9, 9], target[t]]), hyper, step)[0])
    assert np.mean(np.array(losses) * [1, 0.9, 0.45]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("ignore:.*episodic_env")
@pytest.mark.parametrize(("episodic", "expected"), [(True, 0.100099), (False, (0.19**2 + 0.455**2 + 0.416**2) / 3)])
def test_steps_are_weighted_by_survival_only_on_episodic_tasks(episodic, expected):
    learner, hyper = dqn(episodic=episodic)
    online, target = table([[-2, 0], [-1, 0], [-0.2, 0], [0, 0]]), table([[9, 9], [-1, -1.5], [-0.4, -0.1], [0, 0.3]])
    assert learner.loss(online, target, hyper, ROLLOUT)[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("mask", "error"), [(None, 0.9 - 0.5 * 3 - 2), ([True, False], 0.9 - 2)])
def test_a_target_loses_a_share_of_the_gap_to_the_best_legal_action(mask, error):
    learner, hyper = dqn(gap_increase=0.5)
    masks = mask and jnp.array([[mask], [[True, True]]])
    step = Rollout(jnp.eye(2)[:, None], jnp.zeros((1, 1), int), jnp.zeros((1, 1)), jnp.ones((1, 1)), action_masks=masks)
    loss, _ = learner.loss(table([[2, 5], [0, 0]]), table([[9, 9], [1, 0]]), hyper, step)
    assert loss == pytest.approx(error**2, rel=1e-5)


def test_the_target_is_copied_every_period():
    learner, hyper = dqn(target_period=3, lr=0.1)
    params, state = learner.init(KEY, jnp.eye(4))
    history = []
    for update in range(7):
        history.append(params)
        params, state, _ = jax.jit(learner.update)(params, state, hyper, EXPERIENCE, update, KEY)
        assert_same_trees(state.target, history[update // 3 * 3])


def test_without_a_target_q_bootstraps_from_itself():
    finals = []
    for options in ({"use_target": False}, {"target_period": 1}):
        learner, hyper = dqn(lr=0.1, **options)
        params, state = learner.init(KEY, jnp.eye(4))
        for update in range(3):
            params, state, _ = jax.jit(learner.update)(params, state, hyper, EXPERIENCE, update, KEY)
        finals.append(params["q"]["linear"]["w"])
    np.testing.assert_allclose(*finals, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "explore", "expected"),
    [
        ({"temperature": 0.5}, True, 0.8808),
        ({"exploration": "epsilon_greedy", "epsilon": 0.4}, True, 0.8),
        ({"exploration": "epsilon_greedy", "epsilon": 0}, True, 1),
        ({"temperature": 100}, False, 1),
    ],
)
def test_how_often_the_better_action_is_taken(options, explore, expected):
    learner, hyper = dqn(**options)
    actions = learner.act(table([[0, 1]]), hyper, jnp.ones((20_000, 1)), KEY, explore)
    assert actions.mean() == pytest.approx(expected, abs=0.01 * (expected < 1))


@pytest.mark.parametrize(("next_action", "first_target"), [(0, 1 + 0.5 * (0.5 * 4 + 0.5 * 5)), (1, 1 + 0.5 * 4)])
def test_a_lambda_return_follows_the_rollout_while_it_is_greedy(next_action, first_target):
    learner, hyper = dqn(gamma=0.5, rollout_lambda=0.5)
    q, actions = table([[0, 0], [4, 3], [6, 0]]), jnp.array([[0], [next_action]])
    rollout = Rollout(jnp.eye(3)[:, None], actions, jnp.array([[1.0], [2]]), jnp.ones((2, 1)))
    expected = (first_target**2 + (5 - [4, 3][next_action]) ** 2) / 2
    assert learner.loss(q, q, hyper, rollout)[0] == pytest.approx(expected)


def test_the_target_and_the_evaluated_weights_trail_q():
    learner, hyper = dqn(target_period=1, target_tau=0.25, eval_averaging=0.5, lr=0.1)
    params, state = learner.init(KEY, jnp.eye(4))
    weights = []
    for update in (1000, 1001):
        weights.append(params["q"]["linear"]["w"])
        params, state, _ = jax.jit(learner.update)(params, state, hyper, EXPERIENCE, update, KEY)
    (first, second), last = weights, params["q"]["linear"]["w"]
    np.testing.assert_allclose(state.target["q"]["linear"]["w"], 0.75 * first + 0.25 * second, atol=1e-6)
    np.testing.assert_allclose(params["averaged"]["linear"]["w"], (first + second) / 4 + last / 2, atol=1e-6)

    params |= {"q": table([[0, 1]])["q"], "averaged": table([[1, 0]])["q"]}
    assert learner.act(params, hyper, jnp.ones((1, 1)), KEY, False) == 0
