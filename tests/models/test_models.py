import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import agent_of, tiny
from probes import Corridor, Counter, Drift

from environments.batch import TaskBatch
from worldmodel.config.loading.plan import make_plan
from worldmodel.config.options.agents import LatentModelOptions
from worldmodel.loop.build import build
from worldmodel.models.latent_variables import make_latents
from worldmodel.networks.one_hot import dense
from worldmodel.replay.replay import Batches
from worldmodel.replay.ring import Transition

KEY = jax.random.key(0)
LATENTS = ["categorical", "gaussian", "tanh_gaussian"]


def model_of(kind, env=Corridor, **options):
    agent, state = agent_of(tiny(kind, {"name": env}, agent__model=options))
    return agent.model, state.params["model"], state.hyper["model"]


def row(next_obs=(0, 1, 0), terminated=False, truncated=False):
    obs, next_obs = jnp.array([[1, 0, 0]], bool), jnp.array([next_obs], bool)
    return Transition(obs, jnp.array([1]), jnp.array([2.0]), next_obs, jnp.array([terminated]), jnp.array([truncated]))


def constant(network, bias):
    """Parameters of a network that always gives `bias`."""
    zeros = jax.tree.map(jnp.zeros_like, network)
    return zeros | {"linear_1": zeros["linear_1"] | {"b": zeros["linear_1"]["b"] + jnp.asarray(bias)}}


def test_categorical_kl_worked_example():
    model, params, hyper = model_of("categorical", num_latents=2, num_classes=3)

    def kl_loss(posterior, prior):
        model._both_posteriors, model._prior = (
            lambda *_: (jnp.zeros((1, 2, 3)), posterior[None]),
            lambda *_: prior[None],
        )
        return model.loss(params, hyper, row(), KEY)[1]["kl_loss"]

    posterior, prior = jnp.array([[1.0, 0, -1], [0, 0, 2]]), jnp.array([[0.0, 0, 0], [1, 0, 0]])
    kl, (on_posterior, on_prior) = jax.jit(jax.value_and_grad(kl_loss, (0, 1)))(posterior, prior)
    assert kl == pytest.approx(1.045582, rel=1e-5)
    np.testing.assert_allclose(on_prior, [[-0.265526, 0.070884, 0.194642], [0.375688, 0.084348, -0.460036]], atol=1e-6)
    np.testing.assert_allclose(
        on_posterior, [[0.056517, -0.028154, -0.028363], [-0.05256, -0.031259, 0.08382]], atol=1e-6
    )


def test_the_latent_loss_is_the_weighted_sum_of_its_terms():
    weights = {"obs_weight": 2, "reward_weight": 3, "continuation_weight": 5, "entropy_weight": 7}
    model, params, hyper = model_of("categorical", num_latents=2, num_classes=3, **weights)
    biases = {
        "encoder": [1, 0, -1, 0, 0, 2],
        "prior": [0, 0, 0, 1, 0, 0],
        "decoder": 0,
        "reward": 0.5,
        "continuation": 1,
    }
    loss, terms = model.loss({name: constant(params[name], b) for name, b in biases.items()}, hyper, row(), KEY)
    expected = {
        "obs_loss": 3 * np.log(2),
        "reward_loss": 0.5 * 1.5**2,
        "continuation_loss": 0.313262,
        "kl_loss": 1.045582,
        "entropy_loss": 0.266217 + 0.433040,
    }
    assert jax.tree.map(float, terms) == pytest.approx(expected, rel=1e-5)
    assert loss == pytest.approx(np.dot([2, 3, 5, 1, 7], list(expected.values())), rel=1e-5)


@pytest.mark.parametrize("kind", [*LATENTS, "observation"])
def test_a_terminal_rows_loss_can_ignore_the_next_observation_but_a_truncated_rows_does_not(kind):
    model, params, hyper = model_of(kind, **({} if kind == "observation" else {"terminal_mask": "kl"}))
    loss = jax.jit(lambda rows: model.loss(params, hyper, rows, KEY)[0])
    assert loss(row((0, 1, 0), terminated=True)) == loss(row((1, 1, 1), terminated=True))
    assert loss(row((0, 1, 0), truncated=True)) != loss(row((1, 1, 1), truncated=True))
    assert loss(row(truncated=True)) == loss(row())


@pytest.mark.parametrize(
    ("kind", "options", "masked"),
    [*((kind, {}, "obs_loss") for kind in LATENTS), ("categorical", {"terminal_mask": "kl"}, "kl_loss")],
)
def test_every_head_reaches_the_encoder_and_a_terminal_row_skips_one_loss(kind, options, masked):
    model, params, hyper = model_of(kind, **options)
    terms_by_part = jax.jit(jax.jacrev(lambda p, rows: model.loss(p, hyper, rows, KEY)[1]))

    def trained(rows):
        gradients = terms_by_part(params, rows)
        return {term: {p for p in params if any(map(np.any, jax.tree.leaves(g[p])))} for term, g in gradients.items()}

    expected = {
        "obs_loss": {"encoder", "decoder"},
        "reward_loss": {"encoder", "reward"},
        "continuation_loss": {"encoder", "continuation"},
        "kl_loss": {"encoder", "prior"},
        "entropy_loss": {"encoder"},
    }
    assert trained(row()) == expected
    assert trained(row(terminated=True)) == expected | {masked: set()}


@pytest.mark.parametrize(("std_act", "at_zero"), [("softplus", np.log(2)), ("sigmoid", 0.5), ("sigmoid2", 1)])
def test_min_std_is_added_to_the_posterior_only(std_act, at_zero):
    latents = make_latents(LatentModelOptions(latent="gaussian", num_latents=2, min_std=0.1, std_act=std_act))
    output = jnp.array([3.0, 4, 0, -1000])
    np.testing.assert_allclose(latents.prior(output).std, [at_zero, 1e-6], rtol=1e-5)
    np.testing.assert_allclose(latents.posterior(output).std, [at_zero + 0.1, 0.100001], rtol=1e-5)


def test_tanh_gaussian_squashes_the_gaussian_sample():
    plain, squashed = (make_latents(LatentModelOptions(latent=kind, num_latents=2)) for kind in LATENTS[1:])
    distribution = plain.prior(jnp.array([3.0, -4, 0, 0]))
    np.testing.assert_allclose(squashed.sample(KEY, distribution), jnp.tanh(plain.sample(KEY, distribution)))


@pytest.mark.parametrize(("learned", "std"), [(False, 1), (True, np.log(2))])
def test_the_gaussian_decoder(learned, std):
    model, params, hyper = model_of("gaussian", obs_loss="gaussian", learn_obs_std=learned)
    _, terms = model.loss(params | {"decoder": constant(params["decoder"], 0)}, hyper, row(), KEY)
    assert terms["obs_loss"] == pytest.approx(0.5 / std**2 + 3 * np.log(std * np.sqrt(2 * np.pi)), rel=1e-5)


@pytest.mark.parametrize(("next_obs", "expected"), [("sample", 0.269), (None, 0.269), ("mode", 0)])
def test_how_often_a_logit_of_minus_one_gives_a_one(next_obs, expected):
    model, params, _ = model_of("observation", next_obs=next_obs)
    params = params | {"next_obs": constant(params["next_obs"], -1)}
    drawn = model.step(params, jnp.zeros((20_000, 3)), jnp.zeros(20_000, int), KEY)
    assert drawn.mean() == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(("next_obs", "spread"), [(None, 0), ("sample", 0.001)])
def test_real_observations_are_predicted_as_normalised_changes(next_obs, spread):
    model, params, _ = model_of("observation", Drift, next_obs=next_obs)
    ended = jnp.array([False, False, True])  # a terminal row's change is left out
    changes = Transition(jnp.zeros((3, 1)), None, None, jnp.array([[0.001], [0.003], [50]]), ended, None)
    params = model.on_rows(params, changes) | {"next_obs": constant(params["next_obs"], 1)}
    drawn = model.step(params, jnp.full((5000, 1), 0.5), jnp.zeros(5000, int), KEY)
    assert (drawn.mean(), drawn.std()) == pytest.approx((0.503, spread), abs=5e-5)


def test_the_perfect_model_follows_the_simulator_and_stops_at_its_end():
    model, params, _ = model_of("perfect", Counter(length=3))
    envs = TaskBatch(model.task, 1)
    after_one = envs.step(KEY, envs.reset(KEY)[0], jnp.array([0]))
    rows = Transition(after_one.obs, None, jnp.zeros(1), None, None, None, model.extras(after_one.state))
    rollout = model.rollout(params, model.starts(params, rows, KEY), lambda *_: jnp.array([2]), 4, KEY)
    assert rollout.features[:, 0].tolist() == [[1, 0], [2, 2], [3, 2], [3, 2], [3, 2]]
    assert rollout.rewards[:, 0].tolist() == [2, 3, 0, 0]
    assert rollout.continuations[:, 0].tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("kind", [*LATENTS, "observation"])
def test_heads_run_on_the_whole_rollout_give_what_they_would_step_by_step(kind):
    model, params, _ = model_of(kind)
    starts = model.starts(params, jax.tree.map(lambda x: jnp.repeat(x, 5, 0), row()), KEY)
    rollout = jax.jit(
        lambda: model.rollout(params, starts, lambda key, _: jax.random.randint(key, (5,), 0, 2), 3, KEY)
    )()
    features = dense(rollout.features)
    np.testing.assert_array_equal(features[0], dense(starts))
    for t in range(3):
        inputs = jnp.concatenate([features[t], jax.nn.one_hot(rollout.actions[t], 2)], -1)
        np.testing.assert_allclose(rollout.rewards[t], model.head(params["reward"], inputs)[:, 0], atol=1e-5)
        chance = jax.nn.sigmoid(model.head(params["continuation"], inputs)[:, 0])
        np.testing.assert_allclose(rollout.continuations[t], chance, atol=1e-5)


def test_encoding_both_observations_in_one_batch_gives_the_plain_kl():
    model, params, hyper = model_of("gaussian")
    rows, latents = row(), model.latents
    now, following = (latents.posterior(model.to_latent(params["encoder"], obs)) for obs in (rows.obs, rows.next_obs))
    prior = latents.prior(model.to_latent(params["prior"], latents.sample(KEY, now), jnp.array([[0.0, 1]])))
    assert model.loss(params, hyper, rows, KEY)[1]["kl_loss"] == pytest.approx(
        latents.kl(following, prior).item(), rel=1e-5
    )


def test_a_continuous_action_enters_scaled_and_clipped():
    from environments.registry import make
    from environments.task import Task

    model = LatentModelOptions(num_latents=2, num_classes=3).build(Task(make("gymnax/Pendulum-v1")))
    assert model.action_input(jnp.array([[[1.5], [-2], [7]]])).tolist() == [[[0.75], [-1], [1]]]
    assert jax.eval_shape(model.init, KEY)["prior"]["linear"]["w"].shape == (2 * 3 + 1, 200)


def test_the_one_step_model_takes_symlog_observations_and_a_two_hot_reward():
    head = {"loss": "twohot", "bins": 5, "limit": 2}
    model, params, hyper = model_of("categorical", Counter, obs_loss="symlog", reward_head=head)
    params = params | {
        "decoder": constant(params["decoder"], [1, 0]),
        "reward": constant(params["reward"], [0, 0, 1, 2, 1]),
    }
    obs = jnp.array([[np.e**3 - 1, 1 - np.e]])
    terms = model.loss(params, hyper, row()._replace(obs=obs, next_obs=obs, reward=jnp.array([3.0])), KEY)[1]
    assert (terms["obs_loss"], terms["reward_loss"]) == pytest.approx((2**2 + 1, 0.970769), rel=1e-5)
    state = model.encode(params, obs, KEY)
    np.testing.assert_allclose(model.decode(params, state), [[np.e - 1, 0]], rtol=1e-5)
    assert model.imagine(params, state, jnp.array([[0]]), KEY).rewards.item() == pytest.approx(1.480977, rel=1e-5)
    np.testing.assert_allclose(model.decoder.prepare(obs), [[3, -1]], rtol=1e-5)


def test_rollouts_use_the_updated_model_and_a_fresh_batch():
    agent, state = agent_of(tiny("observation", {"name": Corridor}, agent__batch_size=1, agent__rollout_batch_size=3))
    assert agent.sampler.batch_size == 4
    batch = Batches(*(jax.tree.map(lambda x, n=count: jnp.repeat(x, n, 0)[:, None], row()) for count in (1, 3)))
    update = jax.jit(lambda state, batch: agent.update(state, batch, 0, KEY)[1])
    baseline = update(state, batch)
    other_starts = update(state, batch._replace(starts=batch.starts._replace(obs=batch.starts.obs | True)))
    assert other_starts["model_loss"] == baseline["model_loss"]
    assert other_starts["q_loss"] != baseline["q_loss"]
    faster = state._replace(hyper=state.hyper | {"model": state.hyper["model"] | {"lr": np.float32(0.5)}})
    assert update(faster, batch)["q_loss"] != baseline["q_loss"]


def test_the_cpus_tuned_update_equals_the_plain_one_of_accelerators(monkeypatch):
    def metrics():
        agent, state = agent_of(tiny("categorical", {"name": Corridor}, agent__model__num_classes=32))
        batch = Batches(jax.tree.map(lambda x: jnp.repeat(x, 8, 0)[:, None], row()))
        update = jax.jit(agent.update)
        return jax.tree.map(float, update(update(state, batch, 0, KEY)[0], batch, 1, KEY)[1])

    tuned = metrics()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert metrics() == pytest.approx(tuned, rel=1e-4)


def test_an_option_shared_by_a_sweep_reaches_only_the_models_that_take_it():
    config = {"env": {"name": Corridor}, "agent": {"kind": "model_based", "rollout_batch_size": 8}}
    points = make_plan(config | {"sweep": {"agent.model.kind": ["replay", "latent", "rssm"]}}).points
    assert [build(point.config).agent.sampler.batch_size for point in points] == [320, 32 + 8, 16]
