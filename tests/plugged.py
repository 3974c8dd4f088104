"""Plug-ins as users would write them, and some that break their contracts."""

import haiku as hk
import jax
import jax.numpy as jnp

from worldmodel import extend


class LinearModel(extend.TrainedModel):
    """The next observation and the reward are linear in the observation, for each action."""

    class Options(extend.TrainedModel.Options):
        reward_weight: extend.Weight = 1.0

    def init(self, key):
        return {"w": jnp.zeros((self.task.action_space.n, self.obs_size, self.obs_size + 1))}

    def predict(self, params, state, action):
        return jnp.einsum("...i,...io->...o", state, params["w"][action])

    def step(self, params, state, action, key):
        return self.predict(params, state, action)[:, :-1]

    def outcomes(self, params, states, actions, next_states):
        reward = self.predict(params, states, actions)[..., -1]
        return reward, jnp.ones_like(reward)

    def loss(self, params, hyper, rows, key):
        predicted = self.predict(params, self.encode(params, rows.obs, key), rows.action)
        obs_loss = jnp.square(predicted[:, :-1] - self.encode(params, rows.next_obs, key)).mean()
        reward_loss = jnp.square(predicted[:, -1] - rows.reward).mean()
        return obs_loss + hyper["reward_weight"] * reward_loss, {"weight_seen": hyper["reward_weight"]}


class ShiftedDQN(extend.DQN):
    class Options(extend.DQN.Options):
        bonus: extend.Number = 0.0

    def loss(self, params, target, hyper, rollout):
        loss, metrics = super().loss(params, target, hyper, rollout._replace(rewards=rollout.rewards + hyper["bonus"]))
        return loss, metrics | {"bonus_seen": hyper["bonus"]}


class Gated(extend.Torso):
    class Options(extend.Options):
        gates: extend.Size = 5

    def __call__(self, x):
        return hk.Linear(self.options.gates)(x) * jax.nn.sigmoid(hk.Linear(self.options.gates)(x))


class Consistency(extend.ExtraLoss):
    def __call__(self, params, hyper, batch, key):
        return jnp.square(batch.predicted_state - jax.lax.stop_gradient(batch.next_state)).mean(), {}


class Counting(extend.Planner):
    """Its action is the number of its decisions in this episode."""

    def initial_memory(self, num_envs):
        return jnp.zeros(num_envs, jnp.int32)

    def act(self, world, hyper, state, memory, key, explore):
        return memory + 1, memory % self.task.action_space.n


class WideStep(LinearModel):
    def step(self, params, state, action, key):
        return self.predict(params, state, action)


class UnreducedModel(LinearModel):
    def loss(self, params, hyper, rows, key):
        return rows.reward, {}


class Unfinished(extend.TrainedModel):
    pass


class FloatActions(extend.DQN):
    def act(self, params, hyper, features, key, explore, action_mask):
        return self.q(params["q"], features)


class StaleOption(ShiftedDQN):
    def loss(self, params, target, hyper, rollout):
        return self.options.bonus, {}


class ScoringDQN(extend.DQN):
    def loss(self, params, target, hyper, rollout):
        return super().loss(params, target, hyper, rollout)[0], {"score": 0.0}


class Empty:
    def __init__(self, options, task):
        pass


class Collapsing(extend.Torso):
    def __call__(self, x):
        return x.sum(axis=-1)


class TracedTorso(Gated):
    class Options(Gated.Options):
        slope: extend.Weight = 1.0


class Forgetful(Counting):
    def act(self, world, hyper, state, memory, key, explore):
        return memory


class Mismatched(extend.ExtraLoss):
    def __call__(self, params, hyper, batch, key):
        return (batch.state @ batch.obs).mean(), {}


class BareLoss(extend.ExtraLoss):
    def __call__(self, params, hyper, batch, key):
        return batch.state.mean()


class Undecodable(LinearModel):
    def decode(self, params, features):
        return features[..., :2]


class StaleNestedOption(extend.DQN):
    def loss(self, params, target, hyper, rollout):
        return self.options.optimiser.weight_decay, {}


class EchoingDQN(extend.DQN):
    def loss(self, params, target, hyper, rollout):
        return super().loss(params, target, hyper, rollout)[0], {"obs_loss": 0.0}


class Stubborn(extend.Learner):
    """The least that a learner can be."""

    class Options(extend.Options):
        actions: tuple[int, ...] = (1, 2)

    def init(self, key, features):
        return {"unused": jnp.zeros(1)}, None

    def act(self, params, hyper, features, key, explore, action_mask):
        return jnp.ones(len(features), jnp.int32)

    def update(self, params, state, hyper, experience, updates, key):
        return params, state, {}


class Renamed(extend.Torso):
    """The parameters of our one hidden layer, with another meaning."""

    def __call__(self, x):
        return jnp.sin(hk.Linear(self.options.hidden_units)(x))
