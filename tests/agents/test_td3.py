import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import agent_of, assert_same_trees, tiny_soft
from probes import Dial, Line

from environments.goals.maze import PointMaze
from environments.task import Task
from worldmodel import InputError
from worldmodel.agents.contract import OCCASIONAL, Stage
from worldmodel.config.loading.plan import make_plan
from worldmodel.config.loading.presets import presets
from worldmodel.config.options.model_free import ReBRACOptions, TD3Options
from worldmodel.config.options.networks import NetworkOptions
from worldmodel.models.contract import TimeStep
from worldmodel.networks.layers import MLP, after_power_iteration
from worldmodel.replay.offline import DatasetExtras
from worldmodel.replay.ring import Transition

KEY = jax.random.key(0)
SMALL = {"hidden_layers": 1, "hidden_units": 8}


def td3(env=Line, kind=TD3Options, **changes):
    options = kind(**changes)
    small = {name: getattr(options, name).model_copy(update=SMALL) for name in ("actor_network", "critic_network")}
    agent = options.model_copy(update=small).build(Task(env()))
    return agent, jax.jit(agent.init)(KEY, options.traced())


def batch_of(size=6):
    obs = jax.random.normal(KEY, (size, 1, 2))
    return Transition(obs, jnp.tanh(obs[..., :1]), obs[..., 1], obs + 0.5, *jnp.zeros((2, size, 1), bool))


@pytest.mark.parametrize(("calibrated", "second", "loss"), [(True, 12, 1.176240), (False, 10.270360, 2.239657)])
def test_critic_worked_example(monkeypatch, calibrated, second, loss):
    agent, state = td3(PointMaze)
    seen = []

    def q(critic, obs, action):
        seen.append(action)
        return jnp.array([[10.0] * 4, [9.5] * 4]) if isinstance(critic, dict) else critic

    monkeypatch.setattr(agent, "policy", lambda *_: jnp.array([[0.8, -0.3]] * 4))
    monkeypatch.setattr(agent, "q", q)
    floors = jnp.array([8, 12, -jnp.inf, -jnp.inf]) if calibrated else None
    extras = DatasetExtras(jnp.array([[0.5, -0.1]] * 4), jnp.array([True, True, False, False]), floors)
    rows = Transition(None, None, jnp.array([1.0, 1, 1, -2]), jnp.zeros((4, 6)), jnp.arange(4) == 3, None, extras)
    targets = agent.targets(state, rows, 0.4, jnp.array([[3, -0.5]] * 4))
    np.testing.assert_allclose(seen[0], [[1, -0.4]] * 4, 1e-6)
    np.testing.assert_allclose(targets, [10.270360, second, 10.405, -2], 1e-5)
    assert agent.critic_loss(jnp.array([[10, 11, 10, -1], [9, 12.5, 11, -2.5]]), None, None, targets)[
        0
    ] == pytest.approx(loss, 1e-5)
    shifted = state._replace(hyper=state.hyper | {"reward_scale": 10, "reward_shift": -5})
    assert agent.targets(shifted, rows, 0.4, jnp.zeros((4, 2)))[3] == -25


@pytest.mark.parametrize(
    ("options", "penalty", "loss", "slope"),
    [
        ({"actor_q": "min", "normalize_q": True}, 0.05, -0.133357, -0.142857),
        ({"actor_q": "min"}, 0.05, -0.4905, -0.5),
        ({}, 0, -1.5, -0.5),
    ],
)
def test_actor_worked_example(monkeypatch, options, penalty, loss, slope):
    agent, _ = td3(PointMaze, **options)
    monkeypatch.setattr(agent, "policy", lambda *_: jnp.array([[0.5, -0.2], [0.1, 0.9]]))
    monkeypatch.setattr(agent, "q", lambda critic, *_: critic)
    stored, values = jnp.array([[0.3, 0.1], [-0.2, 0.5]]), jnp.array([[4.0, -1], [5, -3]])
    found, slopes = jax.value_and_grad(lambda q: agent.actor_loss(None, q, None, stored, penalty)[0])(values)
    np.testing.assert_allclose([found, *slopes.sum(axis=0)], [loss, slope, slope], 1e-5)


@pytest.mark.parametrize("critics", [1, 3])
def test_the_actor_waits_for_its_turn_then_climbs_the_new_critics_and_both_targets_follow(critics):
    agent, state = td3(tau=1, policy_delay=3, num_critics=critics, critic_lr=0.1)
    update = jax.jit(agent.update)
    waiting, metrics = update(state, batch_of(), 0, KEY)
    assert_same_trees((waiting.params["actor"], waiting.training["targets"]), (state.params["actor"], state.params))
    assert metrics[OCCASIONAL] == 0

    moved, metrics = update(state, batch_of(), 2, KEY)
    assert_same_trees(moved.training["targets"], moved.params)
    obs = batch_of().obs[:, 0]
    expected = -agent.q(moved.params["critic"], obs, agent.policy(state.params["actor"], obs))[0].mean()
    assert metrics["actor_loss" + OCCASIONAL] == pytest.approx(expected.item(), 1e-5)
    assert not np.array_equal(moved.params["actor"]["linear"]["w"], state.params["actor"]["linear"]["w"])


@pytest.mark.parametrize("reset_opts", [True, False])
def test_the_live_optimisers_are_reset_on_entry_only_if_asked(reset_opts):
    agent, state = td3(reset_opts=reset_opts, policy_delay=1)
    state = jax.jit(agent.update)(state, batch_of(), 0, KEY)[0]
    for entering in (True, False):
        training = agent.on_stage(state, Stage(True, jnp.array(entering), 0.0)).training
        assert [int(training[name].count) for name in ("actor", "critic")] == [1 - (reset_opts and entering)] * 2


def test_normalised_states_make_the_observations_units_irrelevant_and_a_datasets_are_frozen():
    agent, fresh = td3(normalize_states=True, policy_delay=1, actor_lr=0.01)

    @jax.jit
    def actions(scale, shift):
        batch = batch_of()
        batch = batch._replace(obs=scale * batch.obs + shift, next_obs=scale * batch.next_obs + shift)
        rows = jax.tree.map(lambda x: x[:, 0], batch)
        state = agent.on_rows(agent.on_dataset(fresh, rows), rows._replace(obs=rows.obs + 100))
        state = agent.update(state, batch, 0, KEY)[0]
        return agent.act(state, None, TimeStep(rows.obs, None, None), KEY, False)[1], agent.inputs(
            state.params, rows.obs
        )

    np.testing.assert_allclose(actions(10.0, 5.0)[0], actions(1.0, 0.0)[0], atol=5e-3)
    obs = np.asarray(batch_of().obs[:, 0])
    np.testing.assert_allclose(actions(1.0, 0.0)[1], (obs - obs.mean(0)) / (obs.std(0) + 1e-3), atol=1e-5)


def test_exploration_is_noise_in_unit_actions_within_the_bounds():
    agent, state = td3(Dial, ReBRACOptions, expl_noise=0.25)
    timestep = TimeStep(jnp.ones((20_000, 1)), None, None)
    greedy, noisy = (agent.act(state, None, timestep, KEY, explore)[1] for explore in (False, True))
    assert (greedy.mean(), greedy.std(), noisy.std()) == pytest.approx((2, 0, 0.5), abs=0.01)
    wild = agent.act(state._replace(hyper=state.hyper | {"expl_noise": 9}), None, timestep, KEY, True)[1]
    assert (wild.min(), wild.max()) == (0, 4)


def test_rebracs_networks():
    params = jax.jit(ReBRACOptions().build(Task(Line())).init)(KEY, {}).params
    actor, critic = params["actor"], params["critic"]["q0"]
    assert (len(actor), len(critic), actor["linear_1"]["b"].tolist()) == (4, 7, [pytest.approx(0.1)] * 256)
    largest = [np.abs(layer["w"]).max() for layer in (actor["linear_1"], actor["linear_3"], critic["linear_3"])]
    assert largest == pytest.approx([1 / 16, 0.001, 0.003], rel=0.03)


@pytest.mark.parametrize("position", ["before", "after"])
def test_a_static_layer_norm_and_its_position(position):
    network = MLP(
        NetworkOptions(hidden_layers=1, hidden_units=3, activation="relu", norm="static_layer", norm_position=position),
        3,
    )
    identity, x = {"w": jnp.eye(3), "b": jnp.zeros(3)}, np.array([-3.0, 1, 2])
    assert set(network.init(KEY, x)) == {"linear", "linear_1"}
    relu = np.maximum(x, 0)
    expected = relu / x.std() if position == "before" else (relu - relu.mean()) / relu.std()
    np.testing.assert_allclose(network({"linear": identity, "linear_1": identity}, x), expected, atol=1e-5)


def test_spectral_norm_finds_the_top_singular_value_one_iteration_for_each_update():
    network = MLP(NetworkOptions(hidden_layers=0, norm="spectral"), 3)
    params = network.init(KEY, jnp.eye(3))
    params["linear"]["w"] = jnp.diag(jnp.array([2.0, 8, 1]))
    for _ in range(8):
        params = after_power_iteration(params)
    np.testing.assert_allclose(network(params, jnp.eye(3)), np.diag([0.25, 1, 0.125]), atol=1e-5)

    agent, state = td3(critic_network={"norm": "spectral"}, critic_lr=0)
    stepped = jax.jit(agent.update)(state, batch_of(), 0, KEY)[0].params["critic"]
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), stepped, after_power_iteration(state.params["critic"])
    )


def test_each_network_sees_its_entry_of_a_dict_observation():
    class Keyed(Line):
        observation_keys = {"position": slice(0, 1), "all": slice(0, 2)}  # noqa: RUF012

    agent, state = td3(Keyed, actor_obs_key="position", critic_obs_key="all")
    assert [len(part["linear"]["w"]) for part in (state.params["actor"], state.params["critic"]["q0"])] == [1, 3]
    assert len(np.unique(agent.policy(state.params["actor"], jnp.array([[1.0, 2], [1, 3]])))) == 1
    with pytest.raises(InputError, match="did you mean 'position'"):
        td3(Keyed, actor_obs_key="postion")
    with pytest.raises(InputError, match="not dicts"):
        agent_of(tiny_soft("td3", agent__critic_obs_key="state"))


def test_the_tuned_d4rl_presets():
    names = [name for name in presets() if name.startswith("rebrac-") and name != "rebrac-pendulum"]
    agents = {name: make_plan(name, {"dataset.path": "data.hdf5"}).points[0].config.agent for name in names}
    assert len(agents) == 18 + 6 + 12 + 3
    settings = {
        name: (a.actor_bc_coef, a.critic_bc_coef, a.batch_size, a.gamma, a.reward_scale) for name, a in agents.items()
    }
    assert settings["rebrac-hopper-medium-replay"] == (0.05, 0.5, 1024, 0.99, 1)
    assert settings["rebrac-antmaze-medium-diverse"] == (0.001, 0, 256, 0.999, 100)
    assert settings["rebrac-door-cloned"] == (0.01, 0.1, 256, 0.99, 1)
