import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_same_run, line_data, tiny, tiny_soft
from probes import Line

import worldmodel
from worldmodel import InputError
from worldmodel.config.loading.plan import make_plan
from worldmodel.experiment.experiment import Experiment
from worldmodel.experiment.training import Training
from worldmodel.replay.offline import mixed
from worldmodel.replay.ring import Cursor
from worldmodel.results.folder import RunFolder
from worldmodel.runtime.signals import StopRequest

pytestmark = pytest.mark.filterwarnings("ignore:.*data.npz")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "data.npz"
    np.savez(path, **line_data())
    return str(path)


def rebrac(data, **changes):
    return tiny_soft(
        "rebrac", {"name": Line}, dataset={"path": data}, offline_updates=25, eval__every_updates=10, **changes
    )


@pytest.fixture(scope="module")
def tuned(data, tmp_path_factory):
    """The spec's worked example of the schedule, a tenth as long."""
    agent = {
        "actor_bc_coef": 0.05,
        "critic_bc_coef": 0.3,
        "use_calibration": True,
        "reset_opts": True,
        "normalize_states": True,
    }
    evaluation = {"every": 1, "seed": 5, "reference_scores": [2, 4]}
    config = rebrac(data, agent=agent, steps=100, eval=evaluation, checkpoint={"every": 20, "keep": 9})
    experiment, folder = Experiment(config), tmp_path_factory.mktemp("tuned")
    Training(experiment, RunFolder(folder), StopRequest()).run(progress=False)
    return experiment, folder


def test_the_phases_and_their_penalties(tuned, data):
    metrics = {name: values[:, 0] for name, values in worldmodel.load(tuned[1])["metrics"].items()}
    assert (metrics["steps"][:6].tolist(), metrics["updates"][:6].tolist()) == (
        [0, 0, 0, 0, 1, 2],
        [0, 10, 20, 25, 25, 25],
    )
    assert metrics["updates"][-1] == 25 + 90
    at = 4 + np.array([10, 35, 59, 60, 99])  # the evaluation after the iteration that follows t steps
    np.testing.assert_allclose(
        metrics["actor_bc_coef"][[1, 3, *at]], [0.05, 0.05, 0.05, 0.0375, 0.0255, 0.025, 0.025], 1e-5
    )
    np.testing.assert_allclose(metrics["critic_bc_coef"][[1, 3, *at]], [0.3, 0.3, 0, 0, 0, 0, 0], 1e-5)
    # Updates are counted on across the phases, and the actor's loss exists only where it was updated.
    np.testing.assert_array_equal(np.isfinite(metrics["actor_loss"][14:]), metrics["updates"][14:] % 2 == 0)
    assert np.flatnonzero(np.isnan(metrics["regret"])).tolist() == list(range(13))
    np.testing.assert_allclose(metrics["normalized_score"], 50 * (metrics["return"] - 2), atol=1e-3)
    assert len(np.unique(metrics["final_distance"][3:14])) == 1  # the same episodes, while nothing is learned
    np.testing.assert_array_equal(np.load(data)["observations"], tuned[0].groups[0].loop.offline.ring.obs[:, 0])


@pytest.mark.parametrize("iteration", [20, 25, 65], ids=["offline", "at the boundary", "online"])
def test_resuming_is_exact(tuned, iteration):
    experiment, whole = tuned
    later = [path.name for path in (whole / "checkpoints/wave-0").iterdir() if int(path.name) > iteration]
    shutil.copytree(whole, "run", ignore=shutil.ignore_patterns(*later, "*.pkl"))
    assert Path(f"run/checkpoints/wave-0/{iteration}").is_dir()
    Training(experiment, RunFolder("run"), StopRequest()).run(resume=True, progress=False)
    assert_same_run("run", whole)


def test_regret_counts_every_finished_training_episode(tuned):
    rewards = worldmodel.load(tuned[1])["metrics"]["train_reward"][4:].T.reshape(2, 10, 10)
    stored = np.load(tuned[1] / "checkpoints/wave-0/125/part-0.npz")
    np.testing.assert_allclose(
        worldmodel.load(tuned[1])["metrics"]["regret"][-1], 1 - rewards.any(axis=2).mean(axis=1), atol=1e-6
    )
    assert stored["agent.training.critic.count"].tolist() == [90, 90]  # reset on entry


def test_the_curve_shows_both_phases(tuned):
    axes = worldmodel.plot(tuned[1]).axes[0]
    assert (axes.lines[0].get_xdata()[:5].tolist(), "offline" in axes.get_xlabel()) == ([-25, -15, -5, 0, 1], True)


def test_one_copy_serves_every_set_up_and_every_cpu_device(data):
    experiment = Experiment(rebrac(data, num_seeds=3, sweep={"agent.policy_delay": [1, 2]}))
    arrays = [experiment.program(group, 3).offline.ring.obs for group in experiment.groups]
    assert [len(array.addressable_shards) for array in arrays] == [3, 3]
    assert len({shard.data.unsafe_buffer_pointer() for array in arrays for shard in array.addressable_shards}) == 1


@pytest.mark.parametrize(("share", "online"), [(0, 0), (0.29, 29), (0.555, 55), (1, 100)])
def test_a_mixed_batch(data, share, online):
    loop = Experiment(rebrac(data, agent={"batch_size": 100, "use_calibration": True})).groups[0].loop
    offline = jax.device_put(loop.offline)
    new = jax.tree.map(lambda x: np.repeat(x[:1], 100, 0), offline.ring)._replace(
        reward=np.full((100, 1), 7.0), extras=None
    )
    batch = mixed(loop.agent.sampler, jax.random.key(0), new, offline, np.float32(share), None)
    is_new = np.asarray(batch.reward == 7)
    assert (is_new.sum(), abs(is_new[:50].sum() - online / 2) <= 1) == (online, True)
    np.testing.assert_array_equal(batch.extras.return_to_go == -np.inf, is_new)
    assert not batch.extras.has_next_action[is_new].any()


def test_hindsight_takes_its_goals_from_the_datasets_own_episodes(data):
    loop = Experiment(rebrac(data, agent={"batch_size": 200, "her": {"strategy": "final"}})).groups[0].loop
    offline, rows = jax.device_put(loop.offline), line_data()
    batch = loop.agent.sampler(
        jax.random.key(0), offline.ring, Cursor(0, 40), offline.episode_index, {"her": {"fraction": 1}}
    )
    drawn = (np.asarray(batch.action[:, 0]) == rows["actions"].T).argmax(axis=1)
    np.testing.assert_array_equal(batch.obs[:, 0, 1], rows["next_observations"][drawn // 5 * 5 + 4, 0])


def test_a_world_model_learns_with_no_environment_and_is_used_without_its_dataset(cli):
    np.savez("data.npz", **line_data(400))
    config = tiny(
        "observation",
        agent={"learner": {"kind": "actor_critic"}, "horizon": 2, "batch_size": 32},
        agent__model__lr=0.01,
    )
    config = config | {
        "env": None,
        "dataset": {"path": "data.npz"},
        "offline_updates": 300,
        "steps": 0,
        "num_seeds": 1,
        "eval": {},
    }
    results = worldmodel.train(config, "run", progress=False)
    assert (results["runs"][0]["status"], np.isnan(results["metrics"]["score"]).all()) == ("ok", True)
    assert results["metrics"]["updates"][:, 0].tolist() == [0, 300]

    np.savez("data.npz", **line_data(200))
    with pytest.raises(InputError, match=r"data\.npz has changed"):
        worldmodel.train(config, "run", resume=True)
    Path("data.npz").unlink()
    model = worldmodel.load_model("run")
    np.testing.assert_allclose(
        model.decode(model.imagine(model.encode([0, 1]), [0.5, -0.8]).states), [[0.5, 1], [-0.3, 1]], atol=0.1
    )
    status, _, error = cli("eval", "run")
    assert (status, "dataset alone" in error) == (2, True)
    assert "no scores" in cli("report", "run", "-o", "report.html")[2]
    wider, narrower = Line(), Line()
    wider.action_space, narrower.action_space = worldmodel.Box(-2, 2, (1,)), worldmodel.Box(-0.5, 0.5, (1,))
    kept, own = (worldmodel.load_policy("run", env=env)(np.eye(2)) for env in (wider, None))
    np.testing.assert_array_equal(kept, own)
    with pytest.raises(InputError, match="the run learned on"):
        worldmodel.load_policy("run", env=narrower)
    assert np.isfinite(worldmodel.evaluate_run("run", overrides={"env.name": Line})["score"]).all()


@pytest.mark.parametrize(
    "config",
    [
        tiny_soft("sac", {"name": Line}),
        tiny_soft("crl", {"name": Line}),
        tiny("rssm", {"name": Line}, agent__learner__kind="actor_critic"),
    ],
    ids=["sac", "crl", "rssm"],
)
def test_other_agents_take_a_dataset(config, data):
    assert (
        "dataset: 0.0 MB, held once"
        in Experiment(config | {"dataset": {"path": data}, "offline_updates": 5}).describe()
    )


def test_calibration_with_negative_rewards_and_timeouts_is_warned(data):
    with pytest.warns(UserWarning, match="needs a lower bound on returns"):
        Experiment(rebrac(data, agent={"use_calibration": True, "reward_shift": -1}))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("rebrac-pendulum", "^dataset.path: required$"),
        (tiny_soft("rebrac"), "dataset.path: required by rebrac"),
        (tiny(offline_updates=5), "dataset.path: required by offline_updates"),
        (tiny_soft("td3", agent__use_calibration=True), "has no effect without a dataset"),
        (tiny(dataset={"path": "x"}, steps=0), "offline_updates: must be at least 1"),
        (tiny(dataset={"path": "x"}) | {"env": None}, "env: required, unless steps is 0"),
        (tiny("perfect", dataset={"path": "x"}), "simulator's states"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_needs_a_dataset_or_cannot_have_one(config, message):
    with pytest.raises(InputError, match=message):
        make_plan(config)


def test_a_dataset_of_another_task_is_refused_before_anything_is_written(data, cli):
    status, _, error = cli("train", "rebrac-pendulum", "--set", f"dataset.path={data}", "-o", "run")
    assert (status, "observations has shape [2]" in error, Path("run").exists()) == (2, True, False)
