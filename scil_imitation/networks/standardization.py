"""Modules that standardise their input by statistics fitted once to the demonstrations."""

from collections.abc import Callable, Iterable

import torch as th
from torch import nn
from torch.nn import functional as F

from scil_imitation.space_utils import images

BatchSource = Callable[[], Iterable[th.Tensor]]
"""Each call starts a pass over batches of preprocessed observations."""

# Bounds the activations when a dimension that was almost constant in training varies in inference.
_MAX_STANDARD_SCORE = 10.0
# For the same reason, this fraction of the mean eigenvalue is added to each before whitening.
_VARIANCE_FLOOR_FRACTION = 1e-3


def _compute_mean(batches: Iterable[th.Tensor]) -> th.Tensor:
    """Return the float64 mean over the first axis of all batches."""
    total = th.zeros((), dtype=th.float64)
    row_count = 0
    for batch in batches:
        # Subtracting the first row limits fp32 rounding error for large values of low variance.
        total = total + (batch - batch[0]).sum(dim=0) + len(batch) * batch[0].double()
        row_count += len(batch)
    return total / row_count


class Standardizer(nn.Module):
    """Base class of the standardisers, which leave values unchanged until they are fitted.

    The attribute names are `state_dict` keys of saved policies, so they must not change.

    Attributes:
        mean: The value that is subtracted from the input.
        gain: The inverse standard deviations, or the whitening matrix.
        fitted: Whether `fit` has been called.
    """

    mean: th.Tensor
    gain: th.Tensor
    fitted: th.Tensor

    def __init__(self, mean: th.Tensor, gain: th.Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("gain", gain)
        self.register_buffer("fitted", th.tensor(False))

    def fit(self, get_batches: BatchSource) -> None:
        """Compute the statistics in two passes over `get_batches()`. Later calls do nothing."""
        if not self.fitted:
            mean, gain = self._compute_statistics(get_batches)
            self.mean.copy_(mean)
            self.gain.copy_(gain)
            self.fitted.fill_(True)

    def _compute_statistics(self, get_batches: BatchSource) -> tuple[th.Tensor, th.Tensor]:
        """Return the values of `mean` and `gain`."""
        raise NotImplementedError


class VectorStandardizer(Standardizer):
    """Flattens observations to (N, size) standard scores, clipped to [-10, 10]."""

    def __init__(self, size: int) -> None:
        super().__init__(th.zeros(size), th.ones(size))

    def _compute_statistics(self, get_batches: BatchSource) -> tuple[th.Tensor, th.Tensor]:
        mean = _compute_mean(batch.flatten(1) for batch in get_batches())
        std = _compute_mean((batch.flatten(1) - mean).square() for batch in get_batches()).sqrt()
        is_rounding_noise = std <= 1e-6 * mean.abs() + 1e-12
        return mean, th.where(is_rounding_noise, 1.0, 1 / std)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        scores = (observations.flatten(1) - self.mean) * self.gain
        clipped = scores.clamp(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)
        return th.where(self.fitted, clipped, scores)


class ImageStandardizer(Standardizer):
    """Subtracts the mean, then ZCA-whitens the channels to a standard deviation of 0.5.

    Stacked frames have a common background, so whitening gives motion the same variance as it.

    Args:
        shape: The shape of one image, in any layout. The output is (N, channels, height, width).
        per_pixel: Whether to subtract the mean image instead of one mean for each channel.
        is_uint8: Whether the raw pixels are uint8, in which case the mean is rounded to a level.
    """

    def __init__(self, shape: images.Shape, *, per_pixel: bool, is_uint8: bool) -> None:
        plane_shape = images.get_plane_shape(shape)
        super().__init__(th.zeros(plane_shape), th.eye(plane_shape[0]))
        self._per_pixel = per_pixel
        self._is_uint8 = is_uint8

    def _compute_statistics(self, get_batches: BatchSource) -> tuple[th.Tensor, th.Tensor]:
        mean = _compute_mean(map(images.to_planes, get_batches())).float()
        if not self._per_pixel:
            mean = mean.mean(dim=(1, 2), keepdim=True)
        if self._is_uint8:
            # With an integer mean, the difference from a raw pixel is exact in bf16.
            pixel_scale = 255 if mean.max() <= 1 else 1
            mean = (mean * pixel_scale).round() / pixel_scale
        centered = ((images.to_planes(batch) - mean).flatten(2) for batch in get_batches())
        covariance = _compute_mean(rows @ rows.mT / rows.shape[2] for rows in centered)
        eigenvalues, eigenvectors = th.linalg.eigh(covariance)
        if eigenvalues.mean().sqrt() <= 1e-6 * mean.abs().max():
            return mean, th.eye(len(mean))
        stds = (eigenvalues + _VARIANCE_FLOOR_FRACTION * eigenvalues.mean()).sqrt()
        return mean, eigenvectors / (2 * stds) @ eigenvectors.T

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return F.conv2d(images.to_planes(observations) - self.mean, self.gain[..., None, None])
