import re

import numpy as np
import pytest
from helpers import made_up_results, tiny, trivial
from probes import Drift

import worldmodel
from worldmodel.results.diagnosis import findings

RISING = np.linspace(0, 100, 10)
HEALTHY = {
    **{"score": RISING, "return_std": 5, "q_mean": RISING / 10, "q_loss": 0.1, "model_loss": 1, "train_reward": 0.5},
    **{"replay_lowest_reward": 0, "replay_highest_reward": 1, "replay_terminations": 0},
    **{"open_loop_obs_error": 0.1, "open_loop_repeat_error": 1, "one_step_obs_error": 0.01},
    **{"one_step_repeat_error": 0.1, "policy_reward_imagined": 0.6, "policy_reward_real": 0.5, "not_binary": 0},
}
FALLING = [0, 50, 100, 100, 100, 80, 40, 20, 20, 20]
CONSTANT = dict.fromkeys(("replay_lowest_reward", "replay_highest_reward", "train_reward"), -1)


def results_with(changes, config=None):
    """Run 1 of 2 has the changes."""
    results = made_up_results(config or tiny(steps=1000), lambda *_: 0, 10)
    for name, values in HEALTHY.items():
        curves = np.broadcast_to(values, 10), np.broadcast_to(changes.get(name, values), 10)
        results["metrics"][name] = np.stack(curves, axis=1).astype(float)
    return results


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"q_mean": 10 * RISING}, "the values exploded, to 1e+03, where no return can exceed 10"),
        ({"q_loss": 1e18}, "the values' errors exploded, to 1e+09"),
        ({"model_loss": np.logspace(-1, 8, 10)}, "model_loss exploded, from 0.1 to 1e+08"),
        ({"score": FALLING}, "the score collapsed, from 100 at its best to 20"),
        ({"replay_highest_reward": 0, "train_reward": 0}, "no reward was ever seen"),
        (CONSTANT, "every step paid -1 and no episode terminated"),
        ({"open_loop_obs_error": 2, "one_step_obs_error": 0.2}, "no better than repeating the last observation"),
        ({"policy_reward_imagined": 0.9}, "far more in imagination than in reality (0.9 a step, against 0.5)"),
        ({"score": 3}, "never rose clearly above its start: it began at 3, and ended at 3, where the median run"),
        ({"score": RISING / 30, "return_std": 0}, "ended at 2.963, where the median run ended at 45.93"),
        ({"score": 10 - RISING}, "it began at 10, and ended at -78.89"),
        ({"not_binary": 0.25}, "25.0% of the observations held numbers other than 0 and 1"),
    ],
)
def test_a_fault_is_named_with_its_run_in_the_results_and_the_report(changes, expected):
    (finding,) = findings(results := results_with(changes))
    assert finding.startswith("Run 1: ") and expected in finding
    assert expected in " ".join(worldmodel.report(results).split())


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"score": FALLING, "return_std": [1, 200, 200, 200, 200, 200, 200, 1, 1, 1]},  # the peak may be noise
        {"score": [0, 50, 100, 100, 0, 0, 0, 100, 100, 100]},
        {"q_loss": [1e-9] * 5 + [0.5] * 5},  # the first reward came late
        CONSTANT | {"replay_terminations": 3},
        {"open_loop_obs_error": 2},  # chaos
        {"score": 100},  # good by luck from the start
    ],
)
def test_a_healthy_run_says_nothing(changes):
    assert findings(results_with(changes)) == []


def at_chance(failed, config):
    """40 runs on a task that pays ±1, of which those that have `failed` only ever guess."""
    guesses = np.random.default_rng(0).choice([-1, 1], (40, 10, 256)).mean(axis=2)

    def score(run, progress):
        return np.where((progress < 0.3) | (run["index"] in failed), guesses[run["index"]], 1)

    results = made_up_results(config | {"num_seeds": 40, "eval": {"episodes": 256}}, score, 10)
    results["metrics"]["return_std"] = np.sqrt(1 - results["metrics"]["score"] ** 2)
    return findings(results)


def test_one_run_among_many_that_stays_at_chance_is_named():
    (finding,) = at_chance([17], tiny(steps=1000))
    assert finding.startswith("Run 17: the score never rose") and "the median run ended at 1." in finding


def test_when_no_run_rises_nearly_all_are_named_and_memory_is_suggested():
    (finding,) = at_chance(range(40), tiny(steps=1000))
    assert re.match("Runs 0, 1, 2, 3, 4, 5, 6, 7 and 3[12] more", finding) and "agent.memory" in finding


def test_a_run_is_not_expected_to_rise_before_it_has_learned_or_after_it_was_loaded():
    assert at_chance(range(40), tiny(steps=50)) == []
    results = results_with({"score": 0})
    results["config"]["init_from"] = {"path": "earlier"}
    assert findings(results) == []


@pytest.mark.filterwarnings("ignore:evaluation cut")
def test_training_ends_by_saying_what_went_wrong(capsys):
    (finding,) = worldmodel.train(trivial({"name": Drift}), "run")["meta"]["findings"]
    assert finding.startswith("Runs 0, 1: no reward was ever seen") and finding in capsys.readouterr().err
    assert worldmodel.load("run")["meta"]["findings"] == [finding]


@pytest.mark.parametrize(
    ("model", "advice"),
    [({}, "normalize_data"), ({"encoder": "image"}, "more steps"), ({"obs_loss": "bernoulli"}, "more steps")],
)
def test_standardising_is_advised_only_where_it_would_change_the_observations(model, advice):
    config = tiny("rssm", steps=1000, **{f"agent__model__{name}": value for name, value in model.items()})
    (finding,) = findings(results_with({"open_loop_obs_error": 2, "one_step_obs_error": 0.2}, config))
    assert advice in finding
