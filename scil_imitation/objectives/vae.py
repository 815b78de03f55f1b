"""The variational autoencoder objective."""

import torch as th
from torch import nn
from torch.nn import functional as F

from scil_imitation.data.sources import Loader
from scil_imitation.objectives.base import Objective, Sample, Setting
from scil_imitation.objectives.decoders import Decoder
from scil_imitation.serialization.registry import register
from scil_imitation.type_aliases import Metrics
from scil_imitation.utils.argument_checks import require_positive

_LATENT_SIZE = 128
_MIN_SCALE = 1e-6


@register("vae")
class VAE(Objective):
    """Variational autoencoder loss on the embedding: `mean squared error + beta * KL`.

    Args:
        weight: The coefficient of the loss.
        beta: The coefficient of the KL divergence of the posterior from a standard normal prior.
    """

    needs_expert = False

    def __init__(self, weight: float = 1.0, *, beta: float = 1e-6) -> None:
        super().__init__(weight)
        require_positive("beta", beta, allow_zero=True)
        self._beta = beta

    def build(self, setting: Setting) -> None:
        """Create the posterior head and the decoder."""
        self.posterior = nn.Linear(setting.encoder.width, 2 * _LATENT_SIZE)
        self.decoder = Decoder(_LATENT_SIZE, setting.observation_space)

    def fit(self, batches: Loader) -> None:
        """Fit the statistics of the observations."""
        self.decoder.fit(batches)

    def terms(self, sample: Sample) -> Metrics:
        """Return "loss", and its components "error" and "kl"."""
        mean, raw_scale = self.posterior(sample.embeddings).chunk(2, dim=1)
        scale = F.softplus(raw_scale) + _MIN_SCALE
        latents = mean + scale * th.randn_like(mean)
        error = sample.in_minibatches(self.decoder, latents, sample.obs).mean()
        kl = ((mean.square() + scale.square() - 1) / 2 - scale.log()).sum(dim=1).mean()
        return {"loss": error + self._beta * kl, "error": error, "kl": kl}
