"""A faster forward pass, with the same result, for networks that start with Nature convolutions.

Pixels stay uint8 until they are in the memory layout of the convolution kernels, and their scaling
and whitening are folded into the weights of the first layer.
"""

from collections.abc import Sequence
from typing import TypeGuard

import torch as th
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn
from torch.nn import functional as F

from scil_imitation.networks.extractors import ImageExtractor
from scil_imitation.networks.image_networks import NATURE_CONVOLUTIONS
from scil_imitation.networks.standardization import ImageStandardizer
from scil_imitation.space_utils import images
from scil_imitation.utils.precision import set_autocast_dtype

_NATURE_LAYER_TYPES = [nn.Conv2d, nn.ReLU] * 3 + [nn.Flatten, nn.Linear, nn.ReLU]


def is_unmodified(module: nn.Module, *classes: type) -> bool:
    """Return whether `module` has exactly one of `classes`, no hooks and no patched `forward`.

    Only then may its call be replaced by an equivalent computation.
    """
    has_hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return type(module) in classes and not has_hooks and "forward" not in vars(module)


def _has_nature_prefix(layers: Sequence[nn.Module], length: int) -> bool:
    """Return whether the first `length` layers are those of an unmodified `NatureCNN`."""
    prefix = layers[:length]
    if len(prefix) < length or not all(map(is_unmodified, prefix, _NATURE_LAYER_TYPES)):
        return False
    return all(
        (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups)
        == ((size, size), (stride, stride), (0, 0), (1, 1), 1)
        for layer, (_, size, stride) in zip(prefix[::2], NATURE_CONVOLUTIONS, strict=False)
    )


def can_encode(extractor: nn.Module) -> TypeGuard[NatureCNN | ImageExtractor]:
    """Return whether `encode` applies to `extractor`.

    It does to an unmodified `NatureCNN`, and to an unmodified `ImageExtractor` that starts with the
    first Nature convolution.
    """
    if not isinstance(extractor, NatureCNN | ImageExtractor):
        return False
    if not is_unmodified(extractor, NatureCNN, ImageExtractor):
        return False
    if not all(is_unmodified(part, nn.Sequential) for part in (extractor.cnn, extractor.linear)):
        return False
    layers = [*extractor.cnn, *extractor.linear]
    if isinstance(extractor, NatureCNN):
        return len(layers) == len(_NATURE_LAYER_TYPES) and _has_nature_prefix(layers, len(layers))
    return is_unmodified(extractor.standardize, ImageStandardizer) and _has_nature_prefix(layers, 2)


def encode(
    extractor: NatureCNN | ImageExtractor, pixels: th.Tensor, scale: float, dtype: th.dtype
) -> th.Tensor:
    """Return `extractor(pixels * scale)`, of shape (N, features_dim).

    Args:
        extractor: An extractor for which `can_encode` holds.
        pixels: A batch of uint8 images, in any layout.
        scale: The factor of SB3's preprocessing: 1 / 255 or 1.
        dtype: The dtype of the computation. For bf16, call this function under autocast.
    """
    layers = [*extractor.cnn, *extractor.linear]
    has_second_convolution = _has_nature_prefix(layers, 4)
    first, _, *remaining_layers = layers
    assert isinstance(first, nn.Conv2d)
    planes = images.to_planes(pixels)
    # Crop the rows and columns that the strides never reach: those beyond total_stride * k + 4.
    total_stride = 8 if has_second_convolution else 4
    height = planes.shape[2] - (planes.shape[2] - 4) % total_stride
    width = planes.shape[3] - (planes.shape[3] - 4) % total_stride
    activations = _fold_four_columns(planes[..., :height, :width]).to(dtype)
    if isinstance(extractor, ImageExtractor):
        mean = extractor.standardize.mean[None, :, :height, :width] / scale
        activations -= _fold_four_columns(mean).to(dtype)
        with set_autocast_dtype(th.float32, pixels.device):
            weight = th.einsum("oihw,ij->ojhw", first.weight, extractor.standardize.gain * scale)
    else:
        weight = first.weight * scale
    activations = F.conv2d(activations, _fold_four_columns(weight), first.bias, (4, 1)).relu_()
    if has_second_convolution:
        second, _, *remaining_layers = remaining_layers
        assert isinstance(second, nn.Conv2d)
        activations = F.conv2d(
            _fold_two_columns(activations), _fold_two_columns(second.weight), second.bias, (2, 1)
        ).relu_()
    if isinstance(extractor, NatureCNN):
        third, _, _, dense, _ = remaining_layers
        # Flattening first keeps the ReLU's backward pass in one memory layout.
        return dense(third(activations).flatten(1).relu()).relu()
    for layer in remaining_layers:
        activations = layer(activations)
    return activations


def _fold_four_columns(planes: th.Tensor) -> th.Tensor:
    """Return (N, C, H, W) values as (N, 4 * C, H, W / 4), in channels-last memory format.

    Folding both the image and the kernel turns a horizontal stride of 4 into 1, with enough
    channels to fill the SIMD registers.
    """
    if planes.dtype == th.uint8:
        # Four pixels are copied as one int32.
        is_aligned = planes.stride(3) == 1 and not any(
            offset % 4 for offset in (planes.storage_offset(), *planes.stride()[:3])
        )
        aligned = planes if is_aligned else planes.clone(memory_format=th.contiguous_format)
        folded = th.stack(aligned.view(th.int32).unbind(1), dim=3).view(th.uint8)
    else:
        folded = planes.unflatten(3, (-1, 4)).permute(0, 2, 3, 1, 4).flatten(3)
    return folded.permute(0, 3, 1, 2)


def _fold_two_columns(planes: th.Tensor) -> th.Tensor:
    """Return (N, C, H, W) values as (N, 2 * C, H, W / 2), without a copy if channels-last."""
    batch_size, channels, height, width = planes.shape
    folded = planes.permute(0, 2, 3, 1).reshape(batch_size, height, width // 2, 2 * channels)
    return folded.permute(0, 3, 1, 2)
