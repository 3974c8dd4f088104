from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import agent_of, play, tiny

from environments import Box, Discrete, Step
from worldmodel.models.ensemble import FIRST_DISAGREEMENT, LEAST_USUAL, SMALLEST_STD, STD_WEIGHT
from worldmodel.models.rollouts import TRUSTED, Rollout
from worldmodel.models.statistics import STATISTICS

KEY = jax.random.key(0)


class Tank:
    """A level moves by its action, ± 1, with noise of 0.5. Of three lamps, a random one of the first two is lit."""

    observation_space = Box(-1e6, 1e6, (4,))
    action_space = Discrete(2)
    one_hot_places = (slice(1, 4),)
    time_limit = 5

    def reset(self, key):
        return 0.0, jnp.array([0.0, 0, 0, 1])

    def step(self, key, state, action):
        level = state + 2 * action - 1 + 0.5 * jax.random.normal(key)
        lamp = jax.random.bernoulli(jax.random.fold_in(key, 1), 0.25).astype(int)
        return Step(level, jnp.append(level, jax.nn.one_hot(lamp, 3)), 10.0 * action, False)


@cache
def fresh(kind="ensemble"):
    options = {} if kind == "ensemble" else {"normalize_data": True}
    agent, state = agent_of(tiny(kind, {"name": Tank}, agent__model=options))
    return agent.model, state.params["model"], state.hyper["model"], jax.tree.map(jnp.asarray, play(agent.task, 512))


def trained(model, params, hyper, rows):
    params, adam = model.on_rows(params, rows), optax.adam(0.02)
    statistics = {STATISTICS: params.pop(STATISTICS)}

    def step(number, now):
        key = jax.random.fold_in(KEY, number)
        gradients = jax.grad(lambda weights: model.loss(weights | statistics, hyper, rows, key)[0])(now[0])
        change, state = adam.update(gradients, now[1])
        return optax.apply_updates(now[0], change), state

    return jax.lax.fori_loop(0, 250, step, (params, adam.init(params)))[0] | statistics


@cache
def fitted():
    model, params, hyper, rows = fresh()
    return model, trained(model, params, hyper, rows), hyper, rows


def with_outputs(params, *outputs):
    """Each member gives these numbers, whatever it is asked."""
    members = {}
    for (name, member), output in zip(params["members"].items(), outputs, strict=True):
        members[name] = jax.tree.map(jnp.zeros_like, member)
        members[name]["linear_1"]["b"] = jnp.array(output, jnp.float32)
    return params | {"members": members}


def with_options(**options):
    """The model, parameters that have seen the rows, its traced options, and the rows."""
    agent, state = agent_of(tiny("ensemble", {"name": Tank}, agent__model=options))
    rows = fresh()[3]
    return agent.model, agent.model.on_rows(state.params["model"], rows), state.hyper["model"] | {"noise": 0.0}, rows


@pytest.mark.parametrize("margin", [0, 0.25])
def test_a_rollout_passes_the_range_that_was_seen_only_by_the_margin(margin):
    model, params, hyper, rows = with_options(margin=margin)
    low, high = (params[STATISTICS]["obs"][name][0] for name in ("low", "high"))
    params = with_outputs(params, [1e3] + [0] * 7, [1e3] + [0] * 7)
    reached = model.imagine_step(params, hyper, rows.obs[:50], rows.action[:50], KEY).state
    np.testing.assert_allclose(reached[:, 0], high + margin * (high - low), rtol=1e-6)
    assert set(np.unique(reached[:, 1:])) == {0, 1}


@pytest.mark.parametrize(("average", "changes"), [(False, [-1, 2]), (True, [0.5])])
def test_a_step_is_one_members_or_their_mean(average, changes):
    model, params, hyper, rows = with_options(average=average)
    params, change = with_outputs(params, [-1] + [0] * 7, [2] + [0] * 7), params[STATISTICS]["change"]
    level = model.imagine_step(params, hyper, 0 * rows.obs[:50], rows.action[:50], KEY).state[:, 0]
    np.testing.assert_allclose((np.unique(level) - change["mean"][0]) / change["variance"][0] ** 0.5, changes, 1e-4)


def test_a_members_linear_part_adds_to_its_mean():
    model, params, _, rows = with_options(linear=True)
    params = with_outputs(params, [1] + [0] * 7, [1] + [0] * 7)
    params["linear"]["1"]["linear"]["w"] = jnp.zeros((6, 4)).at[5, 0].set(3)  # from the second action to the level
    assert model.predict(params, rows.obs[:2], jnp.array([0, 1])).mean[..., 0].tolist() == [[1, 1], [1, 4]]


def test_the_scales_of_observations_settle_after_scale_rows():
    for scale_rows, moves in (512, False), (513, True):
        model, params, _, rows = with_options(scale_rows=scale_rows)
        later = model.on_rows(params, rows._replace(obs=rows.obs + 1))
        assert (later[STATISTICS]["obs"]["mean"][0] != params[STATISTICS]["obs"]["mean"][0]) == moves


@pytest.mark.parametrize(("scale_rows", "seen"), [(None, 10), (512, 3 * np.arcsinh(10))])
def test_a_far_observation_is_clipped_or_with_scale_rows_squashed(scale_rows, seen):
    model, params, _, _ = with_options(scale_rows=scale_rows)
    scale = params[STATISTICS]["obs"]
    far = scale["mean"] + 30 * scale["variance"] ** 0.5
    assert model.scaled_obs(params, far[None])[0, 0] == pytest.approx(seen, rel=1e-4)


def test_a_surprise_pulls_on_a_small_deviation_by_its_square_and_not_its_cube():
    model, params, hyper, rows = with_options()

    def pull(raw):
        outputs = [0] * 4 + [raw] + [0] * 3
        return jax.grad(lambda x: model.loss(x, hyper, rows, KEY)[0])(with_outputs(params, outputs, outputs))

    std = SMALLEST_STD + np.log1p(np.exp(-3))
    expected = STD_WEIGHT * (1 - 1 / std**2) / (1 + np.exp(3))  # the changes have a mean square of 1
    assert pull(-3)["members"]["0"]["linear_1"]["b"][4] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("terminates", "bonus_steps", "factor"), [(False, 512, 1), (True, 512, 5), (True, 2048, 2)])
def test_shocks_hit_a_tenth_of_steps_once_an_episode_has_terminated(terminates, bonus_steps, factor):
    def noise(**options):
        agent, state = agent_of(tiny("ensemble", {"name": Tank}, agent__model=options | {"margin": 9}))
        rows = fresh()[3]._replace(terminated=jnp.zeros(512, bool).at[7].set(terminates))
        params = agent.model.on_rows(state.params["model"], rows)
        params, hyper = with_outputs(params, [0] * 8, [0] * 8), state.hyper["model"] | {"bonus_steps": bonus_steps}
        level = agent.model.imagine_step(params, hyper, jnp.zeros((4000, 4)), jnp.ones(4000, int), KEY).state[:, 0]
        return level - params[STATISTICS]["change"]["mean"][0]

    usual, shocked = noise(), noise(shocks=5)
    is_hit = ~np.isclose(shocked, usual, atol=1e-5)
    assert is_hit.mean() == pytest.approx(0.1 * terminates, abs=0.015)
    np.testing.assert_allclose(shocked[is_hit], factor * usual[is_hit], atol=1e-4)


def test_a_final_reward_is_paid_as_often_as_the_episode_ends():
    """Steps cost 1, and one in 16, which nothing foretells, ends the episode and pays 100."""
    options = {"final_reward": True, "reward_head": {"loss": "mse"}}
    agent, state = agent_of(tiny("ensemble", {"name": Tank}, agent__model=options))
    ends = jnp.arange(512) % 16 == 0
    rows = jax.tree.map(lambda x: jnp.repeat(x[:32], 16, axis=0), fresh()[3])
    rows = rows._replace(reward=jnp.where(ends, 100.0, -1.0), terminated=ends)
    params = trained(agent.model, state.params["model"], state.hyper["model"], rows)

    def outcomes(shift):
        """As if the continuation head were wrong by this much of a logit."""
        head = jax.tree.map(jnp.copy, params["continuation"])
        head["linear_1"]["b"] += shift
        return agent.model.outcomes(params | {"continuation": head}, rows.obs, rows.action, rows.next_obs)

    for shift, reward, continuation in (0, 100 / 16 - 15 / 16, 15 / 16), (30, -1, 1), (-30, 100, 0):
        assert [x.mean() for x in outcomes(shift)] == pytest.approx([reward, continuation], abs=0.05, rel=0.02)


def test_it_learns_means_noise_chances_and_rewards():
    model, params, hyper, _ = fitted()
    obs, action = jnp.tile(jnp.array([[0.0, 1, 0, 0]]), (4000, 1)), jnp.ones(4000, int)
    step = jax.jit(model.imagine_step)(params, hyper, obs, action, KEY)
    level, lamps = step.state[:, 0], step.state[:, 1:]
    assert (level.mean(), level.std()) == pytest.approx((1, 0.5), abs=0.15)
    assert set(np.unique(lamps)) == {0, 1} and (lamps.sum(axis=1) == 1).all()
    np.testing.assert_allclose(lamps.mean(axis=0), [0.75, 0.25, 0], atol=0.1)
    assert step.reward.mean() == pytest.approx(10, abs=0.2) and step.continuation.min() > 0.99


def test_entries_of_integer_boxes_are_imagined_whole():
    parts = {"count": Box(0, 9, (), np.int32), "level": Box(0, 9, ())}

    class Counted:
        observation_space, action_space, time_limit = parts, Discrete(2), 5

        def reset(self, key):
            count = jax.random.randint(key, (), 0, 10)
            return 0, {"count": count, "level": count.astype(float)}

        def step(self, key, state, action):
            return Step(*self.reset(key), 0.0, False)

    agent, state = agent_of(tiny("ensemble", {"name": Counted}))
    rows = jax.tree.map(jnp.asarray, play(agent.task, 64))
    params = agent.model.on_rows(state.params["model"], rows)
    count, level = agent.model.imagine_step(params, state.hyper["model"], rows.obs, rows.action, KEY).state.T
    assert set(count.tolist()) <= set(range(10)) and len(set(count.tolist())) > 3 and (level % 1).any()


def test_what_is_too_unlikely_is_never_imagined():
    class Lamps(Tank):
        one_hot_places = ()

    model, params, hyper, rows = fresh()
    lamps = agent_of(tiny("ensemble", {"name": Lamps}, agent__model__least_chance=0.05))[0].model
    params = with_outputs(model.on_rows(params, rows), *[[0, -3.5, 0, 0, 0, -1, 0, 0]] * 2)  # lit in 3% of steps
    obs, action = jnp.zeros((1000, 4)), jnp.zeros(1000, int)
    assert not lamps.imagine_step(params, hyper, obs, action, KEY).state[:, 1].any()
    assert model.imagine_step(params, hyper, obs, action, KEY).state[:, 1].any()


def test_members_disagree_far_from_the_data():
    model, params, _, rows = fitted()
    near, far = (
        model.member_disagreement(params, rows.obs.at[:, 0].add(shift), rows.action).mean() for shift in (0, 50)
    )
    assert near == pytest.approx(1, abs=0.3) and far > 5


@pytest.mark.parametrize(
    ("gap", "shaping", "trusted"), [(0.5, -0.5 * 0.5, 0.9999), (5, 0.5 * 4 - 3 * 4, 0.5), (10, -22.5, 1 / 17)]
)
def test_disagreement_gives_a_fading_bonus_a_penalty_and_trust(gap, shaping, trusted):
    model, params, hyper, rows = fresh()
    # One entry in four differs, so the spread is half the members' deviation in it.
    deviation = 2 * gap * (FIRST_DISAGREEMENT + LEAST_USUAL)
    params = with_outputs(model.on_rows(params, rows), [deviation] + [0] * 7, [-deviation] + [0] * 7)
    shaped = hyper | {"bonus": 1.0, "bonus_steps": 1024.0, "penalty": 3.0}  # half of those steps have been taken
    plain, step = (model.imagine_step(params, x, rows.obs[:1], rows.action[:1], KEY) for x in (hyper, shaped))
    assert (step.extras["disagreement"][0], step.extras[TRUSTED][0]) == pytest.approx((gap, trusted), rel=1e-4)
    assert (step.reward - plain.reward)[0] == pytest.approx(shaping * float(jnp.mean(rows.reward**2)) ** 0.5, rel=1e-4)


def test_a_doubt_lowers_the_weight_of_its_step_and_of_all_after_it():
    rollout = Rollout(*[None] * 4, extras={TRUSTED: jnp.array([[1.0], [0.5], [1], [0], [1]])})
    assert rollout.weighted(jnp.full((5, 1), 0.5)).ravel().tolist() == [0.5, 0.25, 0.25, 0, 0]
    assert rollout.lambdas(0.5).ravel().tolist()[:3] == [0.25, 0.5, 0]


def test_a_flag_that_is_very_sure_leaves_the_gradients_finite():
    model, params, hyper, rows = fresh()
    params = with_outputs(model.on_rows(params, rows), *[[0] * 5 + [500] * 3] * 2)
    gradients = jax.jit(jax.grad(lambda params: model.loss(params, hyper, rows, KEY)[0]))(params)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients["members"]))


@pytest.mark.parametrize("kind", ["ensemble", "observation", "gaussian", "rssm"])
def test_a_model_with_scales_does_the_same_in_other_units(kind):
    model, params, hyper, rows = fresh(kind)
    other = rows._replace(obs=1000 * rows.obs + 500, next_obs=1000 * rows.next_obs + 500, reward=rows.reward / 1000)

    @jax.jit
    def seen(rows):
        scaled, windows = model.on_rows(params, rows), jax.tree.map(lambda x: x[:8].reshape(2, 4, *x.shape[1:]), rows)
        loss, _, observed = model.window_loss(scaled, None, hyper, windows, KEY)
        starts = model.starts(scaled, jax.tree.map(lambda x: x[:, -1], observed), KEY)
        rollout = model.imagine(scaled, starts, jnp.ones((2, 2), int), KEY)
        return loss, model.decode(scaled, rollout.features), rollout.rewards

    (loss, obs, rewards), (other_loss, other_obs, other_rewards) = seen(rows), seen(other)
    assert other_loss == pytest.approx(float(loss), rel=1e-3)
    np.testing.assert_allclose((other_obs - 500) / 1000, obs, atol=1e-3)
    np.testing.assert_allclose(1000 * other_rewards, rewards, atol=1e-2)
