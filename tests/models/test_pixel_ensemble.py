import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import agent_of, assert_same_run, play, stopping_at, tiny

import worldmodel
from worldmodel import InputError
from worldmodel.maths.pytrees import by_time, indexed
from worldmodel.models.contract import TimeStep
from worldmodel.networks.contrast import balanced_error, contrast, from_contrast, no_background, update_background
from worldmodel.replay.samplers import as_windows
from worldmodel.trained.dream import dreaming

KEY = jax.random.key(0)
MODEL = {"encoder": "image", "image": {"depth": 1, "patch": 4}, "embedding": 6, "memory": {"units": 4, "latents": 2}}
CATCH = {"name": "gymnax/Catch-bsuite", "pixels": 32}


def test_the_background_keeps_no_trace_of_what_passed_and_then_stays():
    pictures = np.where(np.arange(600)[:, None] % 10 == np.arange(10)[None], 0.5, -0.3).astype(np.float32)
    background = update_background(no_background(10), pictures)
    np.testing.assert_allclose(background["median"], -0.3, atol=1e-3)
    np.testing.assert_array_equal(update_background(background, 0 * pictures)["median"], background["median"])


def test_contrast_lifts_a_faint_difference_and_can_be_undone():
    background, pictures = {"median": jnp.full(4, -0.4)}, jnp.array([[-0.4, -0.37, -0.43, 0.5]])
    found = contrast(background, pictures)
    np.testing.assert_allclose(found, [[0, 0.28, -0.28, 0.9 + 0.45 / 0.93]], atol=1e-5)
    np.testing.assert_allclose(from_contrast(background, found), pictures, atol=1e-5)


def test_an_error_counts_for_more_where_few_pixels_have_that_contrast():
    contrasts = jnp.array([[0.5] * 9 + [0.0] * 384 + [1.3] * 7])
    errors = [balanced_error(contrasts.at[0, pixel].add(2), contrasts) for pixel in (0, 9)]
    np.testing.assert_allclose(errors, [4 * np.sqrt(400 / 25), 4 * np.sqrt(400 / 400)], rtol=1e-5)


def test_a_window_that_crosses_episodes_is_observed_as_acting_would():
    agent, state = agent_of(tiny("ensemble", CATCH, agent__model=MODEL, agent__window_length=4))
    rows, model = jax.tree.map(jnp.asarray, play(agent.task, 24)), agent.model
    params, windows = model.on_rows(state.params["model"], rows), as_windows(rows, 2)
    assert windows.terminated[:, :-1].any(axis=1).all()
    states, carry = jax.jit(model.observe_windows)(params, windows, KEY).extras.before, model.initial_carry(2)
    for time in range(12):
        carry, _ = jax.jit(model.observe)(params, carry, indexed(by_time(TimeStep.of(windows)), time), KEY)
        np.testing.assert_allclose(carry, states[:, time], atol=1e-4)


def test_it_needs_a_memory():
    with pytest.raises(InputError, match=r"agent.model.encoder: needs agent.model.memory"):
        agent_of(tiny("ensemble", CATCH, agent__model=MODEL | {"memory": None}))


@pytest.mark.thorough
def test_it_trains_resumes_and_dreams(monkeypatch):
    config = tiny("ensemble", CATCH, agent__model=MODEL, agent__window_length=4, num_seeds=1)
    worldmodel.train(config, "whole", progress=False)
    worldmodel.train(config, "run", on_eval=stopping_at(20), progress=False)
    worldmodel.train(config, "run", resume=True, progress=False)
    assert_same_run("run", "whole")
    monkeypatch.setattr(dreaming, "EPISODES_OF_IMAGES", 2)
    assert worldmodel.dream_run("run", "dream", horizon=2, context=1)["episodes"] == 2
