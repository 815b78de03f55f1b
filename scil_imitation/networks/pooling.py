"""A 1x1 convolution followed by global max pooling, with a sparse backward pass."""

from typing import Protocol

import torch as th
from torch import nn
from torch.nn import functional as F

from scil_imitation.utils.torch_state import is_accelerator


class ConvGlobalMaxPool(nn.Conv2d):
    """A 1x1 convolution followed by global max pooling: (N, channels, H, W) to (N, features)."""

    def __init__(self, channels: int, features: int) -> None:
        super().__init__(channels, features, 1)

    def forward(self, input: th.Tensor) -> th.Tensor:
        # The sparse gradient has a data-dependent size, which suits neither a GPU nor tracing.
        if self.training and not is_accelerator(input.device):
            maxima, _ = _SparseConvMaxPool.apply(input, self.weight)
        else:
            maxima, _ = _convolve_and_pool(input, self.weight)
        return maxima + self.bias


def _convolve_and_pool(feature_map: th.Tensor, weight: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """Return the (N, features) maxima, and their indices into the flattened H * W positions."""
    activations = F.conv2d(feature_map, weight)
    maxima, indices = F.max_pool2d(activations, feature_map.shape[2:], return_indices=True)
    return maxima.flatten(1), indices.flatten(1)


class _AutogradContext(Protocol):
    saved_tensors: tuple[th.Tensor, ...]

    def save_for_backward(self, *tensors: th.Tensor) -> None: ...


class _SparseConvMaxPool(th.autograd.Function):
    """`_convolve_and_pool` with a backward pass that visits only the argmax positions.

    The gradient is zero at all other positions, which autograd's dense pass would multiply too.
    """

    @staticmethod
    def forward(
        ctx: _AutogradContext, feature_map: th.Tensor, weight: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor]:
        maxima, indices = _convolve_and_pool(feature_map, weight)
        ctx.save_for_backward(feature_map, weight, indices)
        return maxima, indices

    @staticmethod
    def backward(
        ctx: _AutogradContext, grad_output: th.Tensor, _: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor]:
        feature_map, weight, indices = ctx.saved_tensors
        batch_size, channels, height, width = feature_map.shape
        grad_output = grad_output.to(weight.dtype)
        # One row for each position of each image.
        input_rows = feature_map.permute(0, 2, 3, 1).reshape(-1, channels).to(weight.dtype)
        image_offsets = height * width * th.arange(batch_size, device=indices.device)[:, None]
        row_indices = (indices + image_offsets).int()
        grad_weight = F.embedding_bag(
            row_indices.T, input_rows, mode="sum", per_sample_weights=grad_output.T
        )

        # Sorting the non-zero gradients by input row makes each row one bag of weight vectors.
        nonzero_indices = grad_output.flatten().nonzero()[:, 0]
        sorted_rows, permutation = row_indices.flatten()[nonzero_indices].sort(stable=True)
        nonzero_indices = nonzero_indices[permutation]
        all_rows = th.arange(len(input_rows), dtype=sorted_rows.dtype, device=sorted_rows.device)
        grad_rows = F.embedding_bag(
            nonzero_indices % len(weight),
            weight.flatten(1),
            th.searchsorted(sorted_rows, all_rows),
            mode="sum",
            per_sample_weights=grad_output.flatten()[nonzero_indices],
        )
        grad_input = grad_rows.view(batch_size, height, width, channels).permute(0, 3, 1, 2)
        return grad_input, grad_weight.view_as(weight)
