"""The one-step latent model: encoder q(z|o), prior p(z′|z,a), decoder p(o|z), and heads on (z, a)."""

import jax
import jax.numpy as jnp
from jax import Array

from environments.task import Task
from worldmodel.config.agents import LatentModelOptions
from worldmodel.errors import InputError
from worldmodel.maths.distributions import bernoulli_nll, gaussian_nll
from worldmodel.models.base import flatten
from worldmodel.models.contract import Metrics
from worldmodel.models.latents import SMALLEST_STD, balanced_kl, make_latents
from worldmodel.models.learned import ModelWithHeads, prediction_loss
from worldmodel.networks.mlp import MLP, Params
from worldmodel.networks.one_hot import Features
from worldmodel.networks.optimiser import Hyper
from worldmodel.replay.ring import Transition


class LatentModel(ModelWithHeads):
    """Its state, and the learner's features, are a sampled latent z [B, Z]."""

    def __init__(self, options: LatentModelOptions, task: Task) -> None:
        super().__init__(options, task)
        if options.learn_obs_std and self.binary:
            raise InputError("agent.model.learn_obs_std: has no effect, as the decoder is Bernoulli")
        self.latents = make_latents(options)
        self.to_latent = MLP(options.network, self.latents.outputs)
        self.decoder = MLP(options.network, self.obs_size * (2 if options.learn_obs_std else 1))

    def init(self, key: Array) -> dict[str, Params]:
        encoder_key, prior_key, decoder_key, heads_key = jax.random.split(key, 4)
        z = jnp.zeros((1, self.latents.size))
        return {
            "encoder": self.to_latent.init(encoder_key, jnp.zeros((1, self.obs_size))),
            "prior": self.to_latent.init(prior_key, z, self.example_action()),
            "decoder": self.decoder.init(decoder_key, z),
            **self.init_heads(heads_key, z),
        }

    def encode(self, params: Params, obs: Array, key: Array) -> Features:
        return self.latents.sample(key, self.latents.posterior(self.to_latent(params["encoder"], flatten(obs))))

    def step(self, params: Params, state: Features, action: Array, key: Array) -> Features:
        output = self.to_latent(params["prior"], state, self.action_input(action))
        return self.latents.sample(key, self.latents.prior(output))

    def loss(self, params: Params, hyper: Hyper, rows: Transition, key: Array) -> tuple[Array, Metrics]:
        latents, obs = self.latents, flatten(rows.obs)
        encoded = self.to_latent(params["encoder"], jnp.stack([obs, flatten(rows.next_obs)]))  # one batch
        posterior, next_posterior = latents.posterior(encoded[0]), latents.posterior(encoded[1])
        z = latents.differentiable_sample(key, posterior)
        prior = latents.prior(self.to_latent(params["prior"], z, self.action_input(rows.action)))

        kl = balanced_kl(latents, next_posterior, prior, hyper["kl_prior_weight"], hyper["kl_posterior_weight"])
        terms = self.head_losses(params, z, rows) | {
            "obs_loss": self._reconstruction_loss(params, z, obs),
            "kl_loss": jnp.where(rows.terminated, 0, kl),  # nothing follows a terminal step
            "entropy_loss": latents.kl(posterior, latents.uninformed(posterior)),
        }
        terms = jax.tree.map(jnp.mean, terms)
        loss = prediction_loss(terms, hyper) + terms["kl_loss"] + hyper["entropy_weight"] * terms["entropy_loss"]
        return loss, terms

    def _reconstruction_loss(self, params: Params, z: Array, obs: Array) -> Array:
        """−log p(o|z), [B]."""
        output = self.decoder(params["decoder"], z)
        if self.binary:
            return bernoulli_nll(output, obs).sum(axis=-1)
        if not self.options.learn_obs_std:
            return gaussian_nll(output, 1.0, obs).sum(axis=-1)
        mean, raw_std = jnp.split(output, 2, axis=-1)
        return gaussian_nll(mean, jnp.maximum(jax.nn.softplus(raw_std), SMALLEST_STD), obs).sum(axis=-1)
