"""A whole agent: DQN on n-step returns, with no model."""

import jax
import jax.numpy as jnp
import optax

import worldmodel
from worldmodel import extend


class NStepDQN(extend.Agent):
    class Options(extend.Agent.Options):
        joins_populations = splits_over_devices = True

        batch_size: extend.Size = 64
        window_length: extend.Size = 3  # the n of the returns
        lr: extend.Weight = 1e-3
        gamma: extend.Probability = 0.99
        tau: extend.Probability = 0.01
        epsilon: extend.Probability = 0.1
        network: extend.NetworkOptions = extend.NetworkOptions(hidden_layers=2, hidden_units=64)
        optimiser: extend.OptimiserOptions = extend.OptimiserOptions()

    def __init__(self, options, task):
        super().__init__(options, task)
        self.network = extend.MLP(options.network, task.action_space.n)

    def q(self, params, obs):
        return self.network(params["q"], obs.reshape(len(obs), -1))

    def init(self, key, hyper):
        params = {"q": self.network.init(key, jnp.zeros((1, self.task.obs_spec.size)))}
        optimiser = extend.init_optimiser(params, self.options.optimiser)
        return extend.AgentState(params, hyper, {"target": params, "optimiser": optimiser})

    def act(self, state, carry, timestep, key, explore):
        coin_key, action_key = jax.random.split(key)
        greedy = self.q(state.params, timestep.obs).argmax(axis=1)
        uniform = jax.random.randint(action_key, greedy.shape, 0, self.task.action_space.n)
        explores = explore & jax.random.bernoulli(coin_key, state.hyper["epsilon"], greedy.shape)
        return carry, jnp.where(explores, uniform, greedy)

    def update(self, state, batch, updates, key):
        params, hyper, training = state
        rows, discounts = extend.n_step_rows(batch, hyper["gamma"])
        targets = rows.reward + discounts * self.q(training["target"], rows.next_obs).max(axis=1)

        def loss_of(params):
            chosen = self.q(params, rows.obs)[jnp.arange(len(targets)), rows.action]
            return jnp.square(chosen - targets).mean()

        loss, gradients = jax.value_and_grad(loss_of)(params)
        params, optimiser = extend.optimiser_step(
            params, training["optimiser"], gradients, hyper, self.options.optimiser
        )
        target = optax.incremental_update(params, training["target"], hyper["tau"])
        return extend.AgentState(params, hyper, {"target": target, "optimiser": optimiser}), {"q_loss": loss}


if __name__ == "__main__":
    config = {"env": {"name": "gymnax/CartPole-v1"}, "agent": {"kind": NStepDQN}, "steps": 20_000}
    worldmodel.train(config, "runs/n-step-dqn")
    print(worldmodel.evaluate_run("runs/n-step-dqn", plug_ins=[NStepDQN])["score"])
