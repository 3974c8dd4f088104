import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import agent_of, tiny
from probes import Dial

from worldmodel.learners.off_policy import n_step_rollout
from worldmodel.models.rollouts import TRUSTED, Rollout
from worldmodel.replay.ring import Transition

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("ending", "rewards", "continuations", "arrivals"),
    [
        (None, [2, 4], [0.5, 0.5], [2, 3]),
        ("terminated", [2, 2], [0, 0], [2, 2]),
        ("truncated", [2, 2], [0.5, 1], [2, 2]),
    ],
)
def test_real_rows_span_n_steps_of_one_episode(ending, rewards, continuations, arrivals):
    places, ends = jnp.arange(3.0).reshape(1, 3, 1), jnp.array([[False, True, False]])
    flags = (ends & (ending == name) for name in ("terminated", "truncated"))
    windows = Transition(places, jnp.zeros((1, 3), int), jnp.array([[1.0, 2, 4]]), places + 1, *flags)
    rollout = n_step_rollout(windows, 2, jnp.float32(0.5))
    assert (rollout.rewards[0].tolist(), rollout.continuations[0].tolist()) == (rewards, continuations)
    assert rollout.features[..., 0].tolist() == [[0, 1], arrivals]


@pytest.mark.parametrize(
    ("pessimism", "trusted", "targets", "weights"),
    [(0, 1, [2.75, 4], [1, 1]), (1, 1, [2.4375, 3.75], [1, 1]), (0, 0, [2.5, 4], [1, 0])],
)
def test_sacs_targets_worked_example(pessimism, trusted, targets, weights):
    """The critics say 2 and 4 everywhere. With γ = λ = 0.5, rewards 1 and 3.25, and a last continuation of 0.5."""
    options = {"kind": "sac", "gamma": 0.5, "rollout_lambda": 0.5, "pessimism": pessimism}
    agent, state = agent_of(tiny("perfect", {"name": Dial}, agent__learner=options))
    params = state.params["learner"] | {"alpha": {"log": -jnp.inf}}
    target = jax.tree.map(jnp.zeros_like, params["critic"])
    for critic, value in zip(target.values(), (2, 4), strict=True):
        critic["linear_1"]["b"] += value
    steps = jnp.array([[[3.0]], [[9.0]]]), jnp.array([[1.0], [3.25]]), jnp.array([[1.0], [0.5]])
    rollout = Rollout(jnp.ones((3, 1, 1)), *steps, extras={TRUSTED: jnp.array([[1.0], [trusted]])})
    rows = agent.learner.rows_of(params, target, state.hyper["learner"], rollout, KEY)
    np.testing.assert_allclose(rows.targets, targets)
    assert (rows.weights.tolist(), rows.actions.ravel().tolist()) == (weights, [0.5, 1])
