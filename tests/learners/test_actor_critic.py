import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import tiny
from probes import Bandit, Corridor, Dial

import worldmodel
from environments import Box
from environments.task import Task
from worldmodel import InputError
from worldmodel.config.options.learners import ActorCriticOptions
from worldmodel.learners.actor_critic import NormalPolicy, Targets, replay_returns
from worldmodel.learners.contract import Experience
from worldmodel.models.rollouts import Rollout
from worldmodel.replay.ring import Transition

KEY = jax.random.key(0)
ROLLOUT = Rollout(
    features=jnp.eye(6)[:5, None],
    actions=jnp.array([[0], [1], [1], [0]]),
    rewards=jnp.array([[1.0], [0], [2], [5]]),
    continuations=jnp.array([[1], [0.5], [0], [1]]),
)
REAL = Transition(None, None, jnp.array([[2.0]]), jnp.eye(6)[None, 5:], *jnp.zeros((2, 1, 1), bool))
VALUES, RETURNS, WEIGHTS = np.array([[0.5, 1, 2, 3], [1.828, 0.9, 2, 8.6], [1, 0.9, 0.405, 0]])


def table(values):
    """With no hidden layer and one-hot features, a network is its weights."""
    weights = jnp.array(values, jnp.float32).reshape(6, -1)
    return {"linear": {"w": weights, "b": jnp.zeros(weights.shape[1])}}


PARAMS = {"actor": table([[1, 0], [0, 0], [0, 2], [3, 0], [0, 0], [0, 0]]), "critic": table([*VALUES, 4, 10])}


def learner_of(env=Corridor, **changes):
    example = {"gamma": 0.9, "return_lambda": 0.8, "entropy_weight": 0.1, "unimix": 0, "optimiser": {"weight_decay": 0}}
    options = ActorCriticOptions.model_validate(
        example | {"network": {"hidden_layers": 0}, "critic_head": {}} | changes
    )
    return options.build(Task(env())), options.traced()


def test_actor_worked_example():
    learner, hyper = learner_of()
    targets = Targets(*(jnp.array(x)[:, None] for x in (RETURNS, VALUES, WEIGHTS)))
    (loss, _), gradient = jax.value_and_grad(learner.actor_loss, has_aux=True)(
        PARAMS["actor"], hyper, ROLLOUT, targets, 2
    )
    assert (loss, gradient["linear"]["w"][0, 0]) == pytest.approx((0.0103536, -0.039729), abs=1e-6)


def test_continuous_policy_worked_example():
    policy, output = NormalPolicy(Box(0, 4, (1,))), jnp.array([[0.5, 0]])
    np.testing.assert_allclose(np.ravel(policy.mean_and_std(output)), [0.462117, 0.892717], 1e-5)
    assert policy.log_probability(output, jnp.array([[2 + 2 * 1.3]])).item() == pytest.approx(-1.245915, 1e-5)
    assert policy.entropy(output).item() == pytest.approx(1.305453, 1e-5)
    samples = policy.sample(KEY, jnp.repeat(output, 50_000, 0))
    assert (samples.mean(), samples.std()) == pytest.approx((2 + 2 * 0.462117, 2 * 0.892717), abs=0.03)


def test_replay_returns_worked_example():
    flags = (jnp.arange(4)[None] == row for row in (2, 1))
    real = Transition(None, None, jnp.array([[1.0, 2, 3, 4]]), None, *flags)
    hyper = {"gamma": 0.9, "return_lambda": 0.8}
    found = replay_returns(real, jnp.array([10.0, 20, 30, 40]), jnp.array([5.0, 6, 7, 8]), hyper)
    np.testing.assert_allclose(found, [16.48, 20, 3, 40], 1e-5)
    twice = jax.tree.map(lambda x: jnp.concatenate([x, x]), (real, jnp.arange(10.0, 50, 10), jnp.arange(5.0, 9)))
    np.testing.assert_allclose(replay_returns(*twice, hyper), [16.48, 20, 3, 40] * 2, 1e-5)


@pytest.mark.parametrize(
    ("options", "returns", "weights", "replayed"),
    [
        ({}, RETURNS, WEIGHTS, 2 + 0.9 * 10),
        ({"weighting": False}, RETURNS, 1, 2 + 0.9 * 10),
        ({"slow_target": True}, [1 + 0.72 * 0.72, 0.72, 2, 5], WEIGHTS, 2),
    ],
)
def test_the_critics_loss_and_that_its_targets_are_constants(options, returns, weights, replayed):
    learner, hyper = learner_of(slow_weight=2, replay_weight=0.5, **options)
    loss, gradient = jax.value_and_grad(lambda p: learner.critic_loss(p, table([0] * 6), hyper, ROLLOUT, REAL)[0])(
        PARAMS["critic"]
    )
    imagined = np.mean(weights * ((VALUES - returns) ** 2 / 2 + 2 * VALUES**2 / 2))
    assert loss == pytest.approx(imagined + 0.5 * ((0.5 - replayed) ** 2 / 2 + 2 * 0.5**2 / 2), 1e-5)
    expected = weights * (VALUES - returns + 2 * VALUES) / 4 + [0.5 * (0.5 - replayed + 2 * 0.5), 0, 0, 0]
    np.testing.assert_allclose(gradient["linear"]["w"][:, 0], [*expected, 0, 0], atol=1e-5)


@pytest.mark.parametrize("return_norm", [True, False])
def test_an_update_tracks_the_returns_before_using_them_and_moves_the_slow_critic_every_period(return_norm):
    learner, hyper = learner_of(tau=0.25, target_period=2, critic_lr=0.1, actor_lr=0, return_norm=return_norm)
    state = learner.init(KEY, jnp.eye(6))[1]._replace(slow_critic=table([0] * 6), return_range=jnp.array([0.0, 10]))
    update = jax.jit(
        lambda updates: learner.update(PARAMS, state, hyper, Experience(ROLLOUT, REAL, REAL, None), updates, KEY)
    )
    params, after, metrics = update(0)
    spread = 0.99 * 10 + 0.01 * np.diff(np.percentile(RETURNS, [5, 95])).item()
    assert metrics["return_scale"] == pytest.approx(spread if return_norm else 1, 1e-5)
    assert not after.slow_critic["linear"]["w"].any()
    np.testing.assert_array_equal(params["actor"]["linear"]["w"], PARAMS["actor"]["linear"]["w"])
    params, after, _ = update(1)
    assert params["critic"]["linear"]["w"][0, 0] == pytest.approx(0.6, 1e-4)
    np.testing.assert_allclose(after.slow_critic["linear"]["w"], 0.25 * params["critic"]["linear"]["w"], 1e-6)


@pytest.mark.parametrize(
    ("options", "explore", "expected"),
    [
        ({}, False, 0.8808),
        ({"unimix": 0.5}, True, 0.6904),
        ({"eval_greedy": True}, True, 0.8808),
        ({"eval_greedy": True}, False, 1),
    ],
)
def test_how_often_the_better_action_is_taken(options, explore, expected):
    learner, hyper = learner_of(**options)
    actions = learner.act(PARAMS, hyper, jnp.repeat(jnp.eye(6)[2:3], 20_000, 0), KEY, explore)
    assert actions.mean() == pytest.approx(expected, abs=0.01 * (expected < 1))


def test_unimix_is_refused_on_continuous_actions():
    with pytest.raises(InputError, match="unimix: has no effect"):
        learner_of(Dial, unimix=0.1)


@pytest.mark.parametrize(("env", "best", "value"), [(Bandit, 1, 1), (Dial, 3, 0), (Corridor, None, 0.5)])
def test_it_finds_the_best_action_and_its_value(env, best, value):
    learner = {"kind": "actor_critic", "gamma": 0.5, "actor_lr": 0.003, "critic_lr": 0.02, "eval_greedy": True}
    learner |= {"critic_head": {"bins": 11, "limit": 3}, "tau": 0.2}
    config = tiny(
        "perfect", agent={"learner": learner, "horizon": 2, "batch_size": 32}, steps=800, eval__every=800, num_seeds=1
    )
    policies = []
    worldmodel.train(config, env=env(), on_eval=lambda *args: policies.append(args[2]), progress=False)
    policy, obs = policies[-1], env().reset(KEY)[1]
    if best is not None:
        assert policy(obs).item() == pytest.approx(best, abs=0.15)
    assert policy.setup.agent.learner.value(policy.params["learner"], 1.0 * obs) == pytest.approx(value, abs=0.12)
