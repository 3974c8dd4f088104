"""The contracts of a model-based agent's parts, tried one call at a time on shapes alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from environments import Discrete
from environments.task import zero_action
from worldmodel.agents.model_based import ModelBasedAgent
from worldmodel.agents.model_training import EXTRA
from worldmodel.config.options.plug_ins import shown_name
from worldmodel.errors import InputError
from worldmodel.expectations import ANY, METRICS, expect, floats, shapes_in_words
from worldmodel.learners.contract import RealSteps
from worldmodel.models.base import BasicModel, ImaginingModel
from worldmodel.models.contract import Percept
from worldmodel.networks.optimiser import Hyper
from worldmodel.planners.contract import Imagination, Planner
from worldmodel.replay.samplers import as_rows

RESERVED_METRICS = {
    *("steps", "updates", "seconds", "replay_rows", "finite", "model_loss", "model_grad_norm"),
    *("score", "return_std", "episode_length", "success_rate"),
    *("train_reward", "train_return", "train_episodes", "regret"),
}


def check_plug_ins(agent: ModelBasedAgent, hyper: Hyper, decodes: bool) -> None:
    trial = _Trial(agent, hyper)
    trial.model()
    if decodes and agent.trainer.learns:
        trial.decoder()
    trial.extra_losses()
    trial.learner()
    if agent.planner:
        trial.planner()


class _Trial:
    """Each part is tried on what the earlier ones gave, with the batch sizes of training."""

    def __init__(self, agent: ModelBasedAgent, hyper: Hyper) -> None:
        self.agent, self.hyper, self.key = agent, hyper, jax.eval_shape(jax.random.key, 0)
        self.shape = agent.options.batch_size, agent.options.window_length
        self.size = self.shape[0] * self.shape[1]
        action = zero_action(agent.task.action_space)
        self.actions = jax.ShapeDtypeStruct((self.size, *action.shape), action.dtype)
        self.params: dict[str, Any] = {}
        self.metrics = set(RESERVED_METRICS)

    def model(self) -> None:
        agent, model, key, size = self.agent, self.agent.model, self.key, self.size
        call = self._caller("model", model, BasicModel)
        params = self.params["model"] = call("init(key)", [key], ANY, "a dict of parameters")
        if not isinstance(params, dict):
            raise InputError(
                f"{self._who('model')}: init(key) must give a dict of parameters, not {shapes_in_words(params)}"
            )
        if agent.trainer.learns and not {"lr", "optimiser"} <= set(self.hyper["model"]):
            raise InputError(f"{self._who('model')}: its Options must be a subclass of TrainedModel.Options")

        windows = jax.eval_shape(partial(agent.trainer.blank_windows, self.shape))
        if not agent.task.on_host:
            extras = jax.eval_shape(lambda key: model.extras(agent.task.batch(size).reset(key)[0]), key)
            by_window = jax.tree.map(lambda x: x.update(shape=self.shape + x.shape[1:]), extras)
            windows = windows._replace(extras=by_window)
        self.percept = jax.eval_shape(
            lambda rows: Percept(rows.obs, rows.action, rows.terminated, rows.extras), jax.eval_shape(as_rows, windows)
        )
        self.carry = expect(self._who("model"), lambda: model.initial_carry(size), (), ANY, "an initial carry")
        observing = "observe(params, carry, percept, key)", [params, self.carry, self.percept, key]
        self.features = call(*observing, (self.carry, ANY), "the next carry and the features")[1]
        if any(x.ndim != 2 or len(x) != size for x in jax.tree.leaves(self.features)):
            raise InputError(
                f"{self._who('model')}: its features (from encode, or observe) must be [B, F], here [{size}, F], "
                f"but they are {shapes_in_words(self.features)}"
            )
        self.followed = call("follow(params, windows, key)", [params, windows, key], ANY, "the windows")
        rows = jax.eval_shape(as_rows, self.followed)
        self.state = state = call("starts(params, rows, key)", [params, rows, key], ANY, "a state for each row")
        if isinstance(model, ImaginingModel):
            call("step(params, state, action, key)", [params, state, self.actions, key], state, "the next state")
            call("features(state)", [state], self.features, "the features [B, F] that acting sees")
            for leading in ((), (2,)):
                steps = jax.tree.map(
                    lambda x, leading=leading: x.update(shape=leading + x.shape), (state, self.actions)
                )
                signature, numbers = "outcomes(params, states, actions, next_states)", floats(*leading, size)
                meaning = "rewards and continuations with the states' leading axes"
                call(signature, [params, *steps, steps[0]], (numbers, numbers), meaning)
        if agent.trainer.learns:
            arguments = [params, self.hyper["model"], rows, key]
            loss = call("loss(params, hyper, rows, key)", arguments, (floats(), METRICS), "a loss and metrics")
            self._check_names("model", loss[1])

    def decoder(self) -> None:
        features = jax.tree.map(lambda x: x.update(shape=(2, *x.shape)), self.features)
        meaning = "flat observations for any leading axes (only dreams and eval.model_errors need them)"
        wanted, call = floats(2, self.size, self.agent.model.obs_size), self._caller("model", self.agent.model)
        call("decode(params, features)", [self.params["model"], features], wanted, meaning)

    def extra_losses(self) -> None:
        extra, key = self.agent.trainer.extra, self.key
        if not extra.losses:
            return
        arguments = self.params["model"], self.followed, key
        batch = expect(f"{self._who('model')}: differentiable_states", extra.batch, arguments, ANY, "three [B, F]")
        for label, loss in extra.losses.items():
            call = self._caller(f"model.{EXTRA}.{label}", loss)
            params = call("init(key, batch)", [key, batch], ANY, "its parameters")
            given = [params, self.hyper["model"][EXTRA][label], batch, key]
            call("__call__(params, hyper, batch, key)", given, (floats(), METRICS), "a loss and metrics")

    def learner(self) -> None:
        agent, key, features, hyper = self.agent, self.key, self.features, self.hyper["learner"]
        call = self._caller("learner", agent.learner)
        params, state = call("init(key, features)", [key, features], (ANY, ANY), "parameters and a training state")
        self.params["learner"] = params
        for explore in (True, False):
            signature = "act(params, hyper, features, key, explore)"
            call(signature, [params, hyper, features, key], self.actions, "actions [B, ...]", explore)

        def roll_out(params: Any, starts: Any, key: Array) -> Any:
            actions = jnp.zeros(self.actions.shape, self.actions.dtype)
            return agent.model.rollout(params, starts, lambda *_: actions, agent.options.horizon, key)

        arguments = self.params["model"], self.state, key
        rollout = expect(f"{self._who('model')}: rollout", roll_out, arguments, ANY, "a Rollout")
        real = RealSteps(self.followed.reward, self.followed.terminated, self.followed.truncated, features)
        updated = call(
            "update(params, state, hyper, rollout, updates, real)",
            [params, state, hyper, rollout, jnp.int32(0), real],
            (params, state, METRICS),
            "parameters and a state like those it was given, and metrics",
        )
        self._check_names("learner", updated[2])

    def planner(self) -> None:
        agent, planner, space = self.agent, self.agent.planner, self.agent.task.action_space
        self._caller("planner", planner, Planner)
        if not isinstance(agent.model, ImaginingModel):
            raise InputError(f"{self._who('model')}: must be an ImaginingModel, for the planner to search it")
        if "gamma" not in self.hyper["learner"]:
            raise InputError(f"{self._who('learner')}: a planner needs its discount; declare `gamma: Probability`")
        call, params = self._caller("learner", agent.learner), self.params["learner"]
        call("value(params, features)", [params, self.features], floats(self.size), "the planner's values [B]")
        if agent.options.value_at("planner.kind") == "mcts" and isinstance(space, Discrete):
            arguments = [params, self.hyper["learner"], self.features]
            call("logits(params, hyper, features)", arguments, floats(self.size, space.n), "the planner's prior [B, A]")
        arguments = [self.carry, self.features, self.percept]
        self._caller("model", agent.model)("present_state(carry, features, percept)", arguments, self.state, "a state")

        def act(params: Any, hyper: Hyper, state: Any, memory: Any, key: Array, explore: bool) -> Any:
            world = Imagination(agent.model, agent.learner, params, hyper["learner"])
            return planner and planner.act(world, hyper["planner"], state, memory, key, explore)

        who = f"{self._who('planner')}: "
        memory = expect(who + "initial_memory", lambda: planner and planner.initial_memory(self.size), (), ANY, "one")
        for explore in (True, False):
            expect(
                who + "act(world, hyper, state, memory, key, explore)",
                partial(act, explore=explore),
                (self.params, self.hyper, self.state, memory, self.key),
                (memory, self.actions),
                "the next memory and actions [E, ...]",
            )

    def _who(self, path: str) -> str:
        section = self.agent.options.value_at(path)
        return f"agent.{path} ({shown_name(section.kind)})"

    def _caller(self, path: str, part: Any, base: type = object) -> Callable[..., Any]:
        if not isinstance(part, base):
            wanted = "ImaginingModel or TrainedModel" if base is BasicModel else base.__name__
            raise InputError(f"{self._who(path)}: must be a subclass of worldmodel.extend's {wanted}")

        def call(signature: str, arguments: list[Any], wanted: Any, meaning: str, *static: Any) -> Any:
            if (method := getattr(part, signature.partition("(")[0], None)) is None:
                raise InputError(f"{self._who(path)}: needs a method {signature}, which gives {meaning}")
            who = f"{self._who(path)}: {signature}"
            return expect(who, lambda *traced: method(*traced, *static), tuple(arguments), wanted, meaning)

        return call

    def _check_names(self, path: str, metrics: dict[str, Any]) -> None:
        for name in metrics:
            if name in self.metrics or name.startswith(("member_", "extra_", "env_", "open_loop_")):
                raise InputError(f"{self._who(path)}: the results already have a metric {name!r}; choose another name")
        self.metrics |= set(metrics)
