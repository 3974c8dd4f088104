"""A planner: imagine random sequences of discrete actions, and take the first action of the best."""

import jax
import jax.numpy as jnp

import worldmodel
from worldmodel import extend


class RandomShooting(extend.Planner):
    class Options(extend.Options):
        samples: extend.Size = 64
        horizon: extend.Size = 6
        noise: extend.Weight = 0.1  # added to the returns while exploring

    def act(self, world, hyper, state, memory, key, explore):
        action_key, model_key, noise_key = jax.random.split(key, 3)
        samples, envs = self.options.samples, len(jax.tree.leaves(state)[0])
        actions = jax.random.randint(action_key, (self.options.horizon, envs * samples), 0, self.task.action_space.n)
        rollout = world.imagine(extend.repeated(state, samples), actions, model_key)
        returns = world.returns(rollout).reshape(envs, samples)
        if explore:
            returns += hyper["noise"] * jax.random.gumbel(noise_key, returns.shape)
        return memory, actions[0].reshape(envs, samples)[jnp.arange(envs), returns.argmax(axis=1)]


if __name__ == "__main__":
    config = {"extends": "quickstart", "agent": {"planner": {"kind": RandomShooting}}}
    worldmodel.train(config, "runs/random-shooting")
