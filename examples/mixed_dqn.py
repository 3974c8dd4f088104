"""A learner: DQN on imagined steps, some of which are swapped for the real step from the same start."""

import jax
import jax.numpy as jnp

import worldmodel
from worldmodel import extend


class MixedDQN(extend.DQN):
    class Options(extend.DQN.Options):
        real_share: extend.Probability = 0.5

    def update(self, params, state, hyper, experience, updates, key):
        rollout = experience.rollout
        assert len(rollout.rewards) == 1, "a real row is one step, so agent.horizon must be 1"
        rows = extend.as_rows(experience.starts)  # one for each of the rollout's starts
        swap_key, key = jax.random.split(key)
        swapped = jax.random.bernoulli(swap_key, hyper["real_share"], rows.reward.shape)

        def mix(real, imagined):
            return jnp.where(swapped.reshape(1, -1, *[1] * (real.ndim - 2)), real, imagined)

        mixed = jax.tree.map(mix, extend.Rollout.of(rows), rollout._replace(extras=None))
        params, state, metrics = super().update(params, state, hyper, experience._replace(rollout=mixed), updates, key)
        return params, state, metrics | {"real_share": swapped.mean()}


if __name__ == "__main__":
    agent = {"learner": {"kind": MixedDQN}, "horizon": 1}
    config = {"extends": "quickstart", "agent": agent, "sweep": {"agent.learner.real_share": [0, 0.5, 1]}}
    worldmodel.train(config, "runs/mixed-dqn")
