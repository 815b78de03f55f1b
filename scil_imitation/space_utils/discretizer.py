"""Discretization of actions into class labels."""

import math
from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np
import torch as th
from gymnasium import spaces

from scil_imitation.space_utils.action_arrays import ActionBatch, as_actions
from scil_imitation.space_utils.action_layout import ActionLayout
from scil_imitation.space_utils.spaces import ROOT_KEY
from scil_imitation.utils.argument_checks import require_count
from scil_imitation.utils.torch_state import DeviceConstant

BinCounts = int | Sequence[int] | Mapping[str, int | Sequence[int]]

_DEFAULT_BIN_COUNT = 5
# One bin for each value of a 16-bit controller axis.
_MAX_BIN_COUNT = 2**16


class DiscretizerState(TypedDict):
    """The fitted state of an `ActionDiscretizer`.

    Attributes:
        bounds: The (2, columns) lower and upper bounds; NaN until they are fitted.
        edges: The (continuous columns, bins - 1) quantile edges, padded with infinity, if any.
    """

    bounds: np.ndarray
    edges: np.ndarray | None


class ActionDiscretizer:
    """Maps N actions to N int64 labels that are equal exactly when all bins are.

    A continuous dimension is scaled to [0, 1] by its bounds and binned as
    `round(a * (n_bins - 1))`; a value slightly out of bounds falls in the edge bin. Discrete
    dimensions are kept as they are. The digits form one mixed-radix number, first dimension least
    significant. Where that number would not fit an int64, combinations are numbered as they first
    appear.

    Args:
        action_space: Discrete, MultiDiscrete, MultiBinary, Box, or a Dict or Tuple of them.
        n_bins: The number of bins of every continuous dimension, or one number for each; or a
            dict that gives either for parts of the space, by name. Each is at most 65,536.
        quantiles: Whether the bin edges are quantiles of the first actions, and not evenly spaced.
    """

    def __init__(
        self,
        action_space: spaces.Space,
        n_bins: BinCounts = _DEFAULT_BIN_COUNT,
        *,
        quantiles: bool = False,
    ) -> None:
        layout = ActionLayout(action_space)
        self.layout = layout
        self._bounds = np.stack([layout.low, layout.high])
        counts = np.nan_to_num(layout.high - layout.low + 1).astype(np.int64)
        continuous = layout.continuous_columns
        counts[continuous] = _get_bin_counts(n_bins, layout)[continuous]
        self._last_bin = counts - 1
        self._quantiles = quantiles and len(continuous) > 0
        self._edges: np.ndarray | None = None
        fits_int64 = math.prod(counts.tolist()) < 2**63
        self._digit_weights = DeviceConstant(np.cumprod([1, *counts[:-1]])) if fits_int64 else None
        self._constants: list[DeviceConstant] | None = None
        self._labels_by_digits: dict[bytes, int] = {}

    @property
    def is_fitted(self) -> bool:
        """Whether the bins are fixed."""
        return not np.isnan(self._bounds).any() and not (self._quantiles and self._edges is None)

    def fit(self, actions: ActionBatch) -> None:
        """Fit the quantiles, and any bounds that the space lacks. Later calls have no effect."""
        if self.is_fitted:
            return
        rows = self._to_validated_rows(actions)
        data_bounds = np.stack([rows.min(axis=0), rows.max(axis=0)])
        self._bounds = np.where(np.isnan(self._bounds), data_bounds, self._bounds)
        if self._quantiles:
            continuous = self.layout.continuous_columns
            self._edges = np.full((len(continuous), self._last_bin.max()), np.inf)
            for edges, column in zip(self._edges, continuous, strict=True):
                edge_count = self._last_bin[column]
                edges[:edge_count] = _compute_quantile_edges(rows[:, column], edge_count)

    def state_dict(self) -> DiscretizerState:
        """Return the fitted bounds and quantile edges."""
        return {"bounds": self._bounds, "edges": self._edges}

    def load_state_dict(self, state: DiscretizerState) -> None:
        """Restore a result of `state_dict`."""
        self._bounds = state["bounds"]
        self._edges = state["edges"]
        self._constants = None

    def compute_bin_indices(self, actions: ActionBatch) -> np.ndarray:
        """Return the (N, columns) bin indices of N actions. Calls `fit` first."""
        return self.compute_digits(th.tensor(self._to_validated_rows(actions))).numpy()

    def __call__(self, actions: ActionBatch) -> th.Tensor:
        """Return the (N,) labels, on the actions' device. Calls `fit` first."""
        device = actions.device if isinstance(actions, th.Tensor) else None
        digits = self.compute_bin_indices(actions)
        labels = self.combine_digits(th.from_numpy(digits))
        if labels is None:
            known_labels = self._labels_by_digits
            labels = th.tensor(
                [known_labels.setdefault(row.tobytes(), len(known_labels)) for row in digits]
            )
        return labels.to(device)

    def compute_digits(self, rows: th.Tensor) -> th.Tensor:
        """Return the int64 bin indices of (N, columns) float64 actions, which are not validated."""
        if self._constants is None:
            if not self.is_fitted:
                self.fit(rows)
            self._constants = self._make_constants()
        device = rows.device
        low, width, last_bin, continuous, edges = [item.get(device) for item in self._constants]
        if self._edges is None or len(continuous) < rows.shape[1]:
            digits = ((rows - low) / width).clamp_(0, 1).mul_(last_bin).round_().long()
            if self._edges is None:
                return digits
            quantile_digits = th.searchsorted(edges, rows.T.index_select(0, continuous))
            return digits.index_copy_(1, continuous, quantile_digits.T)
        return th.searchsorted(edges, rows.T.contiguous()).T

    def combine_digits(self, digits: th.Tensor) -> th.Tensor | None:
        """Return the mixed-radix number of each row, or None if it may not fit an int64."""
        if self._digit_weights is None:
            return None
        return (digits * self._digit_weights.get(digits.device)).sum(dim=1)

    def _make_constants(self) -> list[DeviceConstant]:
        low, high = self._bounds
        width = np.where(high > low, high - low, np.inf)
        edges = np.zeros(0) if self._edges is None else self._edges
        arrays = (low, width, self._last_bin, self.layout.continuous_columns, edges)
        return [DeviceConstant(array) for array in arrays]

    def _to_validated_rows(self, actions: ActionBatch) -> np.ndarray:
        if isinstance(actions, th.Tensor):
            actions = actions.detach().cpu().double()
        values = as_actions(actions)
        if values.ndim == 0:
            raise ValueError(
                f"Got {actions!r}: pass a batch of N actions from {self.layout.space}."
            )
        self.layout.validate(values)
        return self.layout.flatten(values).astype(float, copy=False)


def _compute_quantile_edges(values: np.ndarray, count: int) -> np.ndarray:
    """Return `count` bin edges, each in the gap between distinct values nearest its quantile.

    A frequent value, such as a stick at rest, is thus neither split nor merged with its neighbours.
    """
    distinct, frequencies = np.unique(values, return_counts=True)
    if len(distinct) < 2:
        return np.full(count, np.inf)
    cdf = frequencies.cumsum()[:-1] / len(values)
    quantiles = np.arange(1, count + 1) / (count + 1)
    upper = cdf.searchsorted(quantiles).clip(max=len(cdf) - 1)
    lower = (upper - 1).clip(min=0)
    is_lower_nearer = np.abs(cdf[lower] - quantiles) <= np.abs(cdf[upper] - quantiles)
    gaps = np.where(is_lower_nearer, lower, upper)
    return (distinct[gaps] + distinct[gaps + 1]) / 2


def _get_bin_counts(n_bins: BinCounts, layout: ActionLayout) -> np.ndarray:
    """Return the bin count of each column. The entries of discrete columns are not used."""
    result = np.full(layout.size, _DEFAULT_BIN_COUNT)
    counts_by_name = n_bins if isinstance(n_bins, Mapping) else {ROOT_KEY: n_bins}
    for name, part_counts in counts_by_name.items():
        if str(name) not in layout.columns:
            raise ValueError(f"n_bins names {name!r}, but the parts are {list(layout.parts)}.")
        columns = np.arange(layout.size)[layout.columns[str(name)]]
        continuous = np.intersect1d(columns, layout.continuous_columns)
        counts = np.asarray(part_counts, dtype=object)
        if counts.ndim and counts.size not in (len(continuous), len(columns)):
            raise ValueError(
                f"n_bins={part_counts!r} has {counts.size} entries for {len(continuous)} "
                "continuous dimensions: pass one number, or one for each dimension."
            )
        for count in counts.flat:
            require_count("n_bins", count)
            if count > _MAX_BIN_COUNT:
                raise ValueError(f"n_bins={count} is too large: pass at most {_MAX_BIN_COUNT}.")
        result[continuous if counts.size == len(continuous) else columns] = counts.ravel()
    return result
