"""A features extractor on a pretrained image model from timm.

Its `network` argument is "timm/<model>", followed by any of the options ":frozen", which keeps the
model's weights fixed, and ":untrained", which builds the model without downloading them.
"""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple, cast

import torch as th
from gymnasium import spaces
from stable_baselines3.common import preprocessing
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.nn import functional as F

from scil_imitation.serialization.allocation_limit import is_building_from_file
from scil_imitation.serialization.registry import register
from scil_imitation.space_utils import images
from scil_imitation.space_utils.value_ranges import UNBOUNDED_THRESHOLD

_PREFIX = "timm/"
# The model name has no ":" or "/", so it cannot select timm's "hf-hub:" or "local-dir:" sources.
_NETWORK_PATTERN = re.compile(rf"{_PREFIX}([\w.-]+)((?::frozen|:untrained)*)")
# Most convolutional models have a total stride of 32, so this leaves a 2 x 2 feature map.
_MIN_IMAGE_SIDE = 64
# The projection reduces one frame's feature map to about this many values.
_PROJECTED_FRAME_SIZE = 2048
_MAX_PROJECTED_CHANNELS = 256
_FEATURES_DIM = 512


class _TimmNetwork(NamedTuple):
    model_name: str
    is_frozen: bool
    is_pretrained: bool


def is_timm_network(network: object) -> bool:
    """Return whether `network` is meant for `TimmExtractor`, which validates it."""
    return isinstance(network, str) and network.startswith(_PREFIX)


def disable_download(network: object) -> object:
    """Return `network`, a name or a dict of names, with ":untrained" on each timm model."""
    if isinstance(network, dict):
        return {key: disable_download(name) for key, name in network.items()}
    if is_timm_network(network) and _parse_network(str(network)).is_pretrained:
        return f"{network}:untrained"
    return network


def _parse_network(network: str) -> _TimmNetwork:
    match = _NETWORK_PATTERN.fullmatch(network)
    if match is None:
        raise ValueError(
            f"network={network!r} is not valid: pass 'timm/<model>' or 'timm/<model>:frozen', such "
            "as 'timm/resnet18.a1_in1k'."
        )
    options = match[2].split(":")
    return _TimmNetwork(match[1], "frozen" in options, "untrained" not in options)


@register("timm_extractor")
class TimmExtractor(BaseFeaturesExtractor):
    """A timm model applied to each frame, and two trainable layers on the frames' feature maps.

    The feature maps are not pooled, because actions depend on where objects are. Frames keep their
    size, unless the model needs another one or a side is under 64 pixels.

    The model is always in evaluation mode, so BatchNorm keeps its pretrained statistics. Features
    then do not depend on the batch, which minibatches and PPO's likelihood ratios require.

    Args:
        observation_space: Images or frame stacks, in any layout. The bounds are black and white.
            Channels are RGB frames if their number is a multiple of 3, and otherwise greyscale
            frames. A 4-D shape gives the number of channels of a frame itself.
        network: "timm/<model>", with ":frozen" to keep the model's weights fixed.

    Raises:
        ImportError: If the `timm` extra is not installed.
        ValueError: If timm has no such pretrained model, or the space is unbounded.
    """

    pixel_mean: th.Tensor
    pixel_std: th.Tensor

    def __init__(self, observation_space: spaces.Box, network: str) -> None:
        super().__init__(observation_space, _FEATURES_DIM)
        parsed = _parse_network(network)
        low, high = _get_pixel_range(observation_space)
        self.backbone = _create_model(parsed).requires_grad_(not parsed.is_frozen)
        config = cast(Mapping[str, object], self.backbone.pretrained_cfg)
        # The model's statistics are for pixels in [0, 1]. These are in the units of the input.
        mean = th.tensor(config["mean"]).view(-1, 1, 1)
        std = th.tensor(config["std"]).view(-1, 1, 1)
        self.register_buffer("pixel_mean", low + (high - low) * mean)
        self.register_buffer("pixel_std", (high - low) * std)

        channels, height, width = images.get_plane_shape(observation_space.shape)
        self._frame_shape = (_count_frame_channels(observation_space.shape), height, width)
        self._input_size = _select_input_size(config, height, width)
        self.backbone.eval()
        with th.no_grad():
            _, position_count, feature_count = self._encode_frames(
                th.zeros(1, *self._frame_shape)
            ).shape
        projected_count = min(
            math.ceil(_PROJECTED_FRAME_SIZE / position_count), _MAX_PROJECTED_CHANNELS
        )
        self.projection = nn.Sequential(
            nn.LayerNorm(feature_count), nn.Linear(feature_count, projected_count), nn.ReLU()
        )
        frame_count = channels // self._frame_shape[0]
        self._stack_size = frame_count * position_count * projected_count
        self.linear = nn.Sequential(nn.Linear(self._stack_size, _FEATURES_DIM), nn.ReLU())

    def train(self, mode: bool = True) -> "TimmExtractor":
        """Set the mode of every layer, except that the timm model stays in evaluation mode."""
        super().train(mode)
        self.backbone.eval()
        return self

    def forward(self, observations: th.Tensor) -> th.Tensor:
        frames = images.to_planes(observations).reshape(-1, *self._frame_shape)
        projected = self.projection(self._encode_frames(frames))
        return self.linear(projected.reshape(-1, self._stack_size))

    def _encode_frames(self, frames: th.Tensor) -> th.Tensor:
        """Return the (N, positions, features) output of the model for (N, 1 or 3, H, W) frames."""
        if self._input_size != self._frame_shape[1:]:
            frames = F.interpolate(frames, self._input_size, mode="bilinear")
        # Broadcasting repeats a greyscale frame in the three colour channels.
        inputs = (frames - self.pixel_mean) / self.pixel_std
        features = self.backbone.forward_features(inputs)  # type: ignore[operator]
        is_channels_last = features.shape[-1] == self.backbone.num_features != features.shape[1]
        if features.ndim == 4 and not is_channels_last:
            features = features.movedim(1, -1)
        return features.flatten(1, -2)


def _create_model(network: _TimmNetwork) -> nn.Module:
    """Return the model without its classifier. Loading a file never downloads its weights."""
    try:
        import timm  # An optional dependency.
    except ModuleNotFoundError as error:
        raise ImportError(
            f"network='{_PREFIX}{network.model_name}' requires timm: pip install "
            "'scil_imitation[timm]'."
        ) from error
    name = network.model_name
    is_pretrained = network.is_pretrained and not is_building_from_file()
    known_names = set(timm.list_pretrained())
    known_names |= {known_name.partition(".")[0] for known_name in known_names}
    if name not in known_names:
        raise ValueError(
            f"network='{_PREFIX}{name}' is not a pretrained model of timm {timm.__version__}: pass "
            f"'{_PREFIX}' and a name from timm.list_pretrained()."
        )
    return timm.create_model(name, pretrained=is_pretrained, num_classes=0)


def _get_pixel_range(space: spaces.Box) -> tuple[float, float]:
    """Return the values of black and of white after SB3's preprocessing."""
    if preprocessing.is_image_space(space):
        return 0.0, 1.0
    low = float(space.low.min())
    high = float(space.high.max())
    if not -UNBOUNDED_THRESHOLD < low < high < UNBOUNDED_THRESHOLD:
        raise ValueError(
            f"A timm network needs the values of black and white, but the image space has the "
            f"bounds {low} and {high}: give it finite bounds, such as 0 and 255."
        )
    return low, high


def _count_frame_channels(shape: images.Shape) -> int:
    """Return 3 if the frames of an image or stack of this shape are RGB, and otherwise 1."""
    axis = images.find_height_axis(shape)
    channel_axes = (1, *shape[:axis], *shape[axis + 2 :])
    return 3 if channel_axes[-1] % 3 == 0 else 1


def _select_input_size(config: Mapping[str, object], height: int, width: int) -> tuple[int, int]:
    """Return the height and width to which frames are resized for a model's `pretrained_cfg`."""
    if config.get("fixed_input_size"):
        _, input_height, input_width = cast(images.Shape, config["input_size"])
        return input_height, input_width
    min_shape = cast(images.Shape, config.get("min_input_size") or ())
    scale = max(1, max((_MIN_IMAGE_SIDE, *min_shape)) / min(height, width))
    return round(height * scale), round(width * scale)
