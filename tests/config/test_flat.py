import pytest
from helpers import saved

from worldmodel import InputError
from worldmodel.config import trees
from worldmodel.config.loading.plan import make_plan

FLAT = {"environment": "ProcMaze", "env_config": {"grid_size": 3}, "episodic_env": True, "num_steps": 50}


@pytest.mark.parametrize(
    ("file", "model"),
    [
        ("ER", "replay"),
        ("perfect_model", "perfect"),
        ("simple_model", "observation"),
        ("categorical_latent_model", "categorical"),
        ("gaussian_latent_model", "gaussian"),
    ],
)
def test_the_published_configs_are_the_presets(reference, file, model):
    published = make_plan(reference / "published" / f"{file}.json").resolved
    differences = trees.changed_paths(published, make_plan(f"paper-procmaze-{model}-high").resolved)
    # The files spell out what the presets leave to be inferred from the task.
    assert set(differences) <= {"env.episodic", "eval.max_steps", "eval.step_cap", "agent.model.obs_loss"}


@pytest.mark.parametrize(
    ("keys", "path", "value"),
    [
        ({}, "agent.model.kind", "replay"),
        ({"rollout_length": 3}, "agent.model.kind", "perfect"),
        ({"rollout_length": 3, "obs_prediction_weight": 1}, "agent.model.next_obs", "mode"),
        ({"obs_prediction_weight": 1, "latent_type": "tanh_gaussian"}, "agent.model.latent", "tanh_gaussian"),
        ({"target_update_frequency": 10, "updates_per_step": 7}, "agent.learner.target_period", 70),
        ({"alpha_adam": 0.1, "Q_alpha": 0.2}, "agent.learner.lr", 0.1),
        ({"Q_alpha": 0.2, "alpha_adam": 0.1, "latent_type": "gaussian"}, "agent.learner.lr", 0.2),
        ({"double_dqn": True}, "agent.learner.double", True),
        ({"exploration_strat": "epsilon_greedy", "epsilon": 0.3, "softmax_temp": 1}, "agent.learner.epsilon", 0.3),
        ({"latent_type": "gaussian", "rollout_batch_size": 5}, "agent.rollout_batch_size", None),
        (
            {"latent_type": "gaussian", "rollout_batch_size": 5, "seperate_rollout_batch_size": True},
            "agent.rollout_batch_size",
            5,
        ),
        (
            {"latent_type": "gaussian", "binary_obs": False, "learn_obs_variance": True},
            "agent.model.learn_obs_std",
            True,
        ),
        (
            {"latent_type": "gaussian", "binary_obs": True, "learn_obs_variance": True},
            "agent.model.learn_obs_std",
            False,
        ),
    ],
)
def test_translation(keys, path, value):
    assert trees.get(make_plan(FLAT | keys).resolved, path, "absent") == value


def test_set_takes_flat_keys():
    config = make_plan(FLAT, {"num_steps": 7, "env_config.grid_size": 5, "seed": 3}).resolved
    assert (config["steps"], config["env"]["grid_size"], config["seed"]) == (7, 5, 3)


def test_a_nested_config_can_extend_a_flat_one():
    assert make_plan({"extends": saved(FLAT), "sweep": {"env.grid_size": [3, 4]}}).points[1].config.steps == 50


def test_problems_are_named_by_their_flat_keys():
    with pytest.raises(InputError) as refusal:
        make_plan(FLAT | {"num_stpes": 1, "softmax_temp": -1, "save_params": "yes", "num_hidden_units": 0.5})
    keys = [problem.split(":")[0] for problem in refusal.value.problems]
    assert sorted(keys) == ["num_hidden_units", "num_stpes", "save_params", "softmax_temp"]
