"""The latent ensemble behind an image encoder: in place of each observation, it remembers and predicts an embedding.

The encoder learns from a decoder's errors, and from those of the members and the heads.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from environments.task import Task
from worldmodel.config.options.models import EnsembleOptions
from worldmodel.maths.kernels import only_where
from worldmodel.maths.pytrees import Metrics, Params, gradient_only
from worldmodel.maths.scales import Statistics, no_moments, no_statistics
from worldmodel.models.ensemble import Entries
from worldmodel.models.latent_ensemble import LatentEnsemble
from worldmodel.models.statistics import STATISTICS, with_rows
from worldmodel.networks.contrast import (
    BACKGROUND_FRAMES,
    balanced_error,
    contrast,
    from_contrast,
    no_background,
    update_background,
)
from worldmodel.networks.images import FIRSTS_AT_ONCE, ImageDecoder, embed, images_of, in_turns, scaled, unscaled
from worldmodel.networks.layers import Linear, Network
from worldmodel.networks.observations import flatten
from worldmodel.networks.one_hot import Features, dense
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import as_rows, as_windows, episode_starts

USUAL_CHANGE = 0.3  # of an embedding's entry in a step
TARGET_GRADIENT = 0.5  # the share that reaches the encoder through the next embedding, and makes it smooth
DECODED_STRIDE = 4  # neighbouring frames teach the decoder little more than one does
DECODER_NOISE = 0.1
IMAGE_WEIGHT, CENTRING_WEIGHT = 0.5, 2.0


class PixelEnsemble(LatentEnsemble):
    """Its state is (e, z, memory), where the embedding e has a mean of 0 and a deviation of 1 over its entries."""

    features_begin_with_observations = False

    def __init__(self, options: EnsembleOptions, task: Task) -> None:
        super().__init__(options, task)
        self.images = images_of(task, "agent.model.encoder")
        network = options.network.model_copy(update={"norm": "rms"})

        def embedding(contrasts: Array) -> Array:
            found = Linear(network, options.embedding)(embed(options.image, network, self.images, contrasts))
            return jax.nn.standardize(found)

        self.encoder = Network(embedding)
        self.decoder = ImageDecoder(options.image, network, self.images)

    def init(self, key: Array) -> dict[str, Params]:
        encoder_key, decoder_key, key = jax.random.split(key, 3)
        return super().init(key) | {
            "encoder": self.encoder.init(encoder_key, jnp.zeros((1, self.obs_size))),
            "decoder": self.decoder.init(decoder_key, jnp.zeros((1, self.entries.size))),
        }

    def init_scales(self) -> dict[str, Statistics]:
        """An embedding's are fixed, since its past says little of an encoder that has changed."""
        size = self.entries.size
        ones, furthest = jnp.ones(size), jnp.full(size, math.sqrt(size), jnp.float32)
        return {
            "obs": no_statistics(size) | {"variance": ones, "low": -furthest, "high": furthest, "two_valued": 0 * ones},
            "change": no_moments(size) | {"variance": USUAL_CHANGE**2 * ones},
            "reward": no_statistics(1),
            "background": no_background(self.obs_size),
        }

    def rows_to_scale_by(self, rows: Transition) -> Transition:
        return rows._replace(obs=None, next_obs=None)

    def decode(self, params: Params, features: Features) -> Array:
        def pictures(embeddings: Array) -> Array:
            contrasts = self.decoder(params["decoder"], embeddings)
            return unscaled(self.images, from_contrast(params[STATISTICS]["background"], contrasts))

        return in_turns(pictures, self._seen_of(dense(features)))

    def _entries(self) -> Entries:
        return Entries(np.zeros(self.options.embedding, bool), [])

    def _scales_after(self, statistics: Params, rows: Transition) -> Params:
        pictures = scaled(self.images, flatten(rows.obs[:: math.ceil(len(rows.obs) / BACKGROUND_FRAMES)]))
        background = update_background(statistics["background"], pictures)
        return with_rows(statistics, self.rows_to_scale_by(rows)) | {"background": background}

    def _seen(self, params: Params, obs: Array) -> Array:
        return self.encoder(params["encoder"], self._contrast(params, obs))

    def _seen_in(self, params: Params, windows: Transition) -> tuple[Array, Array]:
        """A picture is too dear to be read twice, and most rows begin with the one that the row before ended with."""
        count, chunk = len(windows.reward), math.gcd(windows.reward.size, FIRSTS_AT_ONCE)
        pictures = jnp.concatenate([windows.obs[:, :1], windows.next_obs], axis=1)
        seen = as_windows(self._seen(params, as_rows(pictures)), count)
        restarts = episode_starts(windows).at[:, 0].set(False)
        own = only_where(restarts.ravel(), lambda obs: self._seen(params, obs), (as_rows(windows.obs),), chunk)
        return jnp.where(restarts[..., None], as_windows(own, count), seen[:, :-1]), seen[:, 1:]

    def _target(self, rows: Transition) -> Array:
        embeddings = super()._target(rows)
        return stop_gradient(embeddings) + TARGET_GRADIENT * gradient_only(embeddings)

    def _encoder_losses(self, params: Params, rows: Transition, key: Array) -> Metrics:
        """A constant would be the easiest embedding to predict, so their mean is drawn to 0, and they must vary."""
        embeddings = self._seen_of(rows.extras.after)
        decoded = embeddings[::DECODED_STRIDE]
        decoded += DECODER_NOISE * jax.random.normal(jax.random.fold_in(key, 1), decoded.shape)
        contrasts = self._contrast(params, rows.next_obs[::DECODED_STRIDE])
        return {
            "image_loss": IMAGE_WEIGHT * balanced_error(self.decoder(params["decoder"], decoded), contrasts),
            "centring_loss": CENTRING_WEIGHT * jnp.square(embeddings.mean(axis=0)).sum(),
        }

    def _contrast(self, params: Params, obs: Array) -> Array:
        return contrast(params[STATISTICS]["background"], scaled(self.images, flatten(obs)))
