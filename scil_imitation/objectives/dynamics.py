"""Forward and inverse dynamics objectives."""

from functools import partial

import torch as th
from torch import nn

from scil_imitation.data.sources import Loader
from scil_imitation.networks.heads import GaussianHead, MixedHead
from scil_imitation.objectives.base import Objective, Sample, Setting
from scil_imitation.objectives.decoders import Decoder, Flattener
from scil_imitation.serialization.registry import register
from scil_imitation.type_aliases import Metrics

_LATENT_SIZE = 128


@register("dynamics")
class Dynamics(Objective):
    """Mean squared error of the next observation, predicted from the embedding and the action.

    Args:
        weight: The coefficient of the loss.
    """

    steps_ahead = 1
    needs_expert = False

    def build(self, setting: Setting) -> None:
        """Create the action encoders and the decoder."""
        layout = setting.actions
        self._columns = [layout.columns[name] for name in layout.parts]
        flatteners = [Flattener(subspace) for subspace in layout.parts.values()]
        self.flatteners = nn.ModuleList(flatteners)
        self.from_embedding = nn.Linear(setting.encoder.width, _LATENT_SIZE)
        self.from_action = nn.Linear(sum(flattener.size for flattener in flatteners), _LATENT_SIZE)
        self.decoder = Decoder(_LATENT_SIZE, setting.observation_space)

    def fit(self, batches: Loader) -> None:
        """Fit the statistics of the actions and observations."""
        rows = th.tensor(batches.get_action_rows(), dtype=th.float32)
        for columns, flattener in zip(self._columns, self.flatteners, strict=True):
            assert isinstance(flattener, Flattener)
            flattener.fit(partial(list, [rows[:, columns]]))
        self.decoder.fit(batches)

    def terms(self, sample: Sample) -> Metrics:
        """Return the prediction error as "loss"."""
        rows = sample.acts.reshape(len(sample.acts), -1)
        pairs = zip(self._columns, self.flatteners, strict=True)
        actions = th.cat([flattener(rows[:, columns]) for columns, flattener in pairs], dim=1)
        latents = self.from_embedding(sample.embeddings) + self.from_action(actions)
        return {"loss": sample.in_minibatches(self.decoder, latents, sample.later[1]).mean()}


@register("inverse_dynamics")
class InverseDynamics(Objective):
    """Negative log-likelihood of the action, under a linear head on two consecutive embeddings.

    Args:
        weight: The coefficient of the loss.
    """

    steps_ahead = 1
    needs_expert = False

    def build(self, setting: Setting) -> None:
        """Create the action head."""
        make_continuous_head = partial(GaussianHead, log_std_init=0)
        self.head = MixedHead(2 * setting.encoder.width, setting.actions, make_continuous_head)

    def terms(self, sample: Sample) -> Metrics:
        """Return the negative log-likelihood as "loss"."""
        features = th.cat([sample.embeddings, sample.embed(sample.later[1])], dim=1)
        return {
            "loss": -self.head(features).log_prob(sample.acts.reshape(len(features), -1)).mean()
        }
