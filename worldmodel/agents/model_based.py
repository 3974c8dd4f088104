"""One agent for Young et al. (2022) and for Dreamer: train the model, imagine, and train the learner on that."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.batch import select
from environments.task import Task, TaskState
from worldmodel.agents.contract import Agent, AgentState, Decision
from worldmodel.compatibility import offering
from worldmodel.config.options.agents import ModelBasedOptions
from worldmodel.config.options.models import GridModelOptions
from worldmodel.config.options.networks import NetworkOptions
from worldmodel.config.options.reuse import InitFromOptions
from worldmodel.errors import InputError
from worldmodel.learners.actor_critic import ActorCritic
from worldmodel.learners.contract import Learner, RealSteps, legal_actions
from worldmodel.maths.pytrees import Carry, Extras, Hyper, Metrics, Params, PyTree, indexed
from worldmodel.models.contract import ROW_LOSSES, STATISTICS, TRUSTED, Rollout, TimeStep, TrainedModel
from worldmodel.models.extra_losses import EXTRA, ExtraLosses
from worldmodel.models.legality import LEGALITY, Legality
from worldmodel.networks.actions import within_bounds
from worldmodel.networks.frozen import Frozen
from worldmodel.networks.one_hot import Features
from worldmodel.networks.optimiser import ADAMW, gradient_norm, init_optimiser, optimiser_step
from worldmodel.planners.contract import Imagination, Planner
from worldmodel.replay.goals import uniform_or_hindsight
from worldmodel.replay.priorities import Drawn, PrioritisedWindows
from worldmodel.replay.ring import Transition, blank_rows
from worldmodel.replay.samplers import as_rows, as_windows
from worldmodel.replay.states import STATES, refreshed, with_stored


class ModelBasedAgent(Agent):
    """Its carry is the model's; with a planner, the pair of that and the planner's memory."""

    def __init__(self, options: ModelBasedOptions, task: Task, init_from: InitFromOptions | None = None) -> None:
        super().__init__(options, task)
        self.model = options.used_model.build(task)
        self.learner: Learner = options.learner.build(task)
        self.planner: Planner | None = planner.build(task) if (planner := options.in_effect("planner")) else None
        self.extra_losses = ExtraLosses(getattr(options.used_model, EXTRA, None), self.model, task)
        self.legality = Legality(self.model, task, _network_of(options.learner))
        self.keeps_states = getattr(options.used_model, "stored_states", False)
        self.trains_model = isinstance(self.model, TrainedModel)
        # To act. A plug-in that is no `Model` is refused later, by name.
        self._needs_state = bool(self.planner) or not getattr(self.model, "features_are_observations", False)
        self._optimiser = getattr(options.used_model, "optimiser", ADAMW)

        loaded, frozen = (init_from.parts, init_from.freeze) if init_from else ([], [])
        if any(part.split(".")[0] == "learner" for part in loaded) and not hasattr(self.learner, "initial_state"):
            raise InputError("init_from.parts: to be loaded, the learner needs a method initial_state(params)")
        self._frozen_model, self._frozen_learner = Frozen("model", frozen), Frozen("learner", frozen)

        # Windows are drawn independently, so one large sample holds the model's batches, the fresh starts of
        # rollouts, and the learner's real batches.
        self._model_updates = options.in_effect("model_updates") or 1
        self._fresh_windows = options.in_effect("rollout_batch_size") or 0
        self._starts = options.in_effect("window_starts") or options.window_length
        self._model_windows = self._model_updates * options.batch_size
        if isinstance(model := options.used_model, GridModelOptions):
            self.prioritised = PrioritisedWindows(self._model_windows, options.window_length, model.priority_share)
            self._model_windows, self._fresh_windows = 0, self._fresh_windows or options.batch_size
        windows = self._model_windows + self._fresh_windows
        windows += options.learner_updates * (options.real_batch_size or 0)
        self.sampler = uniform_or_hindsight(task, windows, options.in_effect("her"), options.window_length)

    def update(self, state: AgentState, batch: Transition, updates: Array, key: Array) -> tuple[AgentState, Metrics]:
        (model_key, starts_key, rollout_key), learner_key = jax.random.split(key, 3), jax.random.fold_in(key, 3)
        model_metrics: Metrics = {}
        size, imagined = self._model_windows, None
        if self.keeps_states:
            places, batch = batch.extras[:size], with_stored(state.training[STATES], batch)
        if self.options.in_effect("value_gradient"):
            windows, keys = indexed(batch, np.s_[:size]), (model_key, starts_key, rollout_key)
            state, model_metrics, windows, imagined = self.train_model_with_critic(state, windows, *keys)
        elif size:
            batches = as_windows(indexed(batch, np.s_[:size]), self._model_updates)
            state, model_metrics, observed = _steps(self.train_model, state, batches, model_key)
            windows = as_rows(observed)
        if self.keeps_states:
            states = refreshed(state.training[STATES], places, windows.extras.before.state)
            state = state._replace(training=state.training | {STATES: states})
        fresh, replayed = (
            indexed(batch, part)
            for part in (np.s_[size : size + self._fresh_windows], np.s_[size + self._fresh_windows :])
        )
        if self._fresh_windows:
            windows = self.model.observe_windows(state.params["model"], fresh, model_key)
        rollout, real = imagined or self.imagine(state, self._last_rows(windows), starts_key, rollout_key)

        if self.legality.is_learned:
            own, training, metrics = self.legality.update(
                state.params[LEGALITY], state.training[LEGALITY], real.windows
            )
            state = AgentState(state.params | {LEGALITY: own}, state.hyper, state.training | {LEGALITY: training})
            model_metrics |= metrics

        count, replay, replay_key = self.options.learner_updates, None, jax.random.fold_in(key, 4)
        if self.options.real_batch_size:
            replayed = self.model.observe_windows(state.params["model"], replayed, replay_key)
            replay = as_windows(self.in_features(state, replayed, replay_key), count)
        inputs = updates * count + jnp.arange(count), replay
        state, learner_metrics, _ = _steps(partial(self.train_learner, rollout, real), state, inputs, learner_key)
        trust = {"trusted_share": rollout.weighted(jnp.ones(())).mean()} if TRUSTED in (rollout.extras or {}) else {}
        return state, model_metrics | learner_metrics | trust

    def update_by_priority(self, state: AgentState, drawn: Drawn, key: Array) -> tuple[AgentState, Metrics, Array]:
        def step(state: AgentState, given: tuple[Transition, Array], key: Array) -> tuple[AgentState, Metrics, Array]:
            state, metrics, _ = self.train_model(state, given[0], key, weights=given[1])
            return state, metrics, metrics.pop(ROW_LOSSES)

        batches = as_windows(drawn.windows, self._model_updates), drawn.weights.reshape(self._model_updates, -1)
        state, metrics, losses = _steps(step, state, batches, key)
        return state, metrics, losses.ravel()

    def train_model(
        self, state: AgentState, windows: Transition, key: Array, **weights: Array
    ) -> tuple[AgentState, Metrics, Transition]:
        """One gradient step. It also gives the windows with the model's state at each row, where rollouts start."""
        if not self.trains_model:
            return state, {}, self.model.observe_windows(state.params["model"], windows, key)
        loss = partial(self._model_loss, state, windows, key, weights)
        gradients, (metrics, observed) = jax.grad(loss, has_aux=True)(_trainable(state.params))
        return *self._model_step(state, gradients, metrics), observed

    def train_model_with_critic(
        self, state: AgentState, windows: Transition, key: Array, starts_key: Array, rollout_key: Array
    ) -> tuple[AgentState, Metrics, Transition, tuple[Rollout, RealSteps]]:
        """As in DreamerV3, it imagines first, and the critic's loss on the rollouts' starts joins the model's."""

        def loss_and_starts(trainable: dict[str, Params]) -> tuple[PyTree, PyTree]:
            loss, (terms, observed) = self._model_loss(state, windows, key, {}, trainable)
            starts = self.model.starts(state.params["model"], as_rows(self._last_rows(observed)), starts_key)
            return (loss, self.model.features(starts)), (terms, observed)

        _, pull_back, (metrics, observed) = jax.vjp(loss_and_starts, _trainable(state.params), has_aux=True)
        imagined = self.imagine(state, self._last_rows(observed), starts_key, rollout_key)
        assert isinstance(self.learner, ActorCritic)
        own = state.params["learner"], state.training["learner"], state.hyper["learner"]
        [gradients] = pull_back((jnp.ones(()), self.learner.feature_gradient(*own, *imagined)))
        return *self._model_step(state, gradients, metrics), observed, imagined

    def _model_loss(
        self,
        state: AgentState,
        windows: Transition,
        key: Array,
        weights: dict[str, Array],
        trainable: dict[str, Params],
    ) -> tuple[Array, tuple[Metrics, Transition]]:
        params, hyper = state.params, state.hyper["model"]
        model = self._frozen_model.without_gradient(params["model"] | trainable["model"])
        loss, (terms, observed) = self.model.window_loss(model, hyper, windows, key, **weights)
        terms = {"model_loss": loss, **terms}
        if self.extra_losses.losses:
            extra, metrics = self.extra_losses(trainable.get(EXTRA, params[EXTRA]), hyper[EXTRA], model, observed, key)
            loss, terms = loss + extra, terms | metrics
        return loss, (terms, observed)

    def _model_step(self, state: AgentState, gradients: Params, metrics: Metrics) -> tuple[AgentState, Metrics]:
        (params, hyper, training), before = state, state.params["model"]
        trained, optimisers = _trainable(params), {}
        for name, gradient in gradients.items():
            trained[name], optimisers[name] = optimiser_step(
                trained[name], training[name], gradient, hyper["model"], self._optimiser
            )
        trained["model"] = self._frozen_model.restored(before | trained["model"], before)
        metrics = metrics | {"model_grad_norm": gradient_norm(gradients["model"])}
        return AgentState(params | trained, hyper, training | optimisers), metrics

    def _last_rows(self, windows: Transition) -> Transition:
        """Where rollouts start. The earlier rows only supply history."""
        return indexed(windows, np.s_[:, -self._starts :])

    def imagine(
        self, state: AgentState, windows: Transition, starts_key: Array, rollout_key: Array
    ) -> tuple[Rollout, RealSteps]:
        """A rollout of the exploring policy from every observed row [B, K, ...], and what really followed."""
        (params, hyper, _), model, rows = state, self.model, as_rows(windows)

        def policy(key: Array, features: Features) -> Array:
            mask = self.legality(params, features)
            return legal_actions(self.learner, params["learner"], hyper["learner"], features, key, True, mask)

        starts, roll_out = (
            model.starts(params["model"], rows, starts_key),
            offering(model.rollout, hyper=hyper["model"]),
        )
        rollout = roll_out(params["model"], starts, policy, self.options.horizon, rollout_key)
        return self.legality.added_to(params, rollout), RealSteps.of(self.in_features(state, windows, starts_key))

    def in_features(self, state: AgentState, windows: Transition, key: Array) -> Transition:
        """Observed windows [B, K, ...], with features in place of observations."""
        model, params, rows = self.model, state.params["model"], as_rows(windows)
        features = model.features(model.starts(params, rows, key))
        next_features = model.features_after(params, rows, jax.random.fold_in(key, 1))
        return as_windows(rows._replace(obs=features, next_obs=next_features, extras=None), len(windows.reward))

    def train_learner(
        self, rollout: Rollout, real: RealSteps, state: AgentState, given: tuple[Array, Transition | None], key: Array
    ) -> tuple[AgentState, Metrics, None]:
        """One gradient step, given the number of earlier ones, and any real windows of its own."""
        updates, replay = given
        (params, hyper, training), (draw_key, key) = state, jax.random.split(key)
        rollout, real = self.learner_batch(rollout, real, draw_key)
        learner, learner_state, metrics = offering(self.learner.update, key=key, replay=replay or real.windows)(
            params["learner"], training["learner"], hyper["learner"], rollout, updates, real
        )
        learner = self._frozen_learner.restored(learner, params["learner"])
        return AgentState(params | {"learner": learner}, hyper, training | {"learner": learner_state}), metrics, None

    def learner_batch(self, rollout: Rollout, real: RealSteps, key: Array) -> tuple[Rollout, RealSteps]:
        """`learner_batch_size` of the windows, with the rollouts from their rows."""
        if size := self.options.learner_batch_size:
            windows, starts = real.rewards.shape
            drawn = jax.random.randint(key, (size,), 0, windows)
            rollout = indexed(rollout, np.s_[:, (drawn[:, None] * starts + jnp.arange(starts)[None]).ravel()])
            real = RealSteps.of(indexed(real.windows, drawn))
        return rollout, real

    def act(self, state: AgentState, carry: Carry, timestep: TimeStep, key: Array, explore: bool) -> Decision:
        observe_key, action_key = jax.random.split(key)
        (params, hyper, _), (carry, memory) = state, carry if self.planner else (carry, None)
        if self._needs_state:
            carry, features = self.model.observe(params["model"], carry, timestep, observe_key)
        else:
            features = self.model.encode(params["model"], timestep.obs, observe_key)
        if self.planner and (self.options.planner.in_training or not explore):
            world = self.imagination(params, hyper, timestep.action_mask)
            memory = select(timestep.first, self.planner.initial_memory(len(timestep.obs)), memory)
            root = self.model.present_state(carry, features, timestep)
            memory, action = self.planner.act(world, hyper["planner"], root, memory, action_key, explore)
        else:
            own = params["learner"], hyper["learner"]
            action = legal_actions(self.learner, *own, features, action_key, explore, timestep.action_mask)
        return Decision((carry, memory) if self.planner else carry, within_bounds(self.task.action_space, action))

    def imagination(self, params: dict[str, Params], hyper: Hyper, root_mask: Array | None) -> Imagination:
        return Imagination(self.model, self.learner, params, hyper["learner"], hyper["model"], self.legality, root_mask)

    def init(self, key: Array, hyper: Hyper) -> AgentState:
        model_key, learner_key = jax.random.split(key)
        params = {"model": self.model.init(model_key)}
        if self.extra_losses.losses:
            windows = blank_rows(self.task, self.options.batch_size, self.options.window_length)
            params[EXTRA] = self.extra_losses.init(model_key, params["model"], windows)
        training = {name: init_optimiser(part, self._optimiser) for name, part in _trainable(params).items()}
        timestep = TimeStep.at_start(blank_rows(self.task, 1).obs, self.task.action_space)
        _, features = self.model.observe(params["model"], self.model.initial_carry(1), timestep, key)
        params["learner"], training["learner"] = self.learner.init(learner_key, features)
        if self.legality.is_learned:
            params[LEGALITY], training[LEGALITY] = self.legality.init(jax.random.fold_in(key, 2), features)
        return AgentState(params, hyper, training)

    def starting_from(self, state: AgentState, stored: dict[str, Params]) -> AgentState:
        """Optimisers start anew, and targets as copies."""
        state = super().starting_from(state, stored)
        fresh = {"learner": self.learner.initial_state(state.params["learner"])} if "learner" in stored else {}
        return state._replace(training=state.training | fresh)

    def initial_carry(self, num_envs: int) -> Carry:
        carry = self.model.initial_carry(num_envs) if self._needs_state else None
        return (carry, self.planner.initial_memory(num_envs)) if self.planner else carry

    def state_to_keep(self, carry: Carry) -> Array:
        return carry[0] if self.planner else carry

    def extras(self, simulator: TaskState) -> Extras:
        return self.model.extras(simulator)

    def on_rows(self, state: AgentState, rows: Transition) -> AgentState:
        return self._seeing(state, rows, self.model.on_rows(state.params["model"], rows))

    def on_dataset(self, state: AgentState, rows: Transition) -> AgentState:
        return self._seeing(state, rows, self.model.on_dataset(state.params["model"], rows))

    def _seeing(self, state: AgentState, rows: Transition, model: Params) -> AgentState:
        model = self._frozen_model.restored(model, state.params["model"])
        learner = state.params["learner"]
        if hasattr(self.learner, "on_rows"):
            seen = rows if self.model.features_are_observations else rows._replace(obs=None, next_obs=None)
            learner = self._frozen_learner.restored(self.learner.on_rows(learner, seen), learner)
        legality = {LEGALITY: self.legality.on_rows(state.params[LEGALITY], rows)} if self.legality.is_learned else {}
        return state._replace(params=state.params | {"model": model, "learner": learner} | legality)


def _network_of(learner: Any) -> NetworkOptions:
    """A plug-in's options may have none."""
    return network if isinstance(network := getattr(learner, "network", None), NetworkOptions) else NetworkOptions()


def _trainable(params: dict[str, Params]) -> dict[str, Params]:
    model = {name: part for name, part in params["model"].items() if name != STATISTICS}
    return {"model": model} | ({EXTRA: params[EXTRA]} if jax.tree.leaves(params.get(EXTRA)) else {})


def _steps(
    step: Callable[..., tuple[AgentState, Metrics, PyTree]], state: AgentState, inputs: PyTree, key: Array
) -> tuple[AgentState, Metrics, PyTree]:
    """`step(state, input, key)` for each of the inputs [N, ...]: the last state, mean metrics, and results [N, ...]."""
    count = len(jax.tree.leaves(inputs)[0])
    if count == 1:  # a loop of one turn would only keep XLA from fusing across it
        state, metrics, result = step(state, indexed(inputs, 0), key)
        return state, metrics, indexed(result, None)

    def turn(state: AgentState, given: tuple[PyTree, Array]) -> tuple[AgentState, PyTree]:
        state, *found = step(state, *given)
        return state, found

    state, (metrics, results) = jax.lax.scan(turn, state, (inputs, jax.random.split(key, count)))
    return state, jax.tree.map(jnp.mean, metrics), results
