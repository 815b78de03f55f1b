"""SupCon on action labels, with diagnostic metrics and detection of embedding collapse."""

import warnings
from collections.abc import Callable

import torch as th
from gymnasium.spaces import Space

from scil_imitation.objectives.base import Objective, Sample
from scil_imitation.objectives.losses import Positives, SupConLoss, normalize_rows, split_anchors
from scil_imitation.objectives.positives import PositiveRule, PositiveSelector
from scil_imitation.serialization.registry import register
from scil_imitation.space_utils.discretizer import BinCounts
from scil_imitation.type_aliases import Metrics

_COLLAPSE_CHECK_INTERVAL = 10
_COLLAPSE_UPDATE_COUNT = 100
_MIN_VARIANCE = 1e-6


@register("supcon")
class SupCon(Objective):
    """Supervised contrastive loss whose positive pairs are observations with matching actions.

    Args:
        action_space: The space of the actions.
        temperature: The divisor of the cosine similarities.
        positives: "bins" pairs actions in the same uniform bins, as the SCIL paper does. "auto"
            uses quantile bins, and nearest neighbours for an action that is alone in its bins.
            "sequence" weights pairs by the similarity of their next actions, and takes actions of
            shape (N, steps, columns).
        n_bins: The number of bins of each continuous dimension, as in `SCILBC`.

    Attributes:
        discretizer: Maps actions to bins. The first batch fixes the bins, unless
            `discretizer.fit` was called before it.
        select_positives: Maps a batch of actions to the mask of positive pairs.
    """

    name = "supcon"

    def __init__(
        self,
        action_space: Space,
        temperature: float = 0.07,
        positives: PositiveRule = "auto",
        n_bins: BinCounts = 5,
    ) -> None:
        super().__init__()
        self.loss = SupConLoss(temperature)
        selector = PositiveSelector(action_space, positives, n_bins)
        self.select_positives: Callable[[th.Tensor], Positives] = selector
        self.discretizer = selector.discretizer
        self.compares_sequences = selector.compares_sequences
        self._update_count = 0
        self._last_uncollapsed_update = 0
        self._has_warned = False

    def forward(self, embeddings: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """Return the scalar loss of (N, D) `embeddings` and their N `actions`, for one update.

        Raises:
            ValueError: If an action is outside the action space.
        """
        rows = actions.flatten(0, 1) if self.compares_sequences else actions
        self.discretizer.layout.validate(rows.detach().cpu().double().numpy())
        self.monitor_collapse(embeddings.detach())
        return self.compute_loss(embeddings, actions)

    def compute_loss(self, embeddings: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """Return the loss as `forward` does, without validation or collapse detection."""
        return self.loss.compute_with_positives(embeddings, self.select_positives(actions))

    def terms(self, sample: Sample) -> Metrics:
        """Return the loss over all processes' rows and, if `sample.report`, the metrics."""
        embeddings = sample.gather(sample.embeddings)
        actions = sample.acts
        if self.compares_sequences and sample.act_sequence is not None:
            actions = sample.act_sequence
        actions = sample.gather(actions)
        metrics = self.metrics(embeddings, actions) if sample.report else {}
        terms: Metrics = {name.removeprefix("supcon_"): value for name, value in metrics.items()}
        if self.weight:
            terms["loss"] = self.compute_loss(embeddings, actions)
        return terms

    @th.no_grad()
    def metrics(self, embeddings: th.Tensor, actions: th.Tensor) -> dict[str, th.Tensor | None]:
        """Return the metrics of (N, D) `embeddings` and their N `actions`, by log key.

        They are the loss, the fraction of anchors with a positive, and the mean cosine
        similarities of positive and of negative pairs. A mean over no pairs is None.
        """
        positives = self.select_positives(actions)
        vectors = normalize_rows(embeddings)
        matched_anchor_count = 0
        positive_count = 0.0
        positive_sum = vectors.new_zeros(())
        for anchors in split_anchors(len(vectors)):
            mask = positives(anchors).to(vectors.dtype)
            counts = mask.sum(dim=1).double()
            matched_anchor_count += int(counts.count_nonzero())
            positive_count += float(counts.sum())
            positive_sum += (mask @ vectors * vectors[anchors]).sum()
        # The sum over all pairs needs no N x N matrix.
        negative_sum = vectors.sum(dim=0).square().sum() - vectors.square().sum() - positive_sum
        negative_count = len(vectors) * (len(vectors) - 1) - positive_count
        return {
            "supcon_loss": self.loss.compute_with_positives(embeddings, positives),
            "supcon_positive_share": th.tensor(matched_anchor_count / len(vectors)),
            "supcon_positive_similarity": positive_sum / positive_count if positive_count else None,
            "supcon_negative_similarity": negative_sum / negative_count if negative_count else None,
        }

    def monitor_collapse(self, embeddings: th.Tensor) -> None:
        """Record an update's (N, D) embeddings; warn once if all rows are equal for 100 updates."""
        self._update_count += 1
        if self._update_count % _COLLAPSE_CHECK_INTERVAL or self._has_warned:
            return
        if len(embeddings) < 2 or normalize_rows(embeddings).var(dim=0).sum() > _MIN_VARIANCE:
            self._last_uncollapsed_update = self._update_count
        elif self._update_count - self._last_uncollapsed_update >= _COLLAPSE_UPDATE_COUNT:
            self._has_warned = True
            warnings.warn(
                f"The embeddings have collapsed: for {_COLLAPSE_UPDATE_COUNT} updates, all "
                "observations had the same embedding, so the SupCon loss is constant at "
                "ln(batch_size - 1). Either the observations are nearly identical, or the "
                "features extractor has dead units. Standardise the input "
                "(policy=None does), or lower the learning rate or supcon_weight.",
                stacklevel=2,
            )
