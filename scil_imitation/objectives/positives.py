"""Selection of SupCon's positive pairs from a batch of actions."""

from typing import Literal, get_args

import numpy as np
import torch as th
from gymnasium.spaces import Space

from scil_imitation.objectives.losses import Positives, fill_diagonal, match_labels
from scil_imitation.space_utils.discretizer import ActionDiscretizer, BinCounts
from scil_imitation.utils.argument_checks import require_choice
from scil_imitation.utils.torch_state import DeviceConstant

PositiveRule = Literal["auto", "bins", "sequence"]

# An anchor with no positive in its bins gets `batch_size // _SAMPLES_PER_NEIGHBOUR` neighbours.
_SAMPLES_PER_NEIGHBOUR = 16
# Each action of a sequence counts this much less than the previous one.
_SEQUENCE_DISCOUNT = 0.8
# A positive's weight falls by a factor of e with this fraction of differing actions.
_SEQUENCE_DISTANCE_SCALE = 0.1


class PositiveSelector:
    """Maps a batch of actions to the mask of positive pairs, by tensor operations alone.

    "bins" is the paper's rule: the same bins, of uniform width. "auto" uses quantile bins, and
    falls back to the nearest neighbours for an anchor whose bins hold no other sample. "sequence"
    gives every other sample a weight that falls with the distance between their action sequences.

    Args:
        action_space: The space of the actions.
        rule: "auto", "bins" or "sequence".
        n_bins: The number of bins of each continuous dimension.

    Attributes:
        discretizer: Maps actions to bins.
    """

    def __init__(self, action_space: Space, rule: PositiveRule, n_bins: BinCounts) -> None:
        require_choice("positives", rule, get_args(PositiveRule))
        self.discretizer = ActionDiscretizer(action_space, n_bins, quantiles=rule == "auto")
        layout = self.discretizer.layout
        self._layout = layout
        self.compares_sequences = rule == "sequence"
        self._is_single_categorical = layout.size == 1 and len(layout.continuous_columns) == 0
        # All other values of a single categorical action are equally distant.
        self._adds_neighbours = rule == "auto" and not self._is_single_categorical
        self._continuous_columns = DeviceConstant(layout.continuous_columns)
        # Each column of the one-hot code compares one discrete column with one of its values.
        discrete = np.setdiff1d(np.arange(layout.size), layout.continuous_columns)
        values = [np.arange(layout.low[column], layout.high[column] + 1) for column in discrete]
        self._one_hot_columns = DeviceConstant(discrete.repeat([len(item) for item in values]))
        self._one_hot_values = DeviceConstant(np.concatenate([np.zeros(0), *values]))

    def __call__(self, actions: th.Tensor) -> Positives:
        """Return the positives of N actions, given as (N,) or (N, columns), or as sequences."""
        if self.compares_sequences:
            return self._compare_sequences(actions)
        if actions.ndim == 1 and self._is_single_categorical:
            return match_labels(actions)
        rows = actions.detach().reshape(len(actions), self._layout.size).double()
        compute_bin_mask = self._compare_bins(rows)
        if not self._adds_neighbours:
            return compute_bin_mask
        points = self._embed_actions(rows)
        neighbour_count = max(1, len(rows) // _SAMPLES_PER_NEIGHBOUR)

        def compute_mask(anchors: slice) -> th.Tensor:
            mask = compute_bin_mask(anchors)
            distances = th.cdist(points[anchors], points)
            max_distances = distances.amax(dim=1, keepdim=True)
            fill_diagonal(distances, anchors, th.inf)
            nearest = distances.topk(neighbour_count, largest=False).values
            is_neighbour = (distances <= nearest[:, -1:]) & (distances < max_distances)
            return th.where(mask.any(dim=1, keepdim=True), mask, is_neighbour)

        return compute_mask

    def _compare_sequences(self, sequences: th.Tensor) -> Positives:
        """Return soft positives for (N, offsets, columns) actions. The nearest has weight 1."""
        batch_size = len(sequences)
        rows = sequences.detach().reshape(-1, self._layout.size).double()
        codes = self._embed_actions(rows)
        codes = codes.view(batch_size, -1, codes.shape[1])
        discounts = _SEQUENCE_DISCOUNT ** th.arange(codes.shape[1], device=codes.device)
        # With this scale, the squared distance is the discounted fraction of differing values.
        scales = (discounts / (2 * self._layout.size * discounts.sum())).sqrt()
        points = (codes * scales[:, None]).flatten(1)

        def compute_weights(anchors: slice) -> th.Tensor:
            distances = th.cdist(points[anchors], points).square_()
            fill_diagonal(distances, anchors, th.finfo(distances.dtype).max)
            excess = distances - distances.amin(dim=1, keepdim=True)
            return fill_diagonal(excess.div_(-_SEQUENCE_DISTANCE_SCALE).exp_(), anchors, 0)

        return compute_weights

    def _compare_bins(self, rows: th.Tensor) -> Positives:
        digits = self.discretizer.compute_digits(rows)
        labels = self.discretizer.combine_digits(digits)
        if labels is not None:
            return match_labels(labels)
        codes = digits.float()
        return lambda anchors: fill_diagonal(
            th.cdist(codes[anchors], codes, p=0) == 0, anchors, False
        )

    def _embed_actions(self, rows: th.Tensor) -> th.Tensor:
        """Return standardised continuous columns beside one-hot discrete ones, as float32.

        Two different categories are then as far apart as two random values of a continuous column.
        """
        blocks = []
        if len(self._layout.continuous_columns):
            values = rows.index_select(1, self._continuous_columns.get(rows.device))
            std, mean = th.std_mean(values, dim=0, correction=0)
            blocks.append(((values - mean) / std.masked_fill_(std == 0, 1)).float())
        if len(self._layout.continuous_columns) < self._layout.size:
            values = rows.index_select(1, self._one_hot_columns.get(rows.device))
            blocks.append((values == self._one_hot_values.get(rows.device)).float())
        return th.cat(blocks, dim=1)
