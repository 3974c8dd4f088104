"""An auxiliary loss: the model's states should tell which action led from one to the next."""

import optax

import worldmodel
from worldmodel import extend


class InverseDynamics(extend.ExtraLoss):
    class Options(extend.Options):
        network: extend.NetworkOptions = extend.NetworkOptions(hidden_layers=1, hidden_units=64)

    def init(self, key, batch):
        return self.classifier().init(key, batch.state, batch.next_state)

    def __call__(self, params, hyper, batch, key):
        logits = self.classifier()(params, batch.state, batch.next_state)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch.action).mean()
        return loss, {"accuracy": (logits.argmax(axis=-1) == batch.action).mean()}

    def classifier(self):
        return extend.MLP(self.options.network, self.task.action_space.n)


if __name__ == "__main__":
    config = {"extends": "quickstart", "agent": {"model": {"extra_losses": {"inverse": {"kind": InverseDynamics}}}}}
    config["sweep"] = {"agent.model.extra_losses.inverse.weight": [0, 1, 10]}
    worldmodel.train(config, "runs/inverse-dynamics")
