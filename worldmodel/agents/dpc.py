"""Differentiable predictive control (Drgoňa et al., 2022): a policy descends its cost through a fitted model."""

from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from environments.task import Task
from worldmodel.agents.contract import Agent, AgentState, Decision, Stage, occasional
from worldmodel.config.options.agents import DPCOptions
from worldmodel.config.options.machine import MachineOptions
from worldmodel.config.options.plug_ins import ANY_CODE, Trust, is_users, shown_name
from worldmodel.config.options.replay import DatasetOptions, InitFromOptions
from worldmodel.errors import InputError, as_input_errors
from worldmodel.maths.pytrees import Hyper, Metrics, Params, by_time, indexed
from worldmodel.maths.scales import along, no_statistics, update_statistics
from worldmodel.models.contract import TimeStep
from worldmodel.models.recent_rows import are_counters, scale_of
from worldmodel.models.state_space import Forecast, StateSpace
from worldmodel.models.statistics import STATISTICS
from worldmodel.networks.layers import MLP
from worldmodel.networks.observations import flatten
from worldmodel.networks.optimiser import descend, init_optimiser
from worldmodel.planners.closed_loop import Actuators, Past, Remembered, Stretch, planners_and_judges, played
from worldmodel.planners.contract import repeated
from worldmodel.planners.problem import Cost, Problem
from worldmodel.replay.offline import AroundRows
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows

NEWEST_ROWS = 5  # that the policy sees one by one, beside the mean of all that it remembers
REACH = 1.05  # of the squashed outputs, so that the bounds themselves can be taken
CHANGES_IN_A_UNIT = 2.0
INPUT_SHIFT = 0.15  # of an input's range
ADAPTED_STEPS = 32  # of the forecasts that the networks learn from on a machine
HEAD_STRIDE = 12  # the reward head learns from one in so many rows
MARGIN = 4.0  # deviations of the model's error one step ahead, by which the limits are drawn in
OVERSHOOT_WEIGHT = 0.01  # which keeps the network's outputs near the actions that can be taken


class DPC(Agent):
    """`params` holds the model, the policy, and the log's ranges. The model's dynamics learn only on a machine."""

    def __init__(
        self,
        options: DPCOptions,
        task: Task,
        dataset: DatasetOptions,
        init_from: InitFromOptions | None = None,
        machine: MachineOptions | None = None,
    ) -> None:
        super().__init__(options, task)
        self.model: StateSpace = options.model.build(task)
        self.problem, self.preview = Problem(dataset, task.actions), dataset.preview
        self.limits, self._adapts = self.problem, machine is not None
        self.network = MLP(options.network, len(self.problem.actions), output_scale=0.01)
        self.sampler = AroundRows(options.batch_size, self.model.context_rows, options.horizon + 1 + self.preview)

    def init(self, key: Array, hyper: Hyper) -> AgentState:
        model_key, policy_key = jax.random.split(key)
        params = {"model": self.model.init(model_key), "ranges": no_statistics(self.model.obs_size)}
        inputs = jnp.zeros((1, 1 + self.preview, len(self.problem.inputs)))
        params["policy"] = self.network.init(policy_key, self._features(params, self.initial_carry(1).past, inputs))
        parts = {"policy": params["policy"], "reward": params["model"]["reward"]}
        training = {name: init_optimiser(part, self.options.optimiser) for name, part in parts.items()}
        training["members"] = init_optimiser(params["model"]["members"], self.options.model.optimiser)
        return AgentState(params, hyper, training | {"online": jnp.zeros((), bool)})

    def on_stage(self, state: AgentState, stage: Stage) -> AgentState:
        return state._replace(training=state.training | {"online": jnp.asarray(stage.online)})

    def on_rows(self, state: AgentState, rows: Transition) -> AgentState:
        ranges = update_statistics(state.params["ranges"], flatten(rows.obs))
        return state._replace(params=state.params | {"ranges": ranges})

    def on_dataset(self, state: AgentState, rows: Transition) -> AgentState:
        """The reward may be another than the fit's, so its scale is found anew."""
        model, rewards = state.params["model"], rows.reward
        if self._given_cost:
            obs, next_obs, drives = flatten(rows.obs), flatten(rows.next_obs), self.model.numbers(rows.action)
            actions, inputs = jnp.split(drives, [len(self.problem.actions)], axis=1)
            rewards = -self._given_cost(jnp.hstack([obs, inputs]), actions, jnp.hstack([next_obs, inputs]))
        model = model | {
            STATISTICS: model[STATISTICS] | {"reward": update_statistics(no_statistics(1), rewards[:, None])}
        }
        return self.on_rows(state._replace(params=state.params | {"model": model}), rows)

    def update(self, state: AgentState, batch: Transition, updates: Array, key: Array) -> tuple[AgentState, Metrics]:
        """A step for the policy, and one for the reward head; and first, on a machine, one for the dynamics."""
        online, of_model = state.training["online"], Metrics()
        if self._adapts:
            adapt = partial(self.adapt, windows=batch, key=key)
            state, of_model = occasional(online, adapt, state)
        params, hyper, optimisers = state
        lr = jnp.where(online, hyper["online_lr"], hyper["lr"] / (1 + updates / self.options.halving))
        step = partial(descend, hyper=hyper | {"lr": lr}, options=self.options.optimiser)
        log = Stretch.of(self.model, self.problem, batch, self.options.horizon)
        parts = {"policy": params["policy"], "reward": params["model"]["reward"]}

        policy_loss = partial(self.policy_loss, params=params, log=log, key=key)
        parts, optimisers, (metrics, own), norm = step("policy", policy_loss, parts, optimisers)

        rows = (
            indexed(batch, np.s_[:, self.model.context_rows :]) if self._given_cost is None else self._scored(log, own)
        )
        reward_loss = partial(
            self._reward_loss, model=params["model"], rows=as_rows(indexed(rows, np.s_[:, ::HEAD_STRIDE]))
        )
        parts, optimisers, found, _ = step("reward", reward_loss, parts, optimisers)

        params = params | {"policy": parts["policy"], "model": params["model"] | {"reward": parts["reward"]}}
        return AgentState(params, hyper, optimisers), metrics | found | of_model | {"policy_grad_norm": norm}

    def adapt(self, state: AgentState, windows: Transition, key: Array) -> tuple[AgentState, Metrics]:
        """The networks descend the loss that they were fitted by, and the linear models follow least squares."""
        model, hyper = state.params["model"], state.hyper
        ahead = indexed(windows, np.s_[:, 1 : self.model.context_rows + ADAPTED_STEPS])

        def loss(members: Params) -> tuple[Array, Metrics]:
            total, terms, _ = self.model.window_loss(model | {"members": members}, None, hyper["model"], ahead, key)
            return total, {"obs_loss": terms["obs_loss"]}

        descent = descend("members", loss, model, state.training, hyper["model"], self.options.model.optimiser)
        model = self.model.with_linear_adapted(descent.params, windows, hyper["adaptation"])
        return AgentState(state.params | {"model": model}, hyper, descent.optimisers), descent.found

    def policy_loss(
        self, policy: Params, params: Params, log: Stretch, key: Array
    ) -> tuple[Array, tuple[Metrics, Stretch]]:
        """The mean over the stretches, as the policy plays them, of cost / its spread + the problem's penalty."""
        problem, model, cost = self.problem, params["model"], self._given_cost or self.learned_cost(params)

        def decide(overshoot: Array, past: Past, inputs: Array) -> tuple[Array, Array]:
            wanted, actions = self._wanted_and_allowed(params | {"policy": policy}, past, inputs)
            refused = wanted - stop_gradient(problem.to_unit(actions))
            return overshoot + jnp.square(refused).sum(axis=1).mean(), actions

        planners, _ = planners_and_judges(self.model, model)
        inputs_key, actuators_key = jax.random.split(key)
        varied = self._shifted(log.inputs, inputs_key), Actuators.drawn(actuators_key, problem, len(log.inputs))
        overshoot, own = played(self.model, planners, problem, log, decide, jnp.zeros(()), *varied)
        costs, obs, actions = cost(*own.rows), own.obs[:, 1:], problem.to_unit(own.actions)
        margins = MARGIN * model[STATISTICS]["blend"]["noise"] * scale_of(model, "obs").unit
        penalties = problem.penalty(model, obs, along(obs, margins), jnp.diff(actions, axis=1, prepend=actions[:, :1]))
        loss = jnp.mean(costs / problem.spread(cost, model) + penalties, where=log.running)
        loss += OVERSHOOT_WEIGHT * overshoot / self.options.horizon
        return loss, ({"policy_loss": loss, "imagined_cost": costs.mean(where=log.running)}, own)

    def decide(self, params: Params, past: Past, inputs: Array) -> Array:
        """Actions [B, A], given the inputs [B, 1 + N, G] from the present row on."""
        return self._wanted_and_allowed(params, past, inputs)[1]

    def initial_carry(self, num_envs: int) -> Remembered:
        return Remembered.blank(self.model, num_envs)

    def act(self, state: AgentState, carry: Remembered, timestep: TimeStep, key: Array, explore: bool) -> Decision:
        """Any inputs follow the actions, as they do in a row."""
        past, inputs = self._past(state, carry, timestep), self._inputs(timestep, 1 + self.preview)
        carry = Remembered.after(self.problem, past, self.decide(state.params, past, inputs), inputs)
        return Decision(carry, self.task.actions.from_numbers(carry.drives.reshape(-1, *self.task.actions.shape)))

    def forecasts(self, state: AgentState, carry: Remembered, timestep: TimeStep, actions: Array, steps: int) -> Array:
        """After each action the policy goes on, as it has learned to keep the limits."""
        model, problem = state.params["model"], self.problem
        past, inputs = self._past(state, carry, timestep), self._inputs(timestep, 1 + steps + self.preview)
        past, inputs = repeated((past, inputs), len(actions))

        def advance(now: tuple[Forecast, Past, Array], step: Array) -> tuple[tuple[Forecast, Past, Array], Array]:
            forecasts, past, drives = now
            forecasts, obs = self.model.continued(model, forecasts, drives[:, None])
            past = past.after(drives, obs[:, :, 0].mean(axis=0))
            coming = jax.lax.dynamic_slice_in_dim(inputs, step + 1, 1 + self.preview, axis=1)
            drives = Remembered.after(problem, past, self.decide(state.params, past, coming), coming).drives
            return (forecasts, past, drives), past.obs[:, -1]

        start = self.model.begun(model, past.obs, past.drives), past, self.model.numbers(actions)
        return by_time(jax.lax.scan(advance, start, jnp.arange(steps))[1])

    def _past(self, state: AgentState, carry: Remembered, timestep: TimeStep) -> Past:
        carry = carry._replace(drives=self.model.numbers(timestep.last_action), begun=~timestep.first)
        present = self._inputs(timestep, 1)[:, 0]
        return carry.past_at(state.params["model"], self.problem, flatten(timestep.obs), present)

    def _inputs(self, timestep: TimeStep, rows: int) -> Array:
        """[E, rows, G], in which the last known row is held."""
        if timestep.inputs is not None:
            return timestep.inputs[:, np.minimum(np.arange(rows), timestep.inputs.shape[1] - 1)]
        if self.problem.inputs:
            raise InputError("this policy needs its inputs, which no environment gives; use load_policy, or its assess")
        return jnp.zeros((len(timestep.obs), rows, 0))

    @property
    def function(self) -> Any:
        """The user's cost or reward, as the config names it. None if the rewards are a table's column."""
        options = self.problem.options
        return options.cost or (options.reward if is_users(options.reward) else None)

    def cost_under(self, trust: Trust) -> Cost | None:
        """That function, if it may be had."""
        is_cost = self.problem.options.cost is not None
        with as_input_errors("dataset.cost: " if is_cost else "dataset.reward: "):
            function = self.function and trust.load(self.function)
        return function and (self.problem.by_name if is_cost else self.problem.from_reward)(function)

    def learned_cost(self, params: Params) -> Cost:
        """By the reward head, which sees no gain in leaving the log's ranges."""
        model, size, ranges = params["model"], self.model.obs_size, params["ranges"]

        def cost(before: Array, actions: Array, after: Array) -> Array:
            obs = (jnp.clip(x[..., :size], along(x, ranges["low"]), along(x, ranges["high"])) for x in (before, after))
            state, next_state = (self.model.at_reading(model, x) for x in obs)
            drives = self.problem.drives(actions[..., None, :], jnp.stack([before, after], axis=-2)[..., size:])
            return -self.model.outcomes(model, state, drives[..., 0, :], next_state)[0]

        return cost

    @cached_property
    def _given_cost(self) -> Cost | None:
        """Only training asks for it, as a stored run's code is not imported unasked."""
        if (cost := self.cost_under(ANY_CODE)) is None and self.function:
            raise InputError(f"dataset.cost: was a Python object ({shown_name(self.function)}); pass it again")
        return cost

    def _shifted(self, inputs: Array, key: Array) -> Array:
        """Each stretch's by an amount of its own, or the policy learns by heart which set point follows which."""
        low, high = along(inputs, self.problem.input_low), along(inputs, self.problem.input_high)
        shifts = INPUT_SHIFT * (high - low) * jax.random.normal(key, inputs[:, :1].shape)
        return jnp.clip(inputs + shifts, jnp.minimum(low, inputs), jnp.maximum(high, inputs))

    def _scored(self, *stretches: Stretch) -> Transition:
        """The head learns the function where the policy goes too, for those who load the run without that."""
        assert self._given_cost
        both = jax.tree.map(lambda *parts: jnp.concatenate(parts), *stretches)
        drives, ends = (
            self.problem.drives(both.actions, both.inputs[:, : both.obs.shape[1]]),
            jnp.zeros_like(both.running),
        )
        return Transition(both.obs[:, :-1], drives, -self._given_cost(*both.rows), both.obs[:, 1:], ends, ends)

    def _reward_loss(self, head: Params, model: Params, rows: Transition) -> tuple[Array, Metrics]:
        loss = self.model.reading_losses(model | {"reward": head}, rows)["reward_loss"].mean()
        return loss, {"reward_loss": loss}

    def _wanted_and_allowed(self, params: Params, past: Past, inputs: Array) -> tuple[Array, Array]:
        """The network's unit actions, and what is made of them in their own units."""
        wanted = REACH * jnp.tanh(self.network(params["policy"], self._features(params, past, inputs)))
        last = past.drives[:, -1, : len(self.problem.actions)]
        return wanted, self.problem.allowed(self.problem.from_unit(wanted), last, past.has_acted)

    def _features(self, params: Params, past: Past, inputs: Array) -> Array:
        """Of the coming inputs it sees how they differ from the present ones, which would otherwise be drowned."""
        problem, scales = self.problem, params["model"][STATISTICS]["history"]
        obs = scale_of(params["model"], "obs").standardised(past.obs) * along(past.obs, scales["low"] < scales["high"])
        newest, actions = obs[:, -1:], problem.to_unit(past.drives[..., : len(problem.actions)])
        changes = jnp.diff(obs[:, -NEWEST_ROWS:], axis=1) / along(obs, CHANGES_IN_A_UNIT * scales["change_unit"])
        inputs = problem.unit_inputs(inputs)
        parts = [newest * along(obs, ~are_counters(scales)), changes, obs.mean(axis=1, keepdims=True) - newest]
        parts += [actions[:, -NEWEST_ROWS:], actions.mean(axis=1)]
        parts += [inputs[:, 0], (inputs[:, 1:] - inputs[:, :1]) / 2] if problem.inputs else []
        return jnp.concatenate([flatten(x) for x in parts if x.size], axis=1)
