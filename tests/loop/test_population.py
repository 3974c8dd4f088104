import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import agent_of, assert_same_run, tiny, tiny_soft
from probes import Line

import worldmodel
from worldmodel import InputError
from worldmodel.config.loading.plan import make_plan
from worldmodel.experiment.experiment import Experiment
from worldmodel.experiment.wave import Wave
from worldmodel.loop.schedule import Schedule
from worldmodel.replay.ring import Cursor, Transition
from worldmodel.results.merging import merge_results

KEY = jax.random.key(0)
LINE = {"name": Line, "dense_reward": True}
PBT = tiny_soft(
    "td3",
    LINE,
    population={"size": 3, "pbt": {"every": 24, "episodes": 8}},
    loop={"num_envs": 2, "learning_starts": 12, "buffer_size": 120},
    agent__normalize_states=True,
    steps=120,
    eval__every=48,
    checkpoint={"every": 60},
)


def test_accounting_worked_example():
    loop = {"num_envs": 2, "steps_per_iter": 2, "random_steps": 100, "learning_starts": 130, "buffer_size": 1000}
    config = (
        make_plan(tiny_soft("td3", population={"size": 3}, loop=loop, steps=1000, eval__every=300)).points[0].config
    )
    schedule = Schedule(config)
    assert (schedule.steps_at(schedule.iterations), schedule.updates_at(schedule.iterations)) == (1008, 73 * 4)
    assert [schedule.steps_at(i) for i in range(84) if schedule.evaluation_is_due(i)] == [0, 300, 600, 900]
    assert (schedule.updates_at(132 // 12), schedule.updates_at(144 // 12)) == (0, 4)


def test_selection_replaces_the_worst_and_the_broken_with_perturbed_copies_of_the_best():
    agent, state = agent_of(tiny_soft("td3", LINE, population={"size": 10, "pbt": {}}))
    assert all(
        low <= x <= high
        for name, (low, high) in agent.ranges.items()
        for x in state.hyper[name].tolist()
        if name != "gamma"
    )
    assert (len(agent.ranges), len(np.unique(state.hyper["tau"])), len(np.unique(state.hyper["noise_clip"]))) == (
        6,
        10,
        1,
    )
    middle = {"gamma": 1 - np.exp(-5), "actor_lr": 3e-4, "critic_lr": 3e-3, "tau": 0.01}
    state = state._replace(hyper=state.hyper | {name: jnp.full(10, value) for name, value in middle.items()})
    scores, select = jnp.array([5, np.nan, 3, 9, -7, 4, 8, 2, 1, 0]), jax.jit(agent.on_scores)
    after, parents = jax.tree.map(
        lambda *x: np.stack(x), *(select(state, scores, key) for key in jax.random.split(KEY, 40))
    )
    kept = [0, 2, 3, 5, 6, 7, 8, 9]
    assert ((parents[:, kept] == kept).all(), set(parents[:, [1, 4]].ravel())) == (True, {3, 6})
    for new, old in zip(*(jax.tree.leaves((x.params, x.training)) for x in (after, state)), strict=True):
        np.testing.assert_array_equal(new, np.asarray(old)[parents])
    factors = np.array(
        [-np.log(1 - after.hyper["gamma"]) / 5, after.hyper["actor_lr"] / 3e-4, after.hyper["tau"] / 0.01]
    )
    np.testing.assert_allclose(factors[..., kept], 1, 1e-4)
    moved = factors[..., [1, 4]].reshape(3, -1)
    assert 0.8 <= moved.min() < 0.85 < 1.15 < moved.max() <= 1.2
    assert np.abs(np.corrcoef(moved) - np.eye(3)).max() < 0.4  # a draw for each option
    assert after.hyper["critic_lr"].max() == np.float32(3e-3)


@pytest.mark.parametrize("shared", [True, False])
def test_members_learn_as_they_would_alone_from_the_shared_batch_or_their_own(shared):
    agent, state = agent_of(tiny_soft("sac", LINE, population={"size": 2, "shared_batch": shared}))
    ring = Transition(
        *(jax.random.normal(KEY, (30, 2, *x)) for x in ((2,), (1,), (), (2,))), *jnp.zeros((2, 30, 2), bool)
    )
    batch = agent.sampler(KEY, ring, Cursor(0, 30), None, state.hyper)
    assert len(batch.reward) == (8 if shared else 16)
    together = jax.jit(agent.update)(state, batch, 0, KEY)[1]
    second, own = jax.tree.map(lambda x: x[1], state), jax.tree.map(lambda x: x[-8:], batch)
    alone = jax.jit(agent.member.update)(second, own, 0, jax.random.split(KEY)[1])[1]
    assert {name: float(x[1]) for name, x in together.items()} == pytest.approx(jax.tree.map(float, alone), 1e-4)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pbt")
    worldmodel.train(PBT, folder, progress=False)
    return folder


def test_results_hold_every_member_and_its_lineage(run):
    metrics = worldmodel.load(run)["metrics"]
    assert (metrics["member_score"].shape, metrics["steps_per_member"][:, 0].tolist()) == ((4, 2, 3), [0, 16, 32, 40])
    for name in ("score", "critic_loss"):
        members = metrics[f"member_{name}"][1:]
        found = [metrics[name + suffix][1:] for suffix in ("", "_lowest", "_highest", "_not_finite")]
        np.testing.assert_allclose(
            found, [members.mean(-1), members.min(-1), members.max(-1), 0 * members[..., 0]], 1e-5
        )
    assert np.isnan(metrics["critic_loss_not_finite"][0]).all()
    # Rounds follow the steps 60, 84 and 108. The last evaluation is after only one, which replaced one member.
    replaced = metrics["member_parent"] != np.arange(3)
    assert (replaced[:2].any(), replaced[3].sum(-1).tolist()) == (False, [1, 1])
    inherited = np.take_along_axis(metrics["member_tau"][2], metrics["member_parent"][3].astype(int), axis=1)
    np.testing.assert_array_equal(inherited[~replaced[3]], metrics["member_tau"][3][~replaced[3]])
    np.testing.assert_allclose(inherited, metrics["member_tau"][3], rtol=0.26)


def test_resuming_at_a_round_is_exact(run):
    shutil.copytree(run, "run", ignore=shutil.ignore_patterns("20", "*.pkl"))
    assert [path.name for path in Path("run/checkpoints/wave-0").iterdir()] == ["10"]
    worldmodel.train(PBT, "run", resume=True, progress=False)
    assert_same_run("run", run)


def test_every_normaliser_sees_all_rows_and_a_broken_member_is_counted_contained_and_replaced():
    experiment = Experiment(PBT)
    program = experiment.program(experiment.groups[0], 2)
    states = list(Wave.start(program, experiment.runs).replicas())
    states[0].agent.params["actor"]["linear"]["w"][1] = np.nan
    wave = Wave.restore(program, states, 2, 0)
    while wave.iteration < 10:
        wave.advance(10)
    state, metrics = next(wave.replicas()), wave.measure()
    np.testing.assert_allclose(
        state.agent.params["statistics"]["mean"], [state.replay.ring.obs[:10].mean((0, 1))] * 3, atol=1e-5
    )
    assert np.isnan(metrics["member_score"][0]).tolist() == [False, True, False]
    assert (
        metrics["score_not_finite"].tolist(),
        metrics["finite"].all(),
        np.isfinite(state.replay.ring.obs).all(),
    ) == (
        [1, 0],
        True,
        True,
    )
    wave.advance(11)
    assert wave.measure()["score_not_finite"].tolist() == [0, 0]


def test_members_are_played_plotted_reported_and_exported(run, cli):
    overrides, results = {"env.name": Line}, worldmodel.load(run)
    whole, one = (worldmodel.evaluate_run(run, run=1, member=member, overrides=overrides) for member in (None, 2))
    assert (one["score"], whole["score"]) == (
        [whole["member_score"][0][2]],
        [pytest.approx(np.mean(whole["member_score"]))],
    )
    assert one["final_distance"] != whole["final_distance"]
    assert worldmodel.load_policy(run, 1, env=Line).members == {1: results["metrics"]["member_score"][-1, 1].argmax()}
    with pytest.raises(InputError, match="members are 0 to 2"):
        worldmodel.load_policy(run, env=Line, member=3)

    assert [len(axes.lines) for axes in worldmodel.plot(run, members=True).axes] == [3, 3]
    assert cli("plot", run, "-o", "tau.png", "--metric", "member_tau")[0] == 0
    assert cli("report", run, "-o", "report.html")[0] == 0
    assert "Population-based training: run 0" in Path("report.html").read_text()
    assert (
        worldmodel.to_dataframe(run)["member_score_2"].tolist()
        == results["metrics"]["member_score"][..., 2].T.ravel().tolist()
    )
    assert np.shape(json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["member_score"]) == (2, 3)
    other = results | {"runs": [each | {"seed": 1} for each in results["runs"]]}
    assert merge_results([("a", results), ("b", other)])[0]["metrics"]["member_score"].shape == (4, 4, 3)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (tiny(population={}), "takes td3, rebrac, sac, or a plug-in"),
        (tiny_soft("td3", population={"size": 1, "pbt": {}}), "population.size: must be at least 2"),
        (tiny_soft("td3", population={"size": 41}), "loop.buffer_size: must hold"),
        (tiny_soft("sac", population={"search": {"actor_rl": [1, 2]}}), "did you mean 'actor_lr'"),
        (tiny_soft("sac", population={"search": {"gamma": [0.9, 1]}}), r"search.gamma: must be \[low, high\]"),
        (tiny_soft("sac", population={"pbt": {}}, sweep={"agent.tau": [0.1, 0.2]}), "drawn by population.search"),
        (tiny_soft("sac", population={"search": {"tau": 0.1}}), "population.search"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_population_that_cannot_work(config, message):
    with pytest.raises(InputError, match=message):
        make_plan(config)


def test_setting_what_the_members_draw_is_warned_of():
    with pytest.warns(UserWarning, match="agent.tau has no effect, as each member draws its own"):
        Experiment(PBT, {"agent.tau": 0.1})
    assert (
        make_plan(PBT | {"variants": {"a": {}, "b": {"agent": {"gamma": 0.5}}}}).warnings[0].startswith("agent.gamma")
    )
    for quiet in ("pbt-pendulum", make_plan(PBT).resolved | {"env": {"name": "PointMaze"}}):
        assert make_plan(quiet).warnings == ()
