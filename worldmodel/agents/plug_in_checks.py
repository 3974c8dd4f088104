"""The contracts of an agent, or of a model-based agent's parts, tried one call at a time on shapes alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from environments import Discrete
from worldmodel.agents.contract import Agent, AgentState, Stage, Update, decide
from worldmodel.agents.model_based import ModelBasedAgent
from worldmodel.config.options.plug_ins import shown_name
from worldmodel.config.options.section import PlugInOptions
from worldmodel.errors import InputError
from worldmodel.learners.contract import Experience, Learner
from worldmodel.maths.pytrees import Hyper, Params
from worldmodel.migrations.plug_ins import refuse_outdated
from worldmodel.models.contract import Model, TimeStep, TrainedModel, WindowLoss, imagines
from worldmodel.models.extra_losses import EXTRA
from worldmodel.models.masks import MASK_MODEL
from worldmodel.models.rollouts import ImaginedStep
from worldmodel.planners.contract import Planner
from worldmodel.replay.replay import Batches
from worldmodel.replay.ring import Transition, blank_rows
from worldmodel.replay.samplers import as_rows, as_windows
from worldmodel.runtime.user_code import ANY, METRICS, expect, floats, shapes_in_words

RESERVED_METRICS = {
    *("steps", "updates", "seconds", "replay_rows", "finite", "fault", "model_loss", "model_grad_norm"),
    *("score", "return_std", "episode_length", "success_rate"),
    *("train_reward", "train_return", "train_episodes", "regret"),
}


def check_plug_ins(agent: Agent, hyper: Hyper, decodes: bool) -> None:
    refuse_outdated("agent", agent)
    if isinstance(agent.options, PlugInOptions):
        _AgentTrial(agent, hyper).whole()
    if not isinstance(agent, ModelBasedAgent):
        return
    refuse_outdated("agent.model", agent.model)
    refuse_outdated("agent.learner", agent.learner)
    trial = _PartsTrial(agent, hyper)
    trial.model()
    if agent.trainer:
        trial.losses()
    if decodes and agent.trainer and agent.model.has_decoder:
        trial.decoder()
    trial.learner()
    if agent.planner:
        trial.planner()


class _Trial:
    """Each call is tried on what the earlier ones gave, with the batch sizes of training."""

    def __init__(self, agent: Any, hyper: Hyper) -> None:
        self.agent, self.hyper, self.key = agent, hyper, jax.eval_shape(jax.random.key, 0)
        self.shape = agent.options.batch_size, agent.options.rows_per_window()
        self.size = self.shape[0] * self.shape[1]
        self.actions = jax.eval_shape(lambda: blank_rows(agent.task, self.size).action)
        self.params: dict[str, Params] = {}
        self.metrics = set(RESERVED_METRICS)

    def _windows(self, path: str) -> tuple[Transition, TimeStep]:
        """The shapes of a batch, with the extras that the agent stores; and of its rows as one time step."""

        def make(key: Array) -> tuple[Transition, TimeStep]:
            task = self.agent.task
            rows = blank_rows(task, self.size)._replace(
                extras=self.agent.extras(task.batch(self.size).traceable_reset(key)[0])
            )
            timestep = TimeStep(rows.obs, rows.action, rows.terminated, rows.extras, rows.action_mask)
            return as_windows(rows, self.shape[0]), timestep

        return expect(f"{self._who(path)}: extras(simulator)", make, (self.key,), ANY, "arrays [E, ...], or None")

    def _who(self, path: str) -> str:
        section = self.agent.options.value_at(path) if path else self.agent.options
        return f"agent{'.' * bool(path)}{path} ({shown_name(section.kind)})"

    def _caller(self, path: str, part: Any, base: type = object) -> Callable[..., Any]:
        if not isinstance(part, base):
            wanted = "ImaginingModel or TrainedModel" if base is Model else base.__name__
            raise InputError(f"{self._who(path)}: must be a subclass of worldmodel.extend's {wanted}")

        def call(signature: str, arguments: list[Any], wanted: Any, meaning: str, **static: Any) -> Any:
            if (method := getattr(part, signature.partition("(")[0], None)) is None:
                raise InputError(f"{self._who(path)}: needs a method {signature}, which gives {meaning}")

            def called(*traced: Any) -> Any:
                given = iter(traced)
                names = signature.partition("(")[2].removesuffix(")").split(", ")
                return method(*(static[name] if name in static else next(given) for name in names))

            return expect(f"{self._who(path)}: {signature}", called, tuple(arguments), wanted, meaning)

        return call

    def _check_names(self, path: str, metrics: dict[str, Any]) -> None:
        for name in metrics:
            if name in self.metrics or name.startswith(("member_", "extra_", "env_", "open_loop_")):
                raise InputError(f"{self._who(path)}: the results already have a metric {name!r}; choose another name")
        self.metrics |= set(metrics)


class _AgentTrial(_Trial):
    def whole(self) -> None:
        call, key = self._caller("", self.agent), self.key
        state = call("init(key, hyper)", [key, self.hyper], ANY, "an AgentState")
        if not (isinstance(state, AgentState) and isinstance(state.params, dict) and isinstance(state.hyper, dict)):
            raise InputError(
                f"{self._who('')}: init(key, hyper) must give AgentState(a dict of parameters, hyper, the rest), "
                f"but it gave {shapes_in_words(state)}"
            )
        for leaf in jax.tree.leaves(state.params, is_leaf=lambda x: type(x) not in (dict, list, tuple, type(None))):
            if not isinstance(leaf, jax.ShapeDtypeStruct):
                reason = f"are stored as plain data, so they cannot hold a {type(leaf).__name__}; use a dict"
                raise InputError(f"{self._who('')}: its parameters {reason}")
        if imagines(self.agent.model) and "model" not in state.params:
            raise InputError(f'{self._who("")}: the parameters of its `model` must be params["model"]')
        windows, timestep = self._windows("")
        carry = call("initial_carry(num_envs)", [], ANY, "a carry", num_envs=self.size)
        if self.agent.options.joins_populations and jax.tree.leaves((carry, timestep.extras)):
            raise InputError(f"{self._who('')}: declares joins_populations, but a member can have no carry or extras")
        for explore in (True, False):
            expect(
                f"{self._who('')}: act(state, carry, timestep, key, explore)",
                partial(decide, self.agent, explore=explore),
                (state._replace(training=None), carry, timestep, key),
                (carry, self.actions, timestep.extras),
                "the next carry, actions [E, ...] and any extras, without reading state.training",
            )
        meaning = "a state like the one that it was given"
        rows = jax.eval_shape(as_rows, windows._replace(extras=None))
        call("on_rows(state, rows)", [state, rows], state, meaning)
        call("on_stage(state, stage)", [state, Stage(jnp.bool(True), jnp.bool(True), jnp.zeros(()))], state, meaning)
        updated = expect(
            f"{self._who('')}: update(state, batch, updates, key)",
            lambda *given: Update(*self.agent.update(*given))[:2],
            (state, self._batch(windows), jnp.int32(0), key),
            (state, METRICS),
            f"{meaning}, and metrics",
        )
        self._check_names("", updated[1])

    def _batch(self, windows: Transition) -> Transition | Batches:
        if (sizes := self.agent.batch_sizes) is None:
            return windows

        def resized(count: int) -> Any:
            return jax.tree.map(lambda x: x.update(shape=(count, *x.shape[1:])), windows) if count else None

        weights: Any = None if sizes.priority_share is None else floats(sizes.model)
        return Batches(resized(sizes.model), resized(sizes.starts), resized(sizes.real), weights)


class _PartsTrial(_Trial):
    def model(self) -> None:
        model, key, size = self.agent.model, self.key, self.size
        call = self._caller("model", model, Model)
        params = self.params["model"] = call("init(key)", [key], ANY, "a dict of parameters")
        if not isinstance(params, dict):
            raise InputError(
                f"{self._who('model')}: init(key) must give a dict of parameters, not {shapes_in_words(params)}"
            )

        self.windows, self.timestep = windows, _ = self._windows("model")
        self.carry = expect(self._who("model"), lambda: model.initial_carry(size), (), ANY, "an initial carry")
        observing = "observe(params, carry, timestep, key)", [params, self.carry, self.timestep, key]
        self.features = call(*observing, (self.carry, ANY), "the next carry and the features")[1]
        if any(x.ndim != 2 or len(x) != size for x in jax.tree.leaves(self.features)):
            raise InputError(
                f"{self._who('model')}: its features (from encode, or observe) must be [B, F], here [{size}, F], "
                f"but they are {shapes_in_words(self.features)}"
            )
        self.observed = call("observe_windows(params, windows, key)", [params, windows, key], ANY, "the windows")
        rows = jax.eval_shape(as_rows, self.observed)
        self.state = state = call("starts(params, rows, key)", [params, rows, key], ANY, "a state for each row")
        if imagines(model):
            call("step(params, state, action, key)", [params, state, self.actions, key], state, "the next state")
            call("features(state)", [state], self.features, "the features [B, F] that acting sees")
            for leading in ((), (2,)):
                steps = jax.tree.map(
                    lambda x, leading=leading: x.update(shape=leading + x.shape), (state, self.actions)
                )
                signature, numbers = "outcomes(params, states, actions, next_states)", floats(*leading, size)
                meaning = "rewards and continuations with the states' leading axes"
                call(signature, [params, *steps, steps[0]], (numbers, numbers), meaning)
            expect(
                f"{self._who('model')}: imagine_step(params, hyper, state, action, key)",
                lambda *given: tuple(ImaginedStep(*model.imagine_step(*given))[:3]),
                (params, self.hyper["model"], state, self.actions, key),
                (state, floats(size), floats(size)),
                "an ImaginedStep, which begins with the next state, rewards and continuations",
            )

    def losses(self) -> None:
        model, params, hyper, key = self.agent.model, self.params["model"], self.hyper["model"], self.key
        call = self._caller("model", model)
        if not {"lr", "optimiser"} <= set(hyper):
            raise InputError(f"{self._who('model')}: its Options must be a subclass of TrainedModel.Options")
        state = call("initial_state(params)", [params], ANY, "a training state")
        call("update_state(params, state, hyper)", [params, state, hyper], state, "a state like the one it was given")
        if type(model).window_loss is TrainedModel.window_loss:
            arguments = [params, hyper, jax.eval_shape(as_rows, self.observed), key]
            loss = call("loss(params, hyper, rows, key)", arguments, (floats(), METRICS), "a loss and metrics")
        else:
            signature = "window_loss(params, state, hyper, windows, key)"
            meaning = "a loss, metrics, and the windows as observe_windows gives them"
            loss = WindowLoss(*call(signature, [params, state, hyper, self.windows, key], (ANY, ANY, ANY), meaning))
            if {x.shape for x in jax.tree.leaves(loss[:2])} - {(), self.shape[:1]}:
                raise InputError(f"{self._who('model')}: window_loss must give scalars, or one value for each window")
            structures: list[Any] = [jax.tree.structure(x) for x in (loss.observed, self.observed)]
            if structures[0] != structures[1]:
                raise InputError(f"{self._who('model')}: {signature} must give {meaning}, with the model's states")
        self._check_names("model", loss[1])
        self._extra_losses()

    def decoder(self) -> None:
        features = jax.tree.map(lambda x: x.update(shape=(2, *x.shape)), self.features)
        meaning = "flat observations for any leading axes (or the class must say has_decoder = False)"
        wanted, call = floats(2, self.size, self.agent.model.obs_size), self._caller("model", self.agent.model)
        call("decode(params, features)", [self.params["model"], features], wanted, meaning)

    def _extra_losses(self) -> None:
        extra, key = self.agent.trainer.extra_losses, self.key
        if not extra.losses:
            return
        arguments = self.params["model"], self.observed, key
        batch = expect(f"{self._who('model')}: differentiable_states", extra.batch, arguments, ANY, "three [B, F]")
        for label, loss in extra.losses.items():
            call = self._caller(f"model.{EXTRA}.{label}", loss)
            params = call("init(key, batch)", [key, batch], ANY, "its parameters")
            given = [params, self.hyper["model"][EXTRA][label], batch, key]
            call("__call__(params, hyper, batch, key)", given, (floats(), METRICS), "a loss and metrics")

    def learner(self) -> None:
        agent, key, features, hyper = self.agent, self.key, self.features, self.hyper["learner"]
        call = self._caller("learner", agent.learner, Learner)
        params, state = call("init(key, features)", [key, features], (ANY, ANY), "parameters and a training state")
        self.params["learner"] = params
        if agent.mask_model.is_learned:
            self.params[MASK_MODEL] = jax.eval_shape(agent.mask_model.init, key, features)[0]
        for explore in (True, False):
            signature = "act(params, hyper, features, key, explore, action_mask)"
            arguments = [params, hyper, features, key, self.timestep.action_mask]
            call(signature, arguments, self.actions, "actions [B, ...]", explore=explore)

        whole = AgentState(self.params, self.hyper, None)
        imagined = expect(f"{self._who('model')}: rollout", agent.imagine, (whole, self.observed, key, key), ANY, "one")
        if getattr(agent.options.learner, "through_model", False) and imagines(agent.model):
            self._gradient(whole)

        def update(whole: AgentState, state: Any, imagined: Any, updates: Array, key: Array) -> Any:
            experience: Experience = agent.experience(whole, agent.learner_batch(imagined, key))
            return agent.learner.update(
                whole.params["learner"], state, whole.hyper["learner"], experience, updates, key
            )

        who = f"{self._who('learner')}: update(params, state, hyper, experience, updates, key)"
        meaning, given = "parameters and a state like those it was given, and metrics", (whole, state, imagined)
        try:
            updated = expect(who, update, (*given, jnp.int32(0), key), (params, state, METRICS), meaning)
        except InputError:
            # The model may be at fault. Only a learner that learns from real rows needs this of it.
            rows = [self.params["model"], jax.eval_shape(as_rows, self.observed), key]
            meaning = "the features [B, F] that acting would see next"
            self._caller("model", agent.model)("features_after(params, rows, key)", rows, features, meaning)
            raise
        self._check_names("learner", updated[2])

    def _gradient(self, whole: AgentState) -> None:
        def rewards(actions: Array, whole: AgentState, starts: Any, key: Array) -> Array:
            return self.agent.imagination(whole).imagine(starts, jnp.stack([actions] * 2), key).rewards.sum()

        meaning = "rewards that jax.grad can differentiate (or else set agent.learner.through_model to false)"
        given = self.actions, whole, self.state, self.key
        expect(f"{self._who('model')}: a rollout", jax.grad(rewards), given, ANY, meaning)

    def planner(self) -> None:
        agent, planner, space = self.agent, self.agent.planner, self.agent.task.action_space
        self._caller("planner", planner, Planner)
        if not imagines(agent.model):
            raise InputError(f"{self._who('model')}: must be an ImaginingModel, for the planner to search it")
        if "gamma" not in self.hyper["learner"]:
            raise InputError(f"{self._who('learner')}: a planner needs its discount; declare `gamma: Probability`")
        call, params = self._caller("learner", agent.learner), self.params["learner"]
        seen = [self.features, self.timestep.action_mask]
        call("value(params, features, action_mask)", [params, *seen], floats(self.size), "the planner's values [B]")
        if agent.options.value_at("planner.kind") == "mcts" and isinstance(space, Discrete):
            signature, prior = "logits(params, hyper, features, action_mask)", floats(self.size, space.n)
            call(signature, [params, self.hyper["learner"], *seen], prior, "the planner's prior [B, A]")
        arguments = [self.carry, self.features, self.timestep]
        self._caller("model", agent.model)("present_state(carry, features, timestep)", arguments, self.state, "a state")

        def act(params: Any, hyper: Hyper, state: Any, memory: Any, key: Array, explore: bool) -> Any:
            world = agent.imagination(AgentState(params, hyper, None), blank_rows(agent.task, self.size).action_mask)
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
