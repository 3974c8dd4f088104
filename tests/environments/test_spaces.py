"""The translation of spaces, on worked examples."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from helpers import play, tiny
from stored_tasks import Drifting

import worldmodel
from environments import Box, Discrete, EnvError, MultiBinary, MultiDiscrete, Step
from environments.contract import as_space
from environments.spaces.actions import Actions
from environments.spaces.frames import Frames
from environments.spaces.masks import find_masks
from environments.spaces.observations import Observations, labels_of
from environments.spaces.spaces import Spaces
from environments.task import SpacesTask
from worldmodel import InputError
from worldmodel.config.options.schema import EnvOptions
from worldmodel.loop.tasks import build_task


def test_entries_keep_their_order_names_and_shapes():
    arm = spaces.Dict(joints=spaces.Box(0, 9, (2, 1)), gear=spaces.Discrete(2, start=4))
    observations = Observations(as_space(spaces.Dict(stock=spaces.Box(0, 9), note=spaces.Text(5), arm=arm)))
    flat = observations.encode({"arm": {"gear": 5, "joints": [[2], [3]]}, "stock": [7], "note": "hello"})
    assert (flat.tolist(), list(observations.left_out)) == ([7, 2, 3, 0, 1], ["note"])
    assert {name: x.shape for name, x in observations.entries.items()} == {
        "stock": (1,),
        "arm": (4,),
        "arm.joints": (2, 1),
        "arm.gear": (2,),
    }
    assert labels_of(observations, observations.entries, 5) == [
        "stock",
        "arm.joints[0, 0]",
        "arm.joints[1, 0]",
        "arm.gear = 4",
        "arm.gear = 5",
    ]


def test_whole_actions_are_listed_or_rounded_as_the_agent_needs():
    own = MultiDiscrete([2, 3], [10, -1])
    listed, rounded = Actions(own), Actions(own, discrete=False)
    assert listed.to_env(np.arange(6)).tolist() == [[10, -1], [10, 0], [10, 1], [11, -1], [11, 0], [11, 1]]
    assert (rounded.space.low.tolist(), rounded.space.high.tolist()) == ([9.5, -1.5], [11.5, 1.5])
    assert rounded.to_env(np.float32([[9.5, -0.6], [11.5, 0.4]])).tolist() == [[10, -1], [11, 0]]
    assert Actions(Box(-1, 1, (1,), "int64")).to_env(np.float32([[-0.7], [0.2], [0.7]])).tolist() == [[-1], [0], [1]]


@pytest.mark.parametrize(
    ("space", "discrete", "message"),
    [
        (Box(-np.inf, 1, (2,)), None, r"need finite bounds.*Box\(-1, 1, \(2,\)\)"),
        (Box(0, 2**31, (1,), "int64"), None, "whole actions need bounds within"),
        (MultiBinary(40), True, "more than 4,096 combinations"),
    ],
)
def test_actions_that_no_agent_can_take(space, discrete, message):
    with pytest.raises(EnvError, match=message):
        Actions(space, discrete)


def test_a_mask_of_each_number_rules_out_combinations_and_moves_rounded_actions():
    own, mask, plain = MultiDiscrete([2, 3]), ([0, 1], [1, 0, 1]), Observations(Box(0, 1, (1,)))
    listed, rounded = (find_masks(Actions(own, discrete), plain, mask) for discrete in (True, False))
    assert np.flatnonzero(listed.of_agent(listed.read(mask))).tolist() == [3, 5]
    assert rounded.enforced(np.float32([[0, 1.2], [1, 0.9]]), np.stack([rounded.read(mask)] * 2)).tolist() == [
        [1, 2],
        [1, 0],
    ]
    switches = find_masks(Actions(MultiBinary(3)), plain, np.int8([2, 2, 2]))  # 0 and 1 force a switch, as in Gymnasium
    assert np.flatnonzero(switches.of_agent(switches.read(np.int8([1, 2, 0])))).tolist() == [0b100, 0b110]


def test_frames_of_a_grid_become_channels_whether_or_not_it_is_flat():
    first, second = np.arange(8).reshape(2, 2, 2), 10 + np.arange(8).reshape(2, 2, 2)
    shaped, flat = Frames(2, (2, 2, 2)), Frames(2, (8,), channels=2)
    stack = shaped.pushed(shaped.first(first), second)
    assert (stack.shape, stack[0, 1].tolist(), shaped.newest(stack).tolist()) == (
        (2, 2, 4),
        [2, 3, 12, 13],
        second.tolist(),
    )
    assert flat.pushed(flat.first(first.ravel()), second.ravel()).tolist() == stack.ravel().tolist()


class Gauges:
    """In JAX, with nested observations, and actions from 1."""

    time_limit = 3
    action_space = Discrete(2, start=1)

    def __init__(self, backwards=False):
        entries = [("tank", {"level": Box(0, 9, ())}), ("gear", Discrete(2, start=1))]
        self.observation_space = dict(entries[::-1] if backwards else entries)

    def reset(self, key):
        return 0.0, {"gear": 1, "tank": {"level": jnp.zeros(())}}

    def step(self, key, level, action):
        return Step(level + action, {"gear": action, "tank": {"level": level + action}}, 1.0 * action, False)


class OwnStack(Gauges):
    def __init__(self, frame_stack=1):
        super().__init__()
        self.frame_stack = frame_stack


def test_a_stack_starts_anew_with_each_episode():
    rows = play(build_task(EnvOptions(name=Gauges, frame_stack=2)), 4, [1, 0, 1, 1])
    assert rows.obs.tolist() == [[0, 1, 0, 0, 1, 0], [0, 1, 0, 2, 0, 1], [2, 0, 1, 3, 1, 0], [0, 1, 0, 0, 1, 0]]
    assert (rows.next_obs[2].tolist(), rows.reward.tolist()) == ([3, 1, 0, 5, 0, 1], [2, 1, 2, 2])


def test_an_environments_own_option_comes_first_and_ours_is_under_wrap():
    task = build_task(EnvOptions(name=OwnStack, frame_stack=5, wrap={"frame_stack": 2}))
    assert (task.env.frame_stack, task.obs_spec.shape) == (5, (6,))
    for options, message in [({"frame_stack": 0}, "env.frame_stack"), ({"workers": 2}, "is for Python environments")]:
        with pytest.raises(InputError, match=message):
            build_task(EnvOptions(name=Gauges, **options))


def test_a_policy_stacks_frames_itself_and_a_dream_names_its_curves(monkeypatch):
    config = tiny("observation", {"name": Gauges, "frame_stack": 2}, num_seeds=1, steps=20)
    worldmodel.train(config, "run", progress=False)
    policy = worldmodel.load_policy("run", env=Gauges)
    memory, _ = policy.step(None, {"gear": 1, "tank": {"level": 0}}, key := jax.random.key(0))
    memory, action = policy.step(memory, {"gear": 2, "tank": {"level": 2}}, key)
    assert (memory[2].tolist(), int(action)) == ([[0, 1, 0, 2, 0, 1]], policy(np.float32([0, 1, 0, 2, 0, 1])))
    assert policy.step(memory, [7, 1, 0], key, first=True)[0][2].tolist() == [[7, 1, 0, 7, 1, 0]]

    drawn = []
    monkeypatch.setattr("worldmodel.trained.dream.dreaming.save_figure", lambda figure, *_: drawn.append(figure))
    report = worldmodel.dream_run("run", "dream", actions="2,1", context=1, episodes=2, overrides={"env.name": Gauges})
    assert report["actions"] == [2, 1]
    assert [axes.get_title() for axes in drawn[1].axes] == ["tank.level", "gear = 1", "gear = 2", "reward"]


def test_an_evaluations_environment_may_not_shuffle_the_entries():
    with pytest.raises(InputError, match=r"eval.env: its observations have the order gear, tank.level"):
        worldmodel.train(tiny(env={"name": Gauges}, eval__env={"name": Gauges, "backwards": True}))


def test_a_task_can_be_made_from_stored_spaces_alone():
    task = build_task(EnvOptions(name=Gauges, frame_stack=2))
    alone = SpacesTask(Spaces.from_json(task.spaces.to_json()))
    assert (alone.obs_spec, alone.obs_entries, alone.env) == (task.obs_spec, task.obs_entries, None)
    assert (alone.action_space, alone.frames.count) == (task.action_space, 2)


@pytest.mark.parametrize(
    "constructor", [{}, {"__init__": lambda self, **options: Drifting.info(self, **options) or None}]
)
def test_a_registered_environment_that_takes_no_frame_stack_gets_ours(constructor, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Plain-v0", type("Plain", (Drifting,), constructor))
    monkeypatch.setitem(gymnasium.registry, "Plain-v0", spec)
    assert build_task(EnvOptions(name="gymnasium/Plain-v0", frame_stack=2)).obs_spec.shape == (6,)
