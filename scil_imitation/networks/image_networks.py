"""The convolutional architectures of `ImageExtractor`.

Each builder takes a (channels, height, width) shape, and returns the layers of the extractor's
`cnn` and `linear` submodules. The layer indices are `state_dict` keys of saved policies.
"""

import torch as th
from gymnasium import spaces
from torch import nn

from scil_imitation.networks.pooling import ConvGlobalMaxPool
from scil_imitation.space_utils import images

Layers = list[nn.Module]

# The output channels, kernel size and stride of each layer.
NATURE_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
NATURE_MIN_SIDE = 36
# Adam's step size is the same for all parameters, and too small for an unscaled position bias.
_POSITION_BIAS_SCALE = 30


class _ResidualBlock(nn.Sequential):
    def forward(self, input: th.Tensor) -> th.Tensor:
        return input + super().forward(input)


class _ConcatBranches(nn.Sequential):
    def forward(self, input: th.Tensor) -> th.Tensor:
        return th.cat([branch(input) for branch in self], dim=1)


class _PositionBias(nn.Module):
    """A learnt (C, H, W) bias, initially zero, that lets pooled features depend on position."""

    def __init__(self, shape: th.Size) -> None:
        super().__init__()
        self.bias = nn.Parameter(th.zeros(shape))

    def forward(self, feature_map: th.Tensor) -> th.Tensor:
        return feature_map + (_POSITION_BIAS_SCALE * self.bias).to(feature_map.dtype)


@th.no_grad()
def compute_output_shape(layers: Layers, shape: images.Shape) -> th.Size:
    """Return the output shape of `layers` for one input of `shape`, without the batch axis."""
    return nn.Sequential(*layers)(th.zeros(1, *shape)).shape[1:]


def _add_dense_head(
    convolutions: Layers, shape: images.Shape, features_dim: int
) -> tuple[Layers, Layers]:
    flattened_dim = compute_output_shape(convolutions, shape).numel()
    return [*convolutions, nn.Flatten()], [nn.Linear(flattened_dim, features_dim), nn.ReLU()]


def _add_pooling_head(
    convolutions: Layers, shape: images.Shape, features_dim: int
) -> tuple[Layers, Layers]:
    """Add global max pooling.

    A dense layer has separate weights for each position, which do not generalise to unseen levels.
    """
    *layers, last_relu = convolutions
    output_shape = compute_output_shape(layers, shape)
    trunk = [*layers, _PositionBias(output_shape), last_relu]
    return trunk, [ConvGlobalMaxPool(output_shape[0], features_dim), nn.ReLU()]


def _make_nature_convolutions(in_channels: int) -> Layers:
    layers: Layers = []
    for out_channels, kernel_size, stride in NATURE_CONVOLUTIONS:
        layers += [nn.Conv2d(in_channels, out_channels, kernel_size, stride), nn.ReLU()]
        in_channels = out_channels
    return layers


def _make_conv3x3(in_channels: int, out_channels: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, stride, padding=1)


def _make_residual_block(channels: int) -> _ResidualBlock:
    return _ResidualBlock(
        nn.ReLU(), _make_conv3x3(channels, channels), nn.ReLU(), _make_conv3x3(channels, channels)
    )


def _build_nature(shape: images.Shape) -> tuple[Layers, Layers]:
    return _add_dense_head(_make_nature_convolutions(shape[0]), shape, 512)


def _build_pooled(shape: images.Shape) -> tuple[Layers, Layers]:
    return _add_pooling_head(_make_nature_convolutions(shape[0]), shape, 512)


def _build_deep(shape: images.Shape) -> tuple[Layers, Layers]:
    """Pool at two depths.

    Small receptive fields generalise to unseen positions, and large ones identify the scene.
    """
    trunk = _make_nature_convolutions(shape[0])[:2]
    trunk += [_make_conv3x3(32, 32, 2), nn.ReLU(), _make_conv3x3(32, 64, 2), nn.ReLU()]
    channels, height, width = compute_output_shape(trunk, shape)
    convolutions: Layers = [_make_conv3x3(64, 64, 2), nn.ReLU(), _make_conv3x3(64, 128), nn.ReLU()]
    layers, head = _add_pooling_head(convolutions, (channels, height, width), 256)
    shallow_branch = nn.Sequential(ConvGlobalMaxPool(channels, 256), nn.ReLU())
    return trunk, [_ConcatBranches(shallow_branch, nn.Sequential(*layers, *head))]


def _build_impala(shape: images.Shape) -> tuple[Layers, Layers]:
    layers: Layers = []
    for in_channels, out_channels in [(shape[0], 16), (16, 32), (32, 32)]:
        layers += [_make_conv3x3(in_channels, out_channels), nn.MaxPool2d(3, stride=2, padding=1)]
        layers += [_make_residual_block(out_channels) for _ in range(2)]
    return _add_dense_head([*layers, nn.ReLU()], shape, 256)


NETWORK_BUILDERS = {
    "deep": _build_deep,
    "pooled": _build_pooled,
    "nature": _build_nature,
    "impala": _build_impala,
}


def get_default_network(space: spaces.Box) -> str:
    """Return the name of the network that our policies use for the images of `space`."""
    is_small = min(images.get_plane_shape(space.shape)[1:]) < NATURE_MIN_SIDE
    return "impala" if is_small else "deep"
