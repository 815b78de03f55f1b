"""Heads that generate a chunk of K consecutive actions from a context vector and from noise."""

import math
from collections.abc import Iterable

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional as F

from scil_imitation.networks.heads import ActionStatistics, make_output_layer
from scil_imitation.networks.residual_mlp import GatedResidualBlock
from scil_imitation.space_utils.action_layout import ActionLayout
from scil_imitation.utils.torch_state import DeviceConstant

_FLOW_WIDTH = 192
_FLOW_BLOCK_COUNT = 3
_EULER_STEP_COUNT = 5
_AUTOREGRESSIVE_WIDTH = 128
# The lower bound of the residuals' scale, in standard deviations of the actions.
_MIN_RESIDUAL_STD = 0.01


class LinearBaseline(nn.Module):
    """A ridge regression from standardised states to standardised chunks, fitted once.

    Where actions are target positions, its residuals are offsets from the current position, which
    a network learns more precisely than the positions themselves.

    Attributes:
        weight: The (state_dim, K * D) coefficients; 0 before `fit`.
        residual_std: The (D,) root mean squares of the residuals; 1 before `fit`.
        fitted: Whether `fit` has been called.
    """

    weight: th.Tensor
    residual_std: th.Tensor
    fitted: th.Tensor

    def __init__(self, state_dim: int, chunk_size: int, action_dim: int) -> None:
        super().__init__()
        self._chunk_shape = (chunk_size, action_dim)
        self.register_buffer("weight", th.zeros(state_dim, chunk_size * action_dim))
        self.register_buffer("residual_std", th.ones(action_dim))
        self.register_buffer("fitted", th.tensor(False))

    def fit(self, batches: Iterable[tuple[th.Tensor, th.Tensor]]) -> None:
        """Fit to pairs of (N, state_dim) states and (N, K, D) chunks. Later calls do nothing."""
        if self.fitted:
            return
        state_dim, output_dim = self.weight.shape
        gram = self.weight.new_zeros(state_dim, state_dim, dtype=th.float64)
        cross_products = gram.new_zeros(state_dim, output_dim)
        squares = gram.new_zeros(output_dim)
        row_count = 0
        for states, chunks in batches:
            inputs = states.double()
            targets = chunks.flatten(1).double()
            gram += inputs.T @ inputs
            cross_products += inputs.T @ targets
            squares += targets.square().sum(dim=0)
            row_count += len(inputs)
        # This penalty is a prior of variance 1 / state_dim on each coefficient.
        weight = th.linalg.solve(gram + state_dim * th.eye(state_dim).to(gram), cross_products)
        squared_residuals = squares + (weight * (gram @ weight - 2 * cross_products)).sum(dim=0)
        variances = (squared_residuals / row_count).view(self._chunk_shape).mean(dim=0)
        self.weight.copy_(weight)
        self.residual_std.copy_(variances.clamp(min=_MIN_RESIDUAL_STD**2).sqrt())
        self.fitted.fill_(True)

    def forward(self, states: th.Tensor) -> th.Tensor | float:
        if not len(self.weight):
            return 0.0
        return (states @ self.weight).unflatten(1, self._chunk_shape)


class FlowHead(nn.Module):
    """Flow matching (Lipman et al., 2023) over the D continuous columns of a chunk.

    The flow generates the scaled residual `y` of a `LinearBaseline`. The network predicts `y` from
    `t * y + (1 - t) * noise` and `t`, which gives the velocity of each Euler step.

    Args:
        context_dim: The size of the (N, context_dim) context.
        state_dim: The size of the baseline's input.
        chunk_size: K.
        layout: The columns of the action space.
    """

    def __init__(
        self, context_dim: int, state_dim: int, chunk_size: int, layout: ActionLayout
    ) -> None:
        super().__init__()
        action_dim = len(layout.continuous_columns)
        self.statistics = ActionStatistics(layout)
        self.baseline = LinearBaseline(state_dim, chunk_size, action_dim)
        self.from_context = nn.Linear(context_dim, _FLOW_WIDTH)
        self.from_sample = nn.Linear(chunk_size * action_dim + 1, _FLOW_WIDTH, bias=False)
        self.denoiser = nn.Sequential(
            *(GatedResidualBlock(_FLOW_WIDTH) for _ in range(_FLOW_BLOCK_COUNT)),
            nn.LayerNorm(_FLOW_WIDTH),
            nn.Linear(_FLOW_WIDTH, chunk_size * action_dim),
        )

    def standardize(self, chunks: th.Tensor) -> th.Tensor:
        """Return the standard scores of (N, K, D) actions."""
        return (chunks - self.statistics.mean) / self.statistics.spread

    def compute_loss(self, context: th.Tensor, states: th.Tensor, chunks: th.Tensor) -> th.Tensor:
        """Return the (N,) Euclidean errors in denoising (N, K, D) `chunks` at random times.

        Unlike the squared error, the norm is robust to outliers in human demonstrations.
        """
        residuals = self.standardize(chunks) - self.baseline(states)
        targets = (residuals / self.baseline.residual_std).flatten(1)
        times = th.rand_like(targets[:, :1])
        samples = th.lerp(th.randn_like(targets), targets, times)
        errors = self._denoise(self.from_context(context), samples, times) - targets
        return th.linalg.vector_norm(errors, dim=1)

    def sample(
        self, context: th.Tensor, states: th.Tensor, noise: th.Tensor, temperature: float
    ) -> th.Tensor:
        """Return (N, K, D) actions from standard normal `noise` of that shape.

        `temperature` multiplies the variance of the noise.
        """
        hidden = self.from_context(context)
        samples = math.sqrt(temperature) * noise.flatten(1)
        for step in range(_EULER_STEP_COUNT):
            times = th.full_like(samples[:, :1], step / _EULER_STEP_COUNT)
            velocity = self._denoise(hidden, samples, times) - samples
            samples = samples + velocity / (_EULER_STEP_COUNT - step)
        scores = self.baseline(states) + self.baseline.residual_std * samples.view_as(noise)
        return self.statistics.mean + self.statistics.spread * scores

    def _denoise(self, hidden: th.Tensor, samples: th.Tensor, times: th.Tensor) -> th.Tensor:
        return self.denoiser(hidden + self.from_sample(th.cat([samples, times], dim=1)))


class AutoregressiveHead(nn.Module):
    """Categorical distributions over the C binary and categorical columns of a chunk.

    Each step is conditioned on the context and on all earlier steps, as in NADE (Larochelle and
    Murray, 2011). Unlike a rounded flow, cross-entropy preserves the rates of rare actions.

    Args:
        context_dim: The size of the (N, context_dim) context.
        chunk_size: K.
        low: The (C,) lowest value of each column.
        high: The (C,) highest value of each column.
    """

    def __init__(
        self, context_dim: int, chunk_size: int, low: np.ndarray, high: np.ndarray
    ) -> None:
        super().__init__()
        sizes = (high - low + 1).astype(np.int64)
        width = _AUTOREGRESSIVE_WIDTH
        # Every column is padded to the M categories of the largest.
        categories = np.arange(sizes.max())
        self._low = DeviceConstant(low.astype(np.float32))
        self._last_index = DeviceConstant(sizes - 1)
        self._categories = DeviceConstant(categories)
        self._is_padding = DeviceConstant(categories >= sizes[:, None])
        code_dim = len(sizes) * len(categories)
        self.from_context = nn.Linear(context_dim, width)
        self.from_previous = nn.Linear(code_dim, width, bias=False)
        self.from_earlier = nn.Linear(code_dim, width, bias=False)
        self.to_steps = nn.Sequential(
            GatedResidualBlock(width), nn.Linear(width, chunk_size * width)
        )
        self.to_logits = nn.Sequential(
            GatedResidualBlock(width), make_output_layer(width, code_dim)
        )
        self._chunk_size = chunk_size

    def compute_loss(self, context: th.Tensor, chunks: th.Tensor) -> th.Tensor:
        """Return the (N,) cross-entropies of (N, K, C) `chunks`, averaged over the K steps."""
        indices = (chunks - self._low.get(chunks.device)).long()
        previous = F.pad(self._encode(indices), (0, 0, 1, 0))[:, :-1]
        logits = self._compute_logits(self._embed_steps(context), previous, previous.cumsum(dim=1))
        log_probs = logits.log_softmax(dim=-1).gather(-1, indices[..., None])
        return -log_probs.sum(dim=(1, 2, 3)) / self._chunk_size

    def sample(self, context: th.Tensor, noise: th.Tensor, temperature: float) -> th.Tensor:
        """Return (N, K, C) actions from standard normal `noise` of that shape.

        `temperature` divides the logits. At 0, each step takes its most probable values.
        """
        quantiles = (1 + th.erf(noise / math.sqrt(2))) / 2
        steps = self._embed_steps(context)
        previous = context.new_zeros(context.shape[0], self.from_previous.in_features)
        counts = previous
        indices = []
        for step in range(self._chunk_size):
            logits = self._compute_logits(steps[:, step], previous, counts)
            indices.append(self._select_indices(logits, quantiles[:, step], temperature))
            previous = self._encode(indices[-1])
            counts = counts + previous
        return th.stack(indices, dim=1) + self._low.get(noise.device)

    def _embed_steps(self, context: th.Tensor) -> th.Tensor:
        """Return the (N, K, width) contexts of the steps."""
        return self.to_steps(self.from_context(context)).unflatten(1, (self._chunk_size, -1))

    def _encode(self, indices: th.Tensor) -> th.Tensor:
        """Return the (..., C * M) one-hot codes of (..., C) category indices."""
        return (indices[..., None] == self._categories.get(indices.device)).flatten(-2).float()

    def _compute_logits(
        self, steps: th.Tensor, previous: th.Tensor, counts: th.Tensor
    ) -> th.Tensor:
        """Return (..., C, M) logits, given the previous step's code and the sum of all earlier."""
        earlier = self.from_previous(previous) + self.from_earlier(counts / self._chunk_size)
        is_padding = self._is_padding.get(steps.device)
        logits = self.to_logits(steps + earlier).unflatten(-1, is_padding.shape)
        return logits.masked_fill(is_padding, -th.inf)

    def _select_indices(
        self, logits: th.Tensor, quantiles: th.Tensor, temperature: float
    ) -> th.Tensor:
        """Sample (N, C) indices by inverting the cumulative distribution at `quantiles`."""
        if temperature == 0:
            return logits.argmax(dim=-1)
        # The maximum is subtracted first, so that a low temperature cannot overflow.
        scaled = (logits - logits.amax(dim=-1, keepdim=True)) / temperature
        indices = (scaled.softmax(dim=-1).cumsum(dim=-1) < quantiles[..., None]).sum(dim=-1)
        return indices.minimum(self._last_index.get(logits.device))


class ChunkHead(nn.Module):
    """Generates (N, K, columns) chunks: the continuous columns, then the others given those.

    Args:
        feature_dim: The size of the (N, feature_dim) features of an observation history.
        state_dim: The size of its (N, state_dim) standardised state vectors; possibly 0.
        chunk_size: K.
        layout: The columns of the action space.

    Attributes:
        continuous: The head of the continuous columns, or None if the space has none.
        discrete: The head of the binary and categorical columns, or None if the space has none.
    """

    def __init__(
        self, feature_dim: int, state_dim: int, chunk_size: int, layout: ActionLayout
    ) -> None:
        super().__init__()
        continuous = layout.continuous_columns
        discrete = np.setdiff1d(np.arange(layout.size), continuous)
        self._continuous_columns = DeviceConstant(continuous)
        self._discrete_columns = DeviceConstant(discrete)
        self._permutation = DeviceConstant(np.concatenate([continuous, discrete]).argsort())
        context_dim = feature_dim + state_dim
        self.continuous: FlowHead | None = None
        self.discrete: AutoregressiveHead | None = None
        if len(continuous):
            self.continuous = FlowHead(context_dim, state_dim, chunk_size, layout)
        if len(discrete):
            self.discrete = AutoregressiveHead(
                context_dim + chunk_size * len(continuous),
                chunk_size,
                layout.low[discrete],
                layout.high[discrete],
            )

    def fit(self, batches: Iterable[tuple[th.Tensor, th.Tensor]]) -> None:
        """Fit the linear baseline to pairs of states and chunks, after the `ActionStatistics`."""
        if (head := self.continuous) is not None:
            head.baseline.fit(
                (states, head.standardize(_select_columns(chunks, self._continuous_columns)))
                for states, chunks in batches
            )

    def compute_loss(self, features: th.Tensor, states: th.Tensor, chunks: th.Tensor) -> th.Tensor:
        """Return the (N,) sums of the two heads' losses on the demonstrated `chunks`."""
        context = th.cat([features, states], dim=1)
        losses = []
        if self.continuous is not None:
            values = _select_columns(chunks, self._continuous_columns)
            losses.append(self.continuous.compute_loss(context, states, values))
        if self.discrete is not None:
            if self.continuous is not None:
                context = self._extend_context(context, values)
            values = _select_columns(chunks, self._discrete_columns)
            losses.append(self.discrete.compute_loss(context, values))
        return sum(losses[1:], start=losses[0])

    def sample(
        self, features: th.Tensor, states: th.Tensor, noise: th.Tensor, temperature: float
    ) -> th.Tensor:
        """Return unclipped chunks from standard normal `noise` of their shape."""
        context = th.cat([features, states], dim=1)
        parts = []
        if self.continuous is not None:
            columns = _select_columns(noise, self._continuous_columns)
            parts.append(self.continuous.sample(context, states, columns, temperature))
        if self.discrete is not None:
            if self.continuous is not None:
                context = self._extend_context(context, parts[0])
            columns = _select_columns(noise, self._discrete_columns)
            parts.append(self.discrete.sample(context, columns, temperature))
        return _select_columns(th.cat(parts, dim=2), self._permutation)

    def _extend_context(self, context: th.Tensor, continuous_chunks: th.Tensor) -> th.Tensor:
        assert self.continuous is not None
        return th.cat([context, self.continuous.standardize(continuous_chunks).flatten(1)], dim=1)


def _select_columns(chunks: th.Tensor, columns: DeviceConstant) -> th.Tensor:
    return chunks.index_select(2, columns.get(chunks.device))
