"""The one-step latent model of Young et al. (2022), "The Benefits of Model-Based Generalization in Reinforcement
Learning": an encoder q(z | o), a prior p(z′ | z, a), a decoder p(o | z), and heads p(r | z, a) and p(c | z, a).
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from environments.task import Task
from worldmodel.config.options.models import LatentModelOptions
from worldmodel.errors import InputError
from worldmodel.maths.pytrees import Distribution, Hyper, Metrics, Params
from worldmodel.models.heads import ModelWithDecoder, weighted_sum
from worldmodel.models.latent_variables import make_latents
from worldmodel.networks.layers import MLP
from worldmodel.networks.observations import Decoder, encoder
from worldmodel.networks.one_hot import Features
from worldmodel.replay.ring import Transition


class LatentModel(ModelWithDecoder):
    """Its state, and the learner's features, are a sampled latent z [B, Z]."""

    Options = LatentModelOptions
    knows_terminal_obs = False

    def __init__(self, options: LatentModelOptions, task: Task) -> None:
        super().__init__(options, task)
        self.latents = make_latents(options)
        self.decoder = Decoder(options, options.network, task, "gaussian", options.learn_obs_std)
        if options.learn_obs_std and self.decoder.likelihood != "gaussian":
            raise InputError(f"agent.model.learn_obs_std: has no effect, as obs_loss is {self.decoder.likelihood}")
        self.to_latent = MLP(options.network, self.latents.outputs)
        self.encoder = encoder("agent.model.encoder", options, options.network, task, self.latents.outputs)

    def init(self, key: Array) -> dict[str, Params]:
        encoder_key, prior_key, decoder_key, heads_key = jax.random.split(key, 4)
        z = jnp.zeros((1, self.latents.size))
        return {
            "encoder": self.encoder.init(encoder_key, jnp.zeros((1, self.obs_size))),
            "prior": self.to_latent.init(prior_key, z, self.action_input(self.no_action())),
            "decoder": self.decoder.init(decoder_key, z),
            **self.init_heads(heads_key, z),
            **self.init_statistics(),
        }

    def encode(self, params: Params, obs: Array, key: Array) -> Features:
        return self.latents.sample(key, self._posterior(params, obs))

    def step(self, params: Params, state: Features, action: Array, key: Array) -> Features:
        return self.latents.sample(key, self._prior(params, state, action))

    def loss(self, params: Params, hyper: Hyper, rows: Transition, key: Array) -> tuple[Array, Metrics]:
        """The loss of Young et al. (2022), as a mean over rows (o, a, r, o′, c) [B, ...], with z ~ q(z | o):

            − obs_weight · c · log p(o | z)
            − reward_weight · log p(r | z, a)
            − continuation_weight · log p(c | z, a)
            + kl_prior_weight · KL(sg q(z′ | o′) ‖ p(z′ | z, a))
            + kl_posterior_weight · KL(q(z′ | o′) ‖ sg p(z′ | z, a))
            + entropy_weight · KL(q(z | o) ‖ uniform, or N(0, I))

        c is 0 where the row terminated, and sg stops the gradient. `terminal_mask` can move the factor c to the KLs.
        """
        kl, obs = self.latents.kl, self.prepared_obs(params, rows.obs)
        posterior, next_posterior = self._both_posteriors(params, rows)
        z = self.latents.sample_with_gradient(key, posterior)
        prior = self._prior(params, z, rows.action)
        heads = self.head_losses(params, z, rows)

        terms = {
            "obs_loss": self.decoder.loss(params["decoder"], z, obs),
            **heads,  # reward_loss and continuation_loss
            "kl_loss": hyper["kl_prior_weight"] * kl(stop_gradient(next_posterior), prior)
            + hyper["kl_posterior_weight"] * kl(next_posterior, stop_gradient(prior)),
            "entropy_loss": kl(posterior, self.latents.uninformed(posterior)),
        }
        masked = "kl_loss" if self.options.terminal_mask == "kl" else "obs_loss"
        terms[masked] = jnp.where(rows.terminated, 0, terms[masked])
        terms = jax.tree.map(jnp.mean, terms)
        return weighted_sum(hyper, terms), terms

    def differentiable_states(self, params: Params, rows: Transition, key: Array) -> tuple[Array, Array, Array]:
        sample, (next_key, prior_key) = self.latents.differentiable_sample, jax.random.split(key)
        posterior, next_posterior = self._both_posteriors(params, rows)
        z = sample(key, posterior)  # the very one that the loss draws
        return z, sample(next_key, next_posterior), sample(prior_key, self._prior(params, z, rows.action))

    def beliefs(self, params: Params, rows: Transition, key: Array) -> tuple[Distribution, Distribution]:
        prior = self._prior(params, self.encode(params, rows.obs, key), rows.action)
        return self._posterior(params, rows.next_obs), prior

    def _posterior(self, params: Params, obs: Array) -> Distribution:
        return self.latents.posterior(self.encoder(params["encoder"], self.prepared_obs(params, obs)))

    def _both_posteriors(self, params: Params, rows: Transition) -> tuple[Distribution, Distribution]:
        """q(z | o) and q(z′ | o′), encoded as one batch."""
        both = jnp.stack([self.prepared_obs(params, rows.obs), self.prepared_obs(params, rows.next_obs)])
        encoded = self.encoder(params["encoder"], both)
        return self.latents.posterior(encoded[0]), self.latents.posterior(encoded[1])

    def _prior(self, params: Params, z: Features, action: Array) -> Distribution:
        return self.latents.prior(self.to_latent(params["prior"], z, self.action_input(action)))
