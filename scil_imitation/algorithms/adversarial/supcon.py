"""SupCon over a discriminator's batch, in which each minibatch starts with the expert's rows."""

import warnings
from collections.abc import Sequence
from typing import Literal, get_args

import torch as th
from gymnasium.spaces import Space

from scil_imitation.algorithms.adversarial.samples import TransitionBatch
from scil_imitation.objectives.losses import Positives, match_labels
from scil_imitation.objectives.positives import PositiveRule
from scil_imitation.objectives.supcon import SupCon
from scil_imitation.space_utils.discretizer import BinCounts
from scil_imitation.training.gradient_cache import GradientCache
from scil_imitation.utils.argument_checks import require_choice

Labels = Literal["actions", "source"]


def _match_expert_rows(is_expert: th.Tensor) -> Positives:
    """Return PCIL's positives: all pairs of expert rows. Generator rows are only negatives."""
    indices = th.arange(len(is_expert), device=is_expert.device)
    return match_labels(th.where(is_expert, -1, indices))


def make_supcon(
    labels: Labels,
    action_space: Space,
    temperature: float,
    positives: PositiveRule,
    n_bins: BinCounts,
) -> SupCon:
    """Return a `SupCon` whose positives share an action or, for "source", are both expert rows."""
    require_choice("labels", labels, get_args(Labels))
    if positives == "sequence":
        raise ValueError(
            "positives='sequence' needs consecutive actions, which a discriminator's batches do "
            "not hold: pass 'auto' or 'bins'."
        )
    supcon = SupCon(action_space, temperature, positives, n_bins)
    if labels == "source":
        supcon.select_positives = _match_expert_rows
    return supcon


class DiscriminatorSupCon:
    """The SupCon loss of one discriminator update, back-propagated one minibatch at a time.

    Args:
        supcon: The result of `make_supcon` for `labels`.
        labels: "actions" contrasts the expert's rows by action, and "source" all rows by source.
        minibatches: The update's minibatches, each with equally many expert and generator rows.
        device: The reward network's device.

    Attributes:
        row_count: The number of leading rows of each minibatch that are contrasted.
    """

    def __init__(
        self,
        supcon: SupCon,
        labels: Labels,
        minibatches: Sequence[TransitionBatch],
        device: th.device,
    ) -> None:
        expert_count = len(minibatches[0].acts) // 2
        if labels == "actions":
            self.row_count = expert_count
            label_chunks = [th.as_tensor(batch.acts[:expert_count]) for batch in minibatches]
        else:
            self.row_count = 2 * expert_count
            label_chunks = [th.arange(self.row_count) < expert_count] * len(minibatches)
        self._supcon = supcon
        self._labels = th.cat(label_chunks).to(device)
        self._cache: GradientCache[TransitionBatch] | None = None
        self._embeddings: list[th.Tensor] = []

    def fill_cache(self, cache: GradientCache[TransitionBatch]) -> None:
        """Back-propagate the full batch's loss into `cache`, for `compute_loss` to use."""
        self._compute_batch_loss(cache.embeddings).backward()
        self._cache = cache

    def _compute_batch_loss(self, embeddings: th.Tensor) -> th.Tensor:
        self._supcon.monitor_collapse(embeddings.detach())
        return self._supcon.compute_loss(embeddings, self._labels)

    def compute_loss(self, embeddings: th.Tensor) -> th.Tensor:
        """Return a scalar with the loss's gradient for the next minibatch's `embeddings`."""
        self._embeddings.append(embeddings.detach())
        if not embeddings.requires_grad:
            warnings.warn(
                "The reward network has no trainable hidden layer for SupCon to train. Add one, "
                "or pass supcon_weight=0.",
                stacklevel=2,
            )
            return embeddings.new_zeros(())
        if self._cache is None:
            return self._compute_batch_loss(embeddings)
        return self._cache.compute_surrogate_loss(len(self._embeddings) - 1, embeddings)

    def compute_metrics(self) -> dict[str, float]:
        """Return SupCon's defined metrics over the minibatches passed to `compute_loss`."""
        metrics = self._supcon.metrics(th.cat(self._embeddings), self._labels)
        return {name: float(value) for name, value in metrics.items() if value is not None}
