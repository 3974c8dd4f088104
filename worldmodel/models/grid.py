"""A model of grids whose entries are 0 or 1, which learns each rule once for all cells.

State     each entry's last values, and the last actions
Forecast  p(entry flips | state, a) for every entry, and p(z | state, a)
Event     z is none, or one entry and whether it flips. On a real step, it is the entry that the forecast missed most.
Outcome   p(entry flips | state, a, z), p(r | state, a, z) and p(c | state, a, z)

Entries are drawn independently, but all know z. So an object that appears at random appears once, and whole.
C counts the channels, R the rows, K the columns, and O the entries.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from environments import Discrete
from environments.batch import select
from environments.task import Task
from worldmodel.config.options.models import GridModelOptions
from worldmodel.maths.distributions import bernoulli_nll
from worldmodel.maths.kernels import inverse_cdf
from worldmodel.maths.pytrees import Hyper, Params, PyTree, indexed
from worldmodel.maths.scales import no_statistics, update_statistics
from worldmodel.models.contract import RecurrentModel, TimeStep, WindowLoss
from worldmodel.models.heads import weighted_sum
from worldmodel.models.rollouts import TRUSTED, ImaginedStep
from worldmodel.models.statistics import STATISTICS, fading
from worldmodel.networks.cells import Event, Forecast, forecast, settle
from worldmodel.networks.heads import scalar_head
from worldmodel.networks.layers import MLP, ShapedNetwork
from worldmodel.networks.observations import cells_of, flatten
from worldmodel.networks.one_hot import dense
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows

SURPRISE = 0.1  # nats; an entry that the forecast missed by less is no event
CERTAIN = 20.0  # a logit
LARGEST_LOGIT = 50.0


class GridModel(RecurrentModel):
    """Its features are the flat frame. Its state [B, O + A′ + 1] holds registers, whose bit i is of i steps ago.

    There is one for each entry; then one for whether a step was taken, and one for each discrete action. float32
    holds 24 bits exactly. Last comes the frame's doubt: the nats that were left to chance once the event was known.
    """

    Options = GridModelOptions

    def __init__(self, options: GridModelOptions, task: Task) -> None:
        super().__init__(options, task)
        self.grid = cells_of(task, "agent.model.kind: grid")
        self.context_rows, self.priority_share = options.history, options.priority_share
        space = task.action_space
        self._action_registers = 1 + (sum(getattr(space, "counts", [space.n])) if isinstance(space, Discrete) else 0)
        self._forecast, self._settle = ShapedNetwork(partial(forecast, options)), ShapedNetwork(settle)
        self.reward_head = scalar_head(options.network, options.reward_head)
        self.continuation_head = MLP(options.network, 1, output_scale=0.1)

    @property
    def features_are_observations(self) -> bool:
        return True

    def init(self, key: Array) -> dict[str, Params]:
        keys, inputs = jax.random.split(key, 4), self._inputs(self.initial_carry(1), self.no_action())
        params = {"forecast": self._forecast.init(keys[0], *inputs)}
        before = self._forecast(params["forecast"], *inputs)
        pooled = jnp.zeros((1, self.options.cell_units))
        return params | {
            "settle": self._settle.init(keys[1], before, observed_event(before.flips, before.flips > 0)),
            "reward": self.reward_head.init(keys[2], pooled),
            "continuation": self.continuation_head.init(keys[3], pooled),
            STATISTICS: {"reward": no_statistics(1), "times_set": jnp.zeros(self.obs_size)},
        }

    def on_rows(self, params: Params, rows: Transition) -> Params:
        statistics = params[STATISTICS]
        times_set = statistics["times_set"] + _frame(rows.next_obs).sum(axis=0)
        reward = update_statistics(statistics["reward"], rows.reward[:, None])
        return params | {STATISTICS: {"reward": reward, "times_set": times_set}}

    def initial_carry(self, num_envs: int) -> Array:
        return jnp.zeros((num_envs, self.obs_size + self._action_registers + 1))

    def observe(self, params: Params, carry: Array, timestep: TimeStep, key: Array) -> tuple[Array, Array]:
        state = self._pushed(carry, timestep.last_action, _frame(timestep.obs), first=timestep.first)
        return state, self.features(state)

    def features(self, state: Array) -> Array:
        return (state[..., : self.obs_size].astype(jnp.int32) & 1).astype(jnp.float32)

    def encode(self, params: Params, obs: Array, key: Array) -> Array:
        return _frame(obs).astype(jnp.float32)

    def features_after(self, params: Params, rows: Transition, key: Array) -> Array:
        return self.encode(params, rows.next_obs, key)

    def window_loss(self, params: Params, state: PyTree, hyper: Hyper, windows: Transition, key: Array) -> WindowLoss:
        """For each window's last row, since the earlier ones lack a full history. Its entries' flips are f:

        − obs_weight · (Σ log p(f | s, a) + log p(z | s, a) + Σ log p(f | s, a, z))
        − reward_weight · log p(r | s, a, z) − continuation_weight · log p(c | s, a, z)
        """
        last = indexed(self.observe_windows(params, windows, key), np.s_[:, -1:])
        rows = as_rows(last)
        before, event, flips = self._explained(params, rows.extras, rows.action, _frame(rows.next_obs))
        logits, pooled = self._given(params, before._replace(flips=stop_gradient(before.flips)), event)
        events = jnp.minimum(before.events, LARGEST_LOGIT)
        chosen = jnp.take_along_axis(events, (event.entry + self.obs_size * event.flips)[None], axis=0)[0]
        reward, continuation = self._heads(params, pooled)
        terms = {
            "forecast_loss": bernoulli_nll(before.flips, flips).sum(axis=(0, 1, 2)),
            "event_loss": jnp.log1p(jnp.exp(events).sum(axis=0)) - jnp.where(event.happens, chosen, 0),
            "obs_loss": bernoulli_nll(logits, flips).sum(axis=(0, 1, 2)),
            "reward_loss": self.reward_head.loss(reward, rows.reward / self.reward_unit(params)),
            "continuation_loss": bernoulli_nll(continuation, 1.0 - rows.terminated),
        }
        terms["not_binary"] = 1.0 * (flatten(rows.next_obs) != _frame(rows.next_obs)).any(axis=1)
        return WindowLoss(weighted_sum(hyper, terms), terms, last)

    def step(self, params: Params, state: Array, action: Array, key: Array) -> Array:
        return self._sample(params, state, action, key)[0]

    def outcomes(self, params: Params, states: Array, actions: Array, next_states: Array) -> tuple[Array, Array]:
        leading = states.shape[:-1]
        states, actions, next_states = (jax.lax.collapse(x, 0, len(leading)) for x in (states, actions, next_states))
        before, event, _ = self._explained(params, states, actions, self.features(next_states) > 0)
        reward, continuation = self._expected(params, self._given(params, before, event)[1])
        return reward.reshape(leading), continuation.reshape(leading)

    def imagine_step(self, params: Params, hyper: Hyper, state: Array, action: Array, key: Array) -> ImaginedStep:
        """The reward gains bonus · fading · min(Σ 1 / (1 + n), 1) largest rewards.

        The sum is over the entries that are set, each of which has been set in n real frames.
        """
        next_state, pooled = self._sample(params, state, action, key)
        (reward, continuation), statistics = self._expected(params, pooled), params[STATISTICS]
        novelty = jnp.minimum(self.features(next_state) @ (1 / (1 + statistics["times_set"])), 1)
        reward += hyper["bonus"] * fading(statistics, hyper) * novelty * self.reward_unit(params)
        return ImaginedStep(next_state, reward, continuation, {TRUSTED: 1.0 * (state[:, -1] <= hyper["max_doubt"])})

    def reward_unit(self, params: Params) -> Array:
        """The largest reward so far. Unlike a mean it soon stops changing, so the head can become exact."""
        scale = params[STATISTICS]["reward"]
        largest = jnp.maximum(-scale["low"], scale["high"])[0]
        return jnp.where(largest > 0, largest, 1)

    def _sample(self, params: Params, state: Array, action: Array, key: Array) -> tuple[Array, Array]:
        """The next state, and what the heads read. What is less likely than `least_chance` does not happen."""
        event_key, flip_key = jax.random.split(key)
        before, least = self._forecast(params["forecast"], *self._inputs(state, action)), self.options.least_chance
        logits, pooled = self._given(params, before, drawn_event(before.events, least, event_key))
        chances = jax.nn.sigmoid(logits)
        flips = jnp.clip(jax.random.uniform(flip_key, logits.shape), least, 1 - least) < chances
        doubt = (4 * jnp.log(2) * chances * (1 - chances)).sum(axis=(0, 1, 2))  # near the entropy, and cheaper
        frame = (self.features(state) > 0) ^ flips.transpose(3, 1, 2, 0).reshape(len(state), -1)
        return self._pushed(state, action, frame).at[:, -1].set(doubt), pooled

    def _explained(self, params: Params, state: Array, action: Array, frame: Array) -> tuple[Forecast, Event, Array]:
        """Of a step to the given frames [B, O]: its forecast, its event, and its flips [C, R, K, B]."""
        before = self._forecast(params["forecast"], *self._inputs(state, action))
        flips = self._batch_last(1.0 * (frame != (self.features(state) > 0)))
        return before, observed_event(stop_gradient(before.flips), flips), flips

    def _given(self, params: Params, before: Forecast, event: Event) -> tuple[Array, Array]:
        logits, pooled = self._settle(params["settle"], before, event)
        settled = ((jnp.arange(self.obs_size)[:, None] == event.entry[None]) & event.happens[None]).reshape(
            logits.shape
        )
        return jnp.where(settled, jnp.where(event.flips, CERTAIN, -CERTAIN)[None, None, None], logits), pooled

    def _heads(self, params: Params, pooled: Array) -> tuple[Array, Array]:
        return self.reward_head(params["reward"], pooled), self.continuation_head(params["continuation"], pooled)[:, 0]

    def _expected(self, params: Params, pooled: Array) -> tuple[Array, Array]:
        reward, continuation = self._heads(params, pooled)
        return self.reward_head.mean(reward) * self.reward_unit(params), jax.nn.sigmoid(continuation)

    def _pushed(self, state: Array, action: Array, frame: Array, first: Array | None = None) -> Array:
        """The state after an action has led to frames [B, O]; or where `first`, one that has seen only those."""
        taken = dense(self.action_input(action))[:, : self._action_registers - 1] > 0
        actions, older = jnp.pad(taken, [(0, 0), (1, 0)], constant_values=True), state[:, :-1].astype(jnp.int32)
        if first is not None:
            actions, older = select(first, (jnp.zeros_like(actions), jnp.zeros_like(older)), (actions, older))
        registers = (older << 1 | jnp.concatenate([frame, actions], axis=1)) & (2**self.options.history - 1)
        return jnp.pad(registers.astype(jnp.float32), [(0, 0), (0, 1)])

    def _inputs(self, state: Array, action: Array) -> tuple[Array, Array, Array]:
        history, past_actions = jnp.split(state[:, :-1].astype(jnp.int32), [self.obs_size], axis=1)
        return self._batch_last(history), past_actions.T, dense(self.action_input(action)).T

    def _batch_last(self, entries: Array) -> Array:
        """[B, O] to [C, R, K, B], once, and not anew for each use."""
        return jax.lax.optimization_barrier(entries.reshape(-1, *self.grid).transpose(3, 1, 2, 0))


def observed_event(logits: Array, flips: Array) -> Event:
    """The entry that a forecast's logits [C, R, K, B] missed most, if they missed any."""
    logits, flips = (x.reshape(-1, x.shape[-1]) for x in (logits, flips))
    missed = jnp.where(flips, -logits, logits)
    entry = missed.argmax(axis=0)
    happens = jax.nn.softplus(missed.max(axis=0)) > SURPRISE
    return Event(happens, entry, jnp.take_along_axis(flips, entry[None], axis=0)[0] > 0)


def drawn_event(logits: Array, least_chance: float, key: Array) -> Event:
    """From logits [2 × O, B], beside 0 for none. A long cumulative sum is slow, so it takes two short ones."""
    entries, size = len(logits) // 2, logits.shape[-1]
    width = max(n for n in range(1, 65) if len(logits) % n == 0)
    groups = jnp.minimum(logits, LARGEST_LOGIT).reshape(-1, width, size)
    masses, draws = jnp.exp(groups).sum(axis=1), jax.random.uniform(key, (3, size))
    group = inverse_cdf(jnp.log(masses + 1e-30).T, draws[0])
    index = group * width + inverse_cdf(groups[group, :, jnp.arange(size)], draws[1])
    chance = 1 - 1 / (1 + masses.sum(axis=0))
    return Event(jnp.maximum(draws[2], least_chance) < chance, index % entries, index >= entries)


def _frame(obs: Array) -> Array:
    """[B, ...] to bool [B, O]."""
    return obs.reshape(len(obs), -1) > 0.5
