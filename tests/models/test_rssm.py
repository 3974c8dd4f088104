import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import agent_of, tiny
from probes import Corridor

from worldmodel.config.options.models import RSSMOptions
from worldmodel.models.contract import TimeStep
from worldmodel.models.latent_variables import make_latents
from worldmodel.models.rssm import Belief, RowStates
from worldmodel.networks.optimiser import init_optimiser, optimiser_step
from worldmodel.replay.replay import Batches
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows

KEY = jax.random.key(0)


def rssm(**options):
    agent, state = agent_of(tiny("rssm", {"name": Corridor}, agent__model=options))
    return agent.model, state.params["model"], state.hyper["model"]


@pytest.fixture(scope="module")
def plain():
    model, params, hyper = rssm(free_nats=0)
    # A two-hot head starts at 0, where it passes no gradient on.
    return (
        model,
        params | {"reward": jax.tree.map(lambda x: x + jnp.sin(jnp.arange(x.size)).reshape(x.shape), params["reward"])},
        hyper,
    )


def window(terminated=(), truncated=()):
    """Five rows [1, 5], each with an observation of its own."""
    seen = (np.arange(1, 7)[:, None] >> np.arange(3)) % 2 == 1
    flags = (np.isin(np.arange(5), rows) for rows in (terminated, truncated))
    rows = Transition(seen[:-1], np.array([1, 0, 1, 1, 0]), np.arange(5.0, dtype=np.float32), seen[1:], *flags)
    return jax.tree.map(lambda x: jnp.asarray(x)[None], rows)


def test_kl_worked_example():
    latents = make_latents(RSSMOptions(num_latents=2, num_classes=3))
    prior = jnp.array([[[0.0, 1, 0], [0, 0, 0]]] * 2)
    posterior = jnp.array([[[4.0, 0, 0], [0, 2, 0]], [[1, 0, 0], [0, 1, 0]]])
    np.testing.assert_allclose(latents.kls(posterior, prior)[0], [1.323092, 0.424028], 1e-5)
    np.testing.assert_allclose(latents.kl(posterior, prior), [1.747120, 0.477821], 1e-5)
    model, params, hyper = rssm(num_latents=2, num_classes=3)
    rows = jax.tree.map(lambda x: x[0, :2], window())

    def kl_loss(posterior, prior):
        model._prior, belief = lambda *_: prior, Belief(model.initial_carry(2), posterior)
        return model.loss(params, hyper, rows._replace(extras=RowStates(jnp.zeros(2, bool), belief, belief)), KEY)[1][
            "kl_loss"
        ]

    loss, gradients = jax.jit(jax.value_and_grad(kl_loss, (0, 1)))(posterior, prior)  # the mean of 1.921832 and 1.1
    assert loss == pytest.approx(1.510916, 1e-5)
    assert [[bool(state.any()) for state in gradient] for gradient in gradients] == [[True, False]] * 2
    unmixed = make_latents(RSSMOptions(num_latents=2, num_classes=3, unimix=0))
    assert unmixed.kl(posterior, prior)[0] == pytest.approx(1.789492, 1e-5)


def test_both_gaussians_have_a_smallest_deviation():
    latents, output = make_latents(RSSMOptions(latent="gaussian", num_latents=2)), jnp.array([3.0, 4, 0, -1000])
    np.testing.assert_allclose([latents.prior(output).std, latents.posterior(output).std], [[1.1, 0.1]] * 2, 1e-4)


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_the_scan_equals_repeated_observing(plain, ending, monkeypatch):
    model, params, _ = plain
    monkeypatch.setattr(
        model.latents, "differentiable_sample", lambda _, logits: jax.nn.softmax(logits).reshape(-1, 12)
    )
    rows = window(**{ending: [2]})
    states = jax.jit(lambda: model.observe_windows(params, rows, KEY).extras)()
    observe = jax.jit(lambda carry, *timestep: model.observe(params, carry, TimeStep(*timestep), KEY)[0])
    state, no = jnp.ones((1, 20)), jnp.array([False])  # a first step must ignore the state and action before it
    for t in range(5):
        if t in (0, 3):
            state = observe(state, rows.obs[:, t], jnp.array([1]), ~no)
        np.testing.assert_allclose(states.before.state[:, t], state, atol=1e-5)
        state = observe(state, rows.next_obs[:, t], rows.action[:, t], no)  # also at the episode's end
        np.testing.assert_allclose(states.after.state[:, t], state, atol=1e-5)
    assert states.first.tolist() == [[True, False, False, True, False]]


def test_a_start_knows_neither_its_own_action_nor_an_earlier_episode(plain):
    model, params, _ = plain
    starts = jax.jit(lambda rows: model.starts(params, as_rows(model.observe_windows(params, rows, KEY)), KEY))
    rows = window(terminated=[2])

    def changed(**edit):
        return (starts(rows._replace(**edit)) != starts(rows)).any(axis=-1).tolist()

    assert changed(action=rows.action.at[0, 1].set(1)) == [False, False, True, False, False]
    assert changed(action=rows.action.at[0, 2].set(0), next_obs=rows.next_obs.at[0, 2].set(True)) == [False] * 5


def test_what_each_loss_trains(plain):
    model, params, hyper = plain

    @jax.jit
    def gradients(weights):
        return jax.grad(lambda p: model.window_loss(p, None, hyper | weights, window(terminated=[2]), KEY)[0])(params)

    def trained(name):
        weights = {other: float(other == name) for other in hyper if other.endswith("_weight")}
        return {part for part, gradient in gradients(weights).items() if any(map(np.any, jax.tree.leaves(gradient)))}

    filtering = {"encoder", "core", "posterior"}
    assert trained("kl_prior_weight") == filtering | {"prior"}  # h is made from earlier posteriors
    assert trained("kl_posterior_weight") == trained("entropy_weight") == filtering
    for name, part in [("obs", "decoder"), ("reward", "reward"), ("continuation", "continuation")]:
        assert trained(f"{name}_weight") == filtering | {part}


def test_every_observation_is_scored_once_with_a_floor_for_each_state(plain):
    model, params, hyper = plain
    params = params | {"decoder": jax.tree.map(jnp.zeros_like, params["decoder"])}
    terms = jax.jit(model.window_loss)(params, None, hyper | {"free_nats": 50.0}, window(truncated=[2]), KEY).metrics
    states_per_row = (5 + 2) / 5
    assert terms["obs_loss"] == pytest.approx(states_per_row * 3 * np.log(2), 1e-5)
    assert terms["kl_loss"] == pytest.approx(states_per_row * 1.1 * 50, 1e-5)


@pytest.mark.parametrize(("head_input", "z"), [("arrival", 4), ("departure", 2)])
def test_what_the_heads_read(plain, head_input, z):
    model = plain[0].options.model_copy(update={"head_input": head_input}).build(plain[0].task)
    before, after = (jnp.array([[h] * 8 + [h + 1] * 12]) for h in (1, 3))
    assert jnp.concatenate(model.head_inputs(before, None, after), -1).tolist() == [[3] * 8 + [z] * 12]


def echoes(key, ends_by_terminating):
    """Episodes of two steps, which show the last action and the time. The second step pays 1."""
    time = (jnp.arange(6)[None] + jnp.arange(16)[:, None]) % 2
    action = jax.random.randint(key, time.shape, 0, 2)
    next_obs = jnp.stack([action == 1, time == 0, time == 1], axis=-1)
    obs = jnp.where(time[..., None] == 0, False, jnp.roll(next_obs, 1, axis=1))
    ended = time == 1
    return Transition(obs, action, 1.0 * ended, next_obs, ended & ends_by_terminating, ended & ~ends_by_terminating)


def test_the_prior_learns_what_an_action_leads_to_a_last_reward_and_only_true_endings():
    model, params, hyper = rssm(
        core="gru", lr=0.01, free_nats=0, obs_weight=3, reward_head={"loss": "mse"}, optimiser={"warm_up": 0}
    )
    options = model.options.optimiser

    @jax.jit
    def learn_and_imagine(ends_by_terminating):
        def update(learned, key):
            rows = echoes(key, ends_by_terminating)
            gradients = jax.grad(lambda p: model.window_loss(p, None, hyper, rows, key)[0])(learned[0])
            return optimiser_step(*learned, gradients, hyper, options), None

        learned = jax.lax.scan(update, (params, init_optimiser(params, options)), jax.random.split(KEY, 300))[0][0]
        timestep = TimeStep.at_start(jnp.zeros((200, 3), bool), model.task.action_space)
        start = model.observe(learned, model.initial_carry(200), timestep, KEY)[1]
        rollout = model.imagine(learned, start, jnp.repeat(jnp.array([[1], [0]]), 200, 1), KEY)
        return [
            x.mean(1) for x in (model.decode(learned, rollout.features)[1:], rollout.rewards, rollout.continuations)
        ]

    for terminates in (True, False):
        observations, rewards, continuations = learn_and_imagine(jnp.array(terminates))
        np.testing.assert_allclose(observations, [[1, 1, 0], [0, 0, 1]], atol=0.1)
        np.testing.assert_allclose(rewards, [0, 1], atol=0.1)
        np.testing.assert_allclose(continuations, [1, 1 - terminates], atol=0.1)


def test_rollouts_start_from_the_last_rows_of_the_losses_own_pass(monkeypatch):
    agent, state = agent_of(tiny("rssm", {"name": Corridor}, agent={"window_length": 5, "window_starts": 2}))
    monkeypatch.setattr(agent.learner, "update", lambda p, s, _, experience, *__: (p, s, {"seen": experience[:2]}))
    rollout, real = jax.jit(agent.update)(state, Batches(window()), 0, KEY)[1]["seen"]
    states = jax.jit(agent.model.observe_windows)(state.params["model"], window(), jax.random.split(KEY, 5)[0]).extras
    np.testing.assert_allclose(rollout.features[0], states.before.state[0, 3:], atol=1e-6)
    np.testing.assert_allclose(real.next_obs[0], states.after.state[0, 3:], atol=1e-6)
    assert real.reward.tolist() == [[3, 4]]
