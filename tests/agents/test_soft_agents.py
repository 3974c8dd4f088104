import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import agent_of, tiny, tiny_soft
from probes import Corridor, Dial, Line

import worldmodel
from worldmodel import InputError
from worldmodel.config.loading.plan import make_plan
from worldmodel.config.options.model_free import ENERGIES, LOSSES
from worldmodel.experiment.experiment import Experiment
from worldmodel.learners.sac import SACState
from worldmodel.loop.schedule import Schedule
from worldmodel.maths.distributions import squashed_gaussian
from worldmodel.networks.optimiser import init_optimiser
from worldmodel.replay.ring import Transition

KEY = jax.random.key(0)
LOG_PI = 1.353829


def batch_of(obs, reward=0.0, terminated=False, truncated=False):
    obs = jnp.array(obs, jnp.float32)
    columns = (jnp.broadcast_to(jnp.array(x), len(obs)) for x in (reward, terminated, truncated))
    rows = Transition(obs, jnp.sin(obs[:, :1]), next(columns), obs + 0.5, *columns)
    return jax.tree.map(lambda x: x[:, None], rows)


def test_the_policy_worked_example_and_its_tails():
    action, log_probability = squashed_gaussian(jnp.array([0.5, -1, 0, -1]), jnp.array([1, -0.5]))
    np.testing.assert_allclose([*action, log_probability], [0.831861, -0.820103, LOG_PI], atol=1e-5)
    assert np.isfinite(squashed_gaussian(jnp.array([80.0, -200]), jnp.ones(1))[1])


def test_sac_worked_example(monkeypatch):
    agent, state = agent_of(tiny_soft("sac", agent={"reward_scale": 2, "critic_lr": 0}))
    params = state.params | {"alpha": {"log": jnp.log(0.2)}, "critic": jnp.array([[6, 4, 2.5], [7, 5, 1]])}
    optimisers = state.training.optimisers | {"critic": init_optimiser(params["critic"])}
    training = SACState(jnp.array([[5] * 3, [4.5] * 3]), optimisers)

    def q(critic, obs, action):
        """A table: of the stored actions, unless the actor chose these at the rows' own observations."""
        return jnp.where((action[0, 0] == 9) & (obs[0, 0] == 0), jnp.array([[3.0], [3.5]]), critic)

    monkeypatch.setattr(agent.sac, "critics", q)
    monkeypatch.setattr(agent.sac.actor, "sample", lambda *_: (jnp.full((3, 2), 9.0), jnp.full(3, LOG_PI)))
    batch = batch_of(np.zeros((3, 6)), [1.0, 0, 1], [False, False, True], [False, True, False])
    batch = batch._replace(action=jnp.zeros((3, 1, 2)))
    after, metrics = jax.jit(agent.update)(state._replace(params=params, training=training), batch, 0, KEY)
    found = {name: float(metrics[f"{name}_loss"]) for name in ("critic", "actor", "alpha")}
    assert found == pytest.approx({"critic": 0.220168, "actor": -2.729234, "alpha": -0.070766}, abs=1e-5)
    gradient = after.training.optimisers["alpha"].mu["log"] / (1 - state.hyper["optimiser"]["b1"])
    assert gradient == pytest.approx(-0.070766, abs=1e-5)


@pytest.mark.parametrize("kind", ["sac", "crl"])
def test_only_sacs_actor_sees_another_parts_step(kind):
    """It climbs the new critics. Every other gradient is of the parts as they were."""
    agent, state = agent_of(tiny_soft(kind, {"name": Line}))
    update, batch = jax.jit(agent.update), batch_of(jax.random.normal(KEY, (8, 2)))
    usual = update(state, batch, 0, KEY)[0]
    for part in ("actor", "critic", "alpha"):
        after = update(state._replace(hyper=state.hyper | {f"{part}_lr": np.float32(1)}), batch, 0, KEY)[0]
        same = {
            name
            for name in after.params
            if jax.tree.all(jax.tree.map(np.array_equal, after.params[name], usual.params[name]))
        }
        moved = {"critic", "actor"} if (kind, part) == ("sac", "critic") else {part}
        assert same == {"actor", "critic", "alpha"} - moved
    if kind == "sac":
        expected = jax.tree.map(
            lambda old, new: 0.995 * old + 0.005 * new, state.params["critic"], usual.params["critic"]
        )
        jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-7), usual.training.target, expected)
        assert not np.array_equal(*(critic["linear"]["w"] for critic in state.params["critic"].values()))


@pytest.mark.parametrize(("her", "goal_mean"), [(None, 10), ({}, (10 + 2.5) / 2)])
def test_the_normaliser_pools_commanded_and_achieved_goals(her, goal_mean):
    agent, state = agent_of(tiny_soft("sac", {"name": Line}, agent={"normalize_states": True, "her": her}))
    assert agent.inputs(state.params, jnp.array([[3.0, 4]])).tolist() == [[3, 4]]
    state = agent.on_rows(state, jax.tree.map(lambda x: x[:, 0], batch_of([[0, 9], [4, 11]])))
    np.testing.assert_allclose(agent.inputs(state.params, jnp.array([[6, goal_mean]])), [[2, 0]], atol=1e-6)


def test_crls_critic_loss_adds_its_penalties(monkeypatch):
    options = {"energy": "dot", "loss": "flatnce", "resubs": False, "l2_penalty": 0.5, "repr_dim": 3}
    agent, state = agent_of(tiny_soft("crl", agent=options))
    logits = jnp.array([[2, 0.5, -1], [1, 0, 1.5], [-0.5, 0.25, 1]])
    monkeypatch.setattr(agent, "represent", lambda *_: (logits, jnp.eye(3)))
    loss, metrics = agent.critic_loss(None, state.hyper, None, None)
    l2_penalty = 0.5 * (9.8125 / 9 + 1 / 3)
    assert (loss, metrics["l2_penalty"]) == pytest.approx((1 + 0.1598188 + l2_penalty, l2_penalty), abs=1e-5)
    assert metrics["critic_loss"] == pytest.approx(0.104120 + 0.1598188 + l2_penalty, abs=1e-5)
    assert (metrics["g_repr_mean"], metrics["g_repr_std"]) == (1, 0)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*positive energies")
def test_every_loss_trains_both_encoders_with_every_energy():
    agent, state = agent_of(tiny_soft("crl", {"name": Line}, agent__network__hidden_layers=0))
    obs, names = jax.random.normal(KEY, (5, 2)), set()
    for loss, energy in itertools.product(LOSSES, ENERGIES):
        agent.options = agent.options.model_copy(update={"loss": loss, "energy": energy})
        hyper = state.hyper | {"logsumexp_penalty": 0}
        gradients, metrics = jax.grad(agent.critic_loss, has_aux=True)(
            state.params["critic"], hyper, obs, obs[:, :1] ** 2
        )
        assert np.isfinite(list(metrics.values())).all()
        assert all(0 < np.abs(encoder["linear"]["w"]).sum() < np.inf for encoder in gradients.values())
        names.add(tuple(metrics))
    assert len(names) == 1


def test_random_goals_reach_only_the_actor_and_disabled_entropy_logs_no_alpha():
    agent, state = agent_of(tiny_soft("crl", {"name": Line}, agent__disable_entropy=True))
    update, obs = jax.jit(agent.update), jax.random.normal(KEY, (8, 2))
    swapped = update(state._replace(hyper=state.hyper | {"random_goals": np.float32(1)}), batch_of(obs), 0, KEY)[1]
    usual, by_hand = (update(state, batch_of(x), 0, KEY)[1] for x in (obs, obs.at[:, 1].set(jnp.roll(obs[:, 1], 1))))
    assert swapped["critic_loss"] == usual["critic_loss"]
    assert swapped["actor_loss"] == pytest.approx(by_hand["actor_loss"].item(), 1e-5)
    assert swapped["actor_loss"] != pytest.approx(usual["actor_loss"].item(), 1e-4)
    assert not {"alpha", "alpha_loss"} & set(usual)


def test_residual_networks_are_as_deep_as_asked_with_a_norm_for_each_layer():
    network = {"hidden_layers": 1, "hidden_units": 64, "blocks": 1, "block_layers": 3, "norm": "layer"}
    agent, state = agent_of(tiny_soft("crl", agent__network=network))
    actor = state.params["actor"]
    assert [sum(name in layer for layer in actor.values()) for name in ("w", "scale", "offset")] == [5, 4, 4]
    assert np.abs(actor["linear_1"]["w"]).max() == pytest.approx(64**-0.5, 0.01)
    silent = actor | {"layer_norm_3": jax.tree.map(jnp.zeros_like, actor["layer_norm_3"])}
    obs = jax.random.normal(KEY, (2, 6))
    x = obs @ actor["linear"]["w"]
    x = jax.nn.silu((x - x.mean(1, keepdims=True)) / jnp.sqrt(x.var(1, keepdims=True) + 1e-6))
    np.testing.assert_allclose(agent.actor(silent, obs), x @ actor["linear_4"]["w"], atol=1e-5)  # only the skip is left


def last_policy(config):
    policies = []
    results = worldmodel.train(
        config | {"num_seeds": 1}, on_eval=lambda *args: policies.append(args[2]), progress=False
    )
    return policies[-1], {name: values[:, 0] for name, values in results["metrics"].items()}


FAST = {"actor_lr": 0.01, "critic_lr": 0.01, "alpha_lr": 0.01, "batch_size": 31}


def test_sac_finds_the_best_action_within_the_bounds():
    policy, _ = last_policy(
        tiny_soft("sac", {"name": Dial}, agent=FAST | {"num_critics": 3}, steps=1000, eval__every=1000)
    )
    assert policy([True]).item() == pytest.approx(3, abs=0.25)


@pytest.mark.parametrize("agent", [{"kind": "sac", "her": {}}, {"kind": "crl"}], ids=["her", "crl"])
def test_goals_are_reached_from_sparse_rewards(agent):
    loop = {"num_envs": 3, "buffer_size": 3000}
    config = tiny_soft(agent["kind"], {"name": Line}, agent=agent | FAST | {"gamma": 0.8}, steps=3000, loop=loop)
    _, metrics = last_policy(config | {"eval": {"every": 3000, "episodes": 64}})
    assert (metrics["score"][1], metrics["final_distance"][0] > 2, metrics["final_distance"][1] < 0.5) == (
        1,
        True,
        True,
    )


def mean_square(logits):
    return jnp.square(logits).mean()


def test_a_users_loss_and_energy_are_used_and_not_imported_to_play(tmp_path):
    (tmp_path / "my_energy.py").write_text("def three(p, q):\n    return 3 + 0 * (p @ q)\n")
    options = {"energy": "my_energy:three", "loss": mean_square, "logsumexp_penalty": 0}
    results = worldmodel.train(tiny_soft("crl", agent=options, num_seeds=1), "run", progress=False)
    assert results["metrics"]["critic_loss"][-1, 0] == pytest.approx(9)
    assert results["config"]["agent"]["loss"] == "<object> mean_square"
    config = worldmodel.load("run")["config"]
    assert worldmodel.load_policy("run")(np.zeros(6)).shape == (2,)
    with pytest.raises(InputError, match=r"agent\.loss: was a Python object"):
        Experiment(config)


@pytest.mark.filterwarnings("ignore:nothing will be learned")
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (tiny_soft("crl", {"name": Dial}), "agent.kind: crl needs a task with goals"),
        (tiny_soft("sac", {"name": Dial}, agent__her={}), "hindsight replay needs a task with goals"),
        (tiny("replay", agent__her={}), "hindsight replay needs a task with goals"),
        (tiny("perfect", agent__her={}), "agent.her: has no effect"),
        (tiny_soft("sac", {"name": Corridor}), "sac needs continuous actions"),
        (tiny_soft("sac", env__action_repeat=2, agent__her={}), "action_repeat"),
        (tiny_soft("crl", agent__loss="infonc"), "did you mean 'infonce'"),
        (tiny_soft("crl", agent__loss="no_such_module:f"), "agent.loss: cannot import"),
        (tiny_soft("crl", agent__loss=jnp.square), r"of \[8, 8\] must give one float.* gave float32\[8, 8\]"),
        (tiny_soft("crl", agent__energy=mean_square), r"agent.energy: .* \[4\] and \[4\] .* raised TypeError"),
        (tiny_soft("crl", agent__gamma=1), "agent.gamma: must be less"),
        (tiny_soft("crl", agent__batch_size=1), "at least 2"),
        (tiny_soft("crl", agent__network={"hidden_layers": 0, "blocks": 1}), "hidden_layers: must be at least 1"),
        (tiny_soft("sac", steps=10), "loop.learning_starts: must be below steps"),
        (tiny_soft("sac", loop__buffer_size=9), "loop.buffer_size: must hold"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_gives_one_message(config, message):
    with pytest.raises(InputError, match=message) as refusal:
        Experiment(config)
    assert len(refusal.value.problems) == 1


def test_a_distance_with_a_loss_that_wants_positive_energies_is_warned():
    with pytest.warns(UserWarning, match="positive energies"):
        agent_of(tiny_soft("crl", agent__loss="binary"))


@pytest.mark.parametrize("limit", [1000, 500])
def test_the_ant_schedule_whatever_the_episodes_length(limit):
    config = make_plan("crl-ant", {"env.max_episode_steps": limit}).points[0].config
    schedule = Schedule(config)
    assert (config.loop.updates_per_iter, schedule.updates_at(schedule.iterations)) == (1984, 299 * 1984)
    assert 0 <= schedule.steps_at(schedule.iterations) - 10**7 < 512 * 62
