"""Action heads for continuous dimensions of any scale, and for mixed action spaces."""

from collections.abc import Callable

import numpy as np
import torch as th
from stable_baselines3.common.distributions import BernoulliDistribution
from torch import nn

from scil_imitation.networks.distributions import (
    ActionDistribution,
    JointDistribution,
    OffsetMultiCategorical,
    StandardizedGaussian,
)
from scil_imitation.space_utils.action_layout import ActionLayout
from scil_imitation.utils.torch_state import DeviceConstant

# The standard deviation assigned to a constant dimension, as a fraction of half its range.
_CONSTANT_STD_FRACTION = 0.01


class ActionStatistics(nn.Module):
    """Statistics of the D continuous action dimensions, by which heads standardise them.

    The attribute names are `state_dict` keys of saved policies, so they must not change.

    Attributes:
        mean: The (D,) means of the demonstrated actions; 0 before `fit`.
        spread: Their standard deviations; 1 before `fit`.
        low: Their minima. Before `fit`, the bounds of the space, or an interval of width 2 where
            it is unbounded.
        high: Their maxima, likewise.
        fitted: Whether `fit` has been called.
    """

    mean: th.Tensor
    spread: th.Tensor
    low: th.Tensor
    high: th.Tensor
    fitted: th.Tensor

    def __init__(self, layout: ActionLayout) -> None:
        super().__init__()
        low = layout.low[layout.continuous_columns]
        high = layout.high[layout.continuous_columns]
        low = np.where(np.isnan(low), np.nan_to_num(high, nan=1) - 2, low)
        high = np.where(np.isnan(high), low + 2, high)
        buffers = {
            "mean": np.zeros_like(low),
            "spread": np.ones_like(low),
            "low": low,
            "high": high,
        }
        for name, values in buffers.items():
            self.register_buffer(name, th.tensor(values, dtype=th.float32))
        self.register_buffer("fitted", th.tensor(False))

    def fit(self, values: np.ndarray) -> None:
        """Fit the statistics to (N, D) actions. Later calls only widen `low` and `high`."""
        actions = th.tensor(values, dtype=th.float64, device=self.mean.device)
        low, high = actions.aminmax(dim=0)
        if self.fitted:
            low = low.minimum(self.low)
            high = high.maximum(self.high)
        else:
            half_width = th.where(self.high > self.low, (self.high - self.low) / 2, 1)
            std = actions.std(dim=0, correction=0)
            self.mean.copy_(actions.mean(dim=0))
            self.spread.copy_(th.where(high > low, std, _CONSTANT_STD_FRACTION * half_width))
            self.fitted.fill_(True)
        self.low.copy_(low)
        self.high.copy_(high)


class GaussianHead(nn.Module):
    """SB3's diagonal Gaussian head over the continuous dimensions, in standardised units.

    Args:
        n_features: The size of the (N, n_features) input.
        layout: The columns of the action space.
        log_std_init: The initial log standard deviation, relative to that of the demonstrations.
    """

    def __init__(self, n_features: int, layout: ActionLayout, log_std_init: float) -> None:
        super().__init__()
        action_dim = len(layout.continuous_columns)
        self.statistics = ActionStatistics(layout)
        self.mean = make_output_layer(n_features, action_dim)
        self.log_std = nn.Parameter(th.full((action_dim,), float(log_std_init)))

    def forward(self, latent: th.Tensor) -> StandardizedGaussian:
        action_std = self.statistics.spread
        mean = self.statistics.mean + action_std * self.mean(latent)
        log_std = self.log_std + action_std.log()
        return StandardizedGaussian(action_std).proba_distribution(mean, log_std)


class _BernoulliHead(nn.Module):
    def __init__(self, n_features: int, layout: ActionLayout) -> None:
        super().__init__()
        self.logits = make_output_layer(n_features, len(layout.binary_columns))

    def forward(self, latent: th.Tensor) -> BernoulliDistribution:
        distribution = BernoulliDistribution(self.logits.out_features)
        return distribution.proba_distribution(self.logits(latent))


class _CategoricalHead(nn.Module):
    def __init__(self, n_features: int, layout: ActionLayout) -> None:
        super().__init__()
        low = layout.low[layout.categorical_columns].astype(np.int64)
        high = layout.high[layout.categorical_columns].astype(np.int64)
        self._sizes = (high - low + 1).tolist()
        self._start = DeviceConstant(low)
        self.logits = make_output_layer(n_features, sum(self._sizes))

    def forward(self, latent: th.Tensor) -> OffsetMultiCategorical:
        distribution = OffsetMultiCategorical(self._sizes, self._start)
        return distribution.proba_distribution(self.logits(latent))


class MixedHead(nn.Module):
    """Maps (N, n_features) features to a distribution over the columns of an `ActionLayout`.

    Args:
        n_features: The size of the input.
        layout: The columns of the action space.
        make_continuous_head: Builds the head of the continuous dimensions from the two above.
    """

    def __init__(
        self,
        n_features: int,
        layout: ActionLayout,
        make_continuous_head: Callable[[int, ActionLayout], nn.Module],
    ) -> None:
        super().__init__()
        self._columns: list[DeviceConstant] = []
        # The submodule names are `state_dict` keys of saved policies, so they must not change.
        for name, columns, make_head in (
            ("axes", layout.continuous_columns, make_continuous_head),
            ("buttons", layout.binary_columns, _BernoulliHead),
            ("choices", layout.categorical_columns, _CategoricalHead),
        ):
            if len(columns):
                self.add_module(name, make_head(n_features, layout))
                self._columns.append(DeviceConstant(columns))

    @property
    def continuous_head(self) -> nn.Module | None:
        """The head of the continuous dimensions, or None if the space has none."""
        return getattr(self, "axes", None)

    def forward(self, latent: th.Tensor) -> ActionDistribution:
        parts = [head(latent) for head in self.children()]
        return parts[0] if len(parts) == 1 else JointDistribution(parts, self._columns)


def make_output_layer(n_inputs: int, n_outputs: int) -> nn.Linear:
    """Return a linear layer with SB3's action-head initialisation: orthogonal, with gain 0.01."""
    layer = nn.Linear(n_inputs, n_outputs)
    nn.init.orthogonal_(layer.weight, gain=0.01)
    nn.init.zeros_(layer.bias)
    return layer
