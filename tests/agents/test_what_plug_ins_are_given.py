"""A learner's means to imagine, a model's training state, a model with no decoder; and outdated plug-ins."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import plugged
import pytest
from helpers import agent_of, tiny
from probes import Line

import worldmodel
from worldmodel import InputError, extend
from worldmodel.experiment.experiment import Experiment
from worldmodel.replay.replay import Batches
from worldmodel.replay.ring import blank_rows
from worldmodel.trained.forecasting.forecaster import Forecaster

KEY = jax.random.key(0)


def with_parts(model, learner, env=None, **changes):
    config = tiny(env=env, num_seeds=1, **changes)
    return config | {"agent": config["agent"] | {"model": {"kind": model}, "learner": {"kind": learner}}}


class Halving(extend.ImaginingModel):
    """x′ = x / 2 + a, which pays −x′² of the first entry."""

    def step(self, params, state, action, key):
        return state / 2 + action

    def outcomes(self, params, states, actions, next_states):
        return -jnp.square(next_states[..., 0]), jnp.ones(states.shape[:-1])


class Climbing(extend.Learner):
    """Its policy is a = gain · x, and it reports the slope of the imagined return."""

    def init(self, key, features):
        return {"gain": jnp.float32(0.25)}, None

    def act(self, params, hyper, features, key, explore, action_mask):
        return params["gain"] * features[:, :1]

    def update(self, params, state, hyper, experience, updates, key):
        def imagined_return(params):
            rollout = experience.imagine(lambda key, x: self.act(params, hyper, x, key, True, None), key)
            return rollout.rewards.sum(axis=0).mean()

        value, gradient = jax.value_and_grad(imagined_return)(params)
        given = experience.rollout.rewards.sum(axis=0).mean()
        return params, state, {"imagined": value, "slope": gradient["gain"], "given": given}


def test_a_learner_differentiates_through_the_model():
    agent, state = agent_of(with_parts(Halving, Climbing, {"name": Line}, agent={"batch_size": 2, "horizon": 3}))
    starts = blank_rows(agent.task, 2, 1)._replace(obs=jnp.array([[[1.0, 0]], [[3, 0]]]))
    metrics = jax.jit(agent.update)(state, Batches(starts), 0, KEY).metrics
    # With c = 1/2 + gain, the return is −x₀² · Σ c²ᵗ, and the mean of x₀² is 5.
    c, t = 0.75, np.arange(1, 4)
    value, slope = -5 * np.sum(c ** (2 * t)), -5 * np.sum(2 * t * c ** (2 * t - 1))
    assert jax.tree.map(float, metrics) == pytest.approx({"imagined": value, "given": value, "slope": slope}, 1e-5)


class Hidden(extend.TrainedModel):
    """It has no decoder. Its one weight climbs at the rate, and its training state follows that halfway."""

    has_decoder = False

    class Options(extend.TrainedModel.Options):
        normalize_data: bool = False  # which `fit` sets

    def init(self, key):
        return {"w": jnp.ones(())}

    def encode(self, params, obs, key):
        return jnp.ones((len(obs), 1))

    def step(self, params, state, action, key):
        return state

    def outcomes(self, params, states, actions, next_states):
        return 3 * states[..., 0], states[..., 0]

    def initial_state(self, params):
        return {"target": 2 * params["w"]}

    def update_state(self, params, state, hyper):
        return {"target": (state["target"] + params["w"]) / 2}

    def window_loss(self, params, state, hyper, windows, key):
        return extend.WindowLoss(-params["w"], {"target": state["target"]}, windows)


def hidden(env="probes:Constant", **changes):
    config = with_parts(Hidden, plugged.Stubborn, {"name": env}, **changes)
    config["agent"]["model"] |= {"lr": 0.5, "optimiser": {"weight_decay": 0}}
    return config


def test_a_models_training_state_reaches_its_loss_and_follows_each_step():
    agent, state = agent_of(hidden(agent={"model_updates": 2, "batch_size": 1}))
    state, metrics, _ = jax.jit(agent.update)(state, Batches(blank_rows(agent.task, 2, 1)), 0, KEY)
    # The weight goes 1, 1.5, 2; and the target 2, 1.75, 1.875.
    found = state.params["model"]["w"], metrics["target"], state.training["model_state"]["target"]
    np.testing.assert_allclose(found, [2, (2 + 1.75) / 2, 1.875], rtol=1e-4)


@pytest.fixture(scope="module")
def undecoded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undecoded")
    worldmodel.train(hidden(eval__model_errors=True), folder, progress=False)
    return folder


def test_a_loaded_models_training_state_starts_from_the_loaded_parameters(undecoded):
    experiment = Experiment(hidden(init_from={"run": str(undecoded)}))
    loop = experiment.groups[0].loop
    state = loop.start(*loop.identity_spec[:3], experiment.stored_parts[0], None).agent
    found = state.params["model"]["w"], state.training["model_state"]["target"]
    np.testing.assert_allclose(found, [1 + 50 * 0.5, 2 * 26], rtol=1e-4)


def test_a_model_with_no_decoder_logs_the_errors_of_its_rewards_alone(undecoded):
    metrics = worldmodel.load(undecoded)["metrics"]
    errors = {name: values[-1, 0] for name, values in metrics.items() if name.endswith("_error")}
    assert errors == {"open_loop_reward_error": 3 - 1, "open_loop_continuation_error": 0}


GIVEN = {"plug_ins": [Hidden, plugged.Stubborn], "trust_code": True}
LOG = pd.DataFrame({"x": np.sin(range(400)), "u": np.cos(range(400))})
NEED_A_DECODER = {
    "dream": lambda run: worldmodel.dream_run(run, **GIVEN),
    "forecast": lambda run: Forecaster(worldmodel.load_policy(run, **GIVEN)),
    "fit": lambda _: worldmodel.fit(LOG, observations=["x"], actions=["u"], overrides={"agent.model.kind": Hidden}),
    "decode": lambda run: worldmodel.load_model(run, **GIVEN).decode([1.0]),
    "export": lambda run: worldmodel.export(run, "model.onnx", part="model", **GIVEN),
}


@pytest.mark.parametrize("use", NEED_A_DECODER)
def test_what_needs_a_decoder_is_refused_without_one(undecoded, use):
    with pytest.raises(InputError, match="has no decoder"):
        NEED_A_DECODER[use](undecoded)


def test_a_users_reward_of_observations_needs_a_decoder():
    agent, _ = agent_of(hidden())
    scenario = extend.Scenario(reward=lambda obs, *_: obs[..., 0])
    with pytest.raises(InputError, match="has no decoder"):
        agent.model.imagine({}, jnp.ones((1, 1)), jnp.zeros((1, 1), int), KEY, scenario=scenario)


UPDATE = "update must now take (params, state, hyper, experience, updates, key)"


@pytest.mark.parametrize(
    ("part", "method", "arguments", "message"),
    [
        ("learner", "update", "params, state, hyper, rollout, updates, real", UPDATE),
        ("learner", "update", "params, state, hyper, rollout, updates, real, key", UPDATE),
        ("learner", "update", "params, state, hyper, rollout, updates, real, replay", UPDATE),
        ("learner", "update", "params, state, hyper, rollout, updates, real=None, key=None, replay=None", UPDATE),
        ("learner", "update", "params, state, hyper, rollout, *rest", UPDATE),
        ("learner", "act", "params, hyper, features, key, explore", "key, explore, action_mask)"),
        ("learner", "value", "params, features", "value must now take (params, features, action_mask)"),
        ("learner", "logits", "params, hyper, features", "logits must now take (params, hyper, features, action_mask)"),
        ("learner", "feature_gradient", "", "feature_gradient would never be called; write feature_loss"),
        ("model", "window_loss", "params, hyper, windows, key", "must now take (params, state, hyper, windows, key)"),
        ("model", "follow", "params, windows, key", "follow would never be called; rename it to observe_windows"),
        ("model", "arrivals", "params, rows, key", "arrivals would never be called; rename it to features_after"),
        ("", "update_by_priority", "", "update_by_priority would never be called"),
        ("", "state_to_keep", "", "state_to_keep would never be called"),
    ],
)
def test_a_method_of_an_earlier_contract_is_refused_with_its_remedy(part, method, arguments, message):
    methods = {method: eval(f"lambda self, {arguments}: None")}
    if part:
        base = {"learner": extend.DQN, "model": extend.ObservationModel}[part]
        config = tiny("observation", agent={part: {"kind": type("Old", (base,), methods)}})
    else:
        methods |= dict.fromkeys(("init", "act", "update"), lambda *_: None)
        config = tiny() | {"agent": {"kind": type("Old", (extend.Agent,), methods)}}
    with pytest.raises(InputError, match=rf"^agent\.?{part} \(Old\): .*{re.escape(message)}.*CHANGELOG\.md") as refusal:
        Experiment(config)
    assert len(refusal.value.problems) == 1


def test_a_learner_with_every_method_must_still_be_a_learner():
    methods = {name: getattr(plugged.Stubborn, name) for name in ("init", "act", "update")}
    with pytest.raises(InputError, match=r"must be a subclass of worldmodel\.extend's Learner"):
        Experiment(with_parts("observation", type("Old", (plugged.Empty,), methods)))
