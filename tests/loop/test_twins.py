"""One environment without chance, written in JAX and in Python: both loops must make the same run of it."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_trees, tiny, tiny_soft

import worldmodel
from environments import Box, Discrete, Step
from worldmodel import extend
from worldmodel.experiment.experiment import Experiment
from worldmodel.experiment.program import Program
from worldmodel.experiment.wave import wave_of
from worldmodel.runtime.signals import EnvironmentFailure

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MASKS = np.array([[True, True, False], [False, True, True]])  # by the count's parity
LOOP = {"num_envs": 2, "steps_per_iter": 3, "updates_per_iter": 2, "learning_starts": 12, "buffer_size": 40}
EVALUATION = {"episodes": 2, "max_steps": 5}


def outcome(count, action):
    """Episodes last 4 steps, or 5 if the fourth action is low. So they end in the middle of iterations."""
    return count + 1, [(count + 1) / 4, action], (action - 0.5) * count, (count == 3) & (action > 0.5)


class Dial:
    observation_space, action_space = Box(-2, 2, (2,)), Box(-1, 1, (1,))

    def reset(self, key):
        return 0, jnp.zeros(2)

    def step(self, key, count, action):
        count, obs, reward, terminated = outcome(count, action.sum())
        return Step(count, jnp.array(obs, jnp.float32), reward, terminated)


class Switch(Dial):
    action_space = Discrete(3)

    def action_masks(self, count):
        return jnp.asarray(MASKS)[count % 2]


class PythonDial(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-2, 2, (2,)), gymnasium.spaces.Box(-1, 1, (1,))
    steps_left = np.inf  # of all copies, until one fails

    def reset(self, seed=None, options=None):
        self.count = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        PythonDial.steps_left -= 1
        if PythonDial.steps_left < 0:
            raise OSError("unplugged")
        self.count, obs, reward, terminated = outcome(self.count, float(np.sum(action)))
        return np.float32(obs), reward, terminated, False, {}


class PythonSwitch(PythonDial):
    action_space = gymnasium.spaces.Discrete(3)

    def action_masks(self):
        return MASKS[self.count % 2]


class Remembering(extend.Agent):
    """It counts its episode's steps, and stores that count and its action with the row."""

    class Options(extend.Agent.Options):
        splits_over_devices = True

    def init(self, key, hyper):
        return extend.AgentState({"w": jnp.zeros(1)}, hyper, None)

    def initial_carry(self, num_envs):
        return jnp.zeros((num_envs, 1))

    def extras(self, simulator):
        return jnp.zeros((len(jax.tree.leaves(simulator)[0]), 2))

    def act(self, state, carry, timestep, key, explore):
        carry, action = jnp.where(timestep.first[:, None], 0, carry + 1), jax.random.uniform(key, carry.shape)
        return extend.Decision(carry, action, jnp.concatenate([carry, action], axis=1))

    def update(self, state, batch, updates, key):
        return state, {"stored_count": batch.extras[..., 0].mean()}


def started(config, env, devices=1, width=1):
    experiment = Experiment(config | {"env": {"name": env, "max_episode_steps": 5}})
    experiment.try_environments()
    program = Program(experiment.groups[0].loop, experiment.devices[:devices], width)
    return wave_of(program).start(program, experiment.runs)


def same_run(config, envs, **layout):
    """The Python environment's wave after 8 iterations, its replicas, and its metrics."""
    found = []
    for env in envs:
        wave = started(config, env, **layout)
        while wave.iteration < (end := wave.schedule.offline + 8):
            wave.advance(end)
        metrics = wave.setup.without_unflagged(wave.measure(clear=False))
        replicas = list(wave.replicas())
        found.append((metrics, [state._replace(episodes=state.episodes.timestep, metrics=None) for state in replicas]))

    def assert_close(path, x, y):
        np.testing.assert_allclose(x, y, rtol=2e-3, atol=1e-5, err_msg=jax.tree_util.keystr(path))

    jax.tree.map_with_path(assert_close, *found)
    return wave, replicas, metrics


def test_masks_bursts_and_stored_states_after_an_offline_phase_in_vmapped_runs_and_a_failure(monkeypatch):
    worldmodel.collect(tiny(env={"name": Switch}), 20, "data.npz", random=True)
    loop = LOOP | {"random_steps": 6, "bursts": {"share": 0.5, "length": 3, "fade_rewards": 10**9}}
    config = tiny("rssm", agent={"model": {"stored_states": True}, "horizon": 2}, loop=loop, eval=EVALUATION)
    config |= {"dataset": {"path": "data.npz"}, "offline_updates": 3, "num_seeds": 3}
    wave, replicas, _ = same_run(config, (Switch, PythonSwitch), width=2)
    assert len({state.replay.ring.action.tobytes() for state in replicas}) == 3
    for state in replicas:
        ring = state.replay.ring
        assert np.take_along_axis(ring.action_mask, ring.action[..., None], axis=2).all()
        assert state.replay.annotations.states[1:].any(axis=1).all() and state.bursts.rewards > 0
        assert state.agent.training["learner"].optimisers["q"].count == 3 + (8 - 2) * 2

    monkeypatch.setattr(PythonDial, "steps_left", 4 * 2 + 3)  # it fails in the iteration's second step
    with pytest.raises(EnvironmentFailure, match="unplugged"):
        wave.advance(12)
    assert (wave.is_whole, wave.iteration) == (True, 11)
    assert_same_trees(list(wave.replicas()), replicas)


def test_decisions_extras_and_a_carry_in_a_run_that_is_split_over_devices():
    config = tiny(loop=LOOP | {"num_envs": 4, "devices_per_run": 2}, eval=EVALUATION, steps=96)
    config["agent"] = {"kind": Remembering, "batch_size": 8}
    _, replicas, _ = same_run(config, (Dial, PythonDial), devices=2)
    assert len({state.replay.ring.action.tobytes() for state in replicas}) == 2 * 2
    for state in replicas:
        ring = state.replay.ring
        np.testing.assert_array_equal(ring.extras, np.concatenate([4 * ring.obs[..., :1], ring.action], axis=2))


@pytest.mark.thorough
def test_a_population_and_its_selection():
    population = {"size": 3, "pbt": {"every": 36, "episodes": 2}}
    config = tiny_soft("td3", population=population, loop=LOOP | {"buffer_size": 120}, eval=EVALUATION, steps=180)
    _, _, metrics = same_run(config, (Dial, PythonDial), width=2)
    assert (metrics["member_parent"] != np.arange(3)).any(axis=1).all()
