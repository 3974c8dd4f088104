"""The one-step latent model: encoder q(z|o), prior p(z′|z,a), decoder p(o|z), and heads on (z, a)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from environments.task import Task
from worldmodel.config.options.models import LatentModelOptions
from worldmodel.errors import InputError
from worldmodel.models.contract import Metrics
from worldmodel.models.decoder import Decoder
from worldmodel.models.latents import balanced_kl, make_latents
from worldmodel.models.learned import LatentVariableModel, weighted_sum
from worldmodel.networks.conv import ConvMLP
from worldmodel.networks.layers import Params
from worldmodel.networks.mlp import MLP
from worldmodel.networks.one_hot import Features
from worldmodel.networks.optimiser import Hyper
from worldmodel.replay.ring import Transition


class LatentModel(LatentVariableModel):
    """Its state, and the learner's features, are a sampled latent z [B, Z]."""

    Options = LatentModelOptions
    knows_terminal_obs = False

    def __init__(self, options: LatentModelOptions, task: Task) -> None:
        super().__init__(options, task)
        self.latents = make_latents(options)
        self._masked_loss = {"reconstruction": "obs_loss", "kl": "kl_loss"}[options.terminal_mask]
        self.decoder = Decoder(options, options.network, task, "gaussian", options.learn_obs_std)
        if options.learn_obs_std and self.decoder.likelihood != "gaussian":
            raise InputError(f"agent.model.learn_obs_std: has no effect, as obs_loss is {self.decoder.likelihood}")
        self.to_latent = MLP(options.network, self.latents.outputs)
        grid = self.decoder.grid
        self.encoder = ConvMLP(options.network, grid, self.latents.outputs) if grid else self.to_latent

    def init(self, key: Array) -> dict[str, Params]:
        encoder_key, prior_key, decoder_key, heads_key = jax.random.split(key, 4)
        z = jnp.zeros((1, self.latents.size))
        return {
            "encoder": self.encoder.init(encoder_key, jnp.zeros((1, self.obs_size))),
            "prior": self.to_latent.init(prior_key, z, self.action_input(self.no_action())),
            "decoder": self.decoder.init(decoder_key, z),
            **self.init_heads(heads_key, z),
        }

    def encode(self, params: Params, obs: Array, key: Array) -> Features:
        return self.latents.sample(key, self._posterior(params, obs))

    def step(self, params: Params, state: Features, action: Array, key: Array) -> Features:
        return self.latents.sample(key, self._prior(params, state, action))

    def loss(self, params: Params, hyper: Hyper, rows: Transition, key: Array) -> tuple[Array, Metrics]:
        latents, obs = self.latents, self.decoder.prepare(rows.obs)
        posterior, next_posterior = self._both_posteriors(params, rows)
        z = latents.sample_with_gradient(key, posterior)
        prior = self._prior(params, z, rows.action)

        kl = balanced_kl(latents, next_posterior, prior, hyper["kl_prior_weight"], hyper["kl_posterior_weight"])
        terms = self.head_losses(params, z, rows) | {
            "obs_loss": self.decoder.loss(params["decoder"], z, obs),
            "kl_loss": kl,
            "entropy_loss": latents.kl(posterior, latents.uninformed(posterior)),
        }
        terms[self._masked_loss] = jnp.where(rows.terminated, 0, terms[self._masked_loss])
        terms = jax.tree.map(jnp.mean, terms)
        return weighted_sum(terms, hyper), terms

    def differentiable_states(self, params: Params, rows: Transition, key: Array) -> tuple[Array, Array, Array]:
        sample, (next_key, prior_key) = self.latents.differentiable_sample, jax.random.split(key)
        posterior, next_posterior = self._both_posteriors(params, rows)
        z = sample(key, posterior)  # the very one that the loss draws
        return z, sample(next_key, next_posterior), sample(prior_key, self._prior(params, z, rows.action))

    def beliefs(self, params: Params, rows: Transition, key: Array) -> tuple[Any, Any]:
        prior = self._prior(params, self.encode(params, rows.obs, key), rows.action)
        return self._posterior(params, rows.next_obs), prior

    def _posterior(self, params: Params, obs: Array) -> Any:
        return self.latents.posterior(self.encoder(params["encoder"], self.decoder.prepare(obs)))

    def _both_posteriors(self, params: Params, rows: Transition) -> tuple[Any, Any]:
        """Of o and o′, encoded as one batch."""
        both = jnp.stack([self.decoder.prepare(rows.obs), self.decoder.prepare(rows.next_obs)])
        encoded = self.encoder(params["encoder"], both)
        return self.latents.posterior(encoded[0]), self.latents.posterior(encoded[1])

    def _prior(self, params: Params, z: Features, action: Array) -> Any:
        return self.latents.prior(self.to_latent(params["prior"], z, self.action_input(action)))
