"""A model with no decoder, in the manner of TD-MPC (Hansen et al., 2022).

Over several steps, it learns to predict rewards and what a slowly moving copy of its encoder makes of the future.
"""

import jax
import jax.numpy as jnp
import optax

import worldmodel
from worldmodel import extend


class LatentConsistency(extend.TrainedModel):
    has_decoder = False

    class Options(extend.TrainedModel.Options):
        lr: extend.Weight = 1e-3
        latent_size: extend.Size = 16
        tau: extend.Probability = 0.01  # how far the target encoder moves in each update
        consistency_weight: extend.Weight = 2.0
        network: extend.NetworkOptions = extend.NetworkOptions(hidden_layers=2, hidden_units=64)

    def __init__(self, options, task):
        super().__init__(options, task)
        self.to_latent = extend.MLP(options.network, options.latent_size)
        self.heads = extend.MLP(options.network, 2)  # the reward, and the logit of going on

    def init(self, key):
        encoder_key, dynamics_key, heads_key = jax.random.split(key, 3)
        latent, action = jnp.zeros((1, self.options.latent_size)), self.action_input(self.no_action())
        return {
            "encoder": self.to_latent.init(encoder_key, jnp.zeros((1, self.obs_size))),
            "dynamics": self.to_latent.init(dynamics_key, latent, action),
            "heads": self.heads.init(heads_key, latent, action),
        }

    def encode(self, params, obs, key):
        # Latents of a fixed size cannot shrink to make themselves easy to predict.
        return jax.nn.standardize(self.to_latent(params["encoder"], obs.reshape(len(obs), -1)))

    def step(self, params, state, action, key):
        return jax.nn.standardize(state + self.to_latent(params["dynamics"], state, self.action_input(action)))

    def outcomes(self, params, states, actions, next_states):
        output = self.heads(params["heads"], states, self.action_input(actions))
        return output[..., 0], jax.nn.sigmoid(output[..., 1])

    def initial_state(self, params):
        return {"encoder": params["encoder"]}

    def update_state(self, params, state, hyper):
        return {"encoder": optax.incremental_update(params["encoder"], state["encoder"], hyper["tau"])}

    def window_loss(self, params, state, hyper, windows, key):
        latent = self.encode(params, windows.obs[:, 0], key)
        losses = []
        for t in range(windows.reward.shape[1]):
            row = jax.tree.map(lambda x, t=t: x[:, t], windows)
            reward, logit = self.heads(params["heads"], latent, self.action_input(row.action)).T
            latent = self.step(params, latent, row.action, key)
            target = self.encode(state, row.next_obs, key)
            consistency_loss = jnp.square(latent - target).mean(axis=1)
            reward_loss = optax.huber_loss(reward, row.reward)
            continuation_loss = optax.sigmoid_binary_cross_entropy(logit, 1.0 - row.terminated)
            losses.append(jnp.stack([consistency_loss, reward_loss, continuation_loss]))

        counted = extend.in_first_episode(windows)[None]  # a window may run on into the next episode
        consistency_loss, reward_loss, continuation_loss = jnp.stack(losses, axis=2).mean(axis=(1, 2), where=counted)
        loss = hyper["consistency_weight"] * consistency_loss + reward_loss + continuation_loss
        return extend.WindowLoss(loss, {"consistency_loss": consistency_loss, "reward_loss": reward_loss}, windows)


if __name__ == "__main__":
    agent = {
        "kind": "model_based",
        "model": {"kind": LatentConsistency},
        "learner": {"kind": "sac"},
        "planner": {"kind": "mppi", "horizon": 5, "in_training": False},
        "window_length": 5,
        "horizon": 3,
    }
    config = {"env": {"name": "gymnax/Pendulum-v1"}, "agent": agent, "steps": 10_000, "eval": {"every": 2000}}
    worldmodel.train(config, "runs/latent-consistency")
    for name, overrides in (("MPPI", {}), ("SAC alone", {"agent.planner": None})):
        scores = worldmodel.evaluate_run("runs/latent-consistency", overrides=overrides, plug_ins=[LatentConsistency])
        print(name, scores["score"])
