"""The `augmentation` argument: a sequence of transforms for the images of an observation."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch as th
from gymnasium.spaces import Box, Space

from scil_imitation.augmentation import functional
from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.stack_detection import detect_stack_depths
from scil_imitation.space_utils import images, spaces
from scil_imitation.type_aliases import TensorObs
from scil_imitation.utils.argument_checks import require_choice

Transform = str | Callable[[th.Tensor], th.Tensor]
"""One of `AUGMENTATION_NAMES`, or a function of (N, channels, height, width) images.

A function receives the dtype of the observations, and returns the shape of its input.
"""

AugmentationSpec = Transform | Sequence[Transform] | None
"""One transform, a list or tuple of them, or None for no augmentation."""

# "shift" translates by up to the shorter side divided by this number.
_SHIFT_DIVISOR = 20


class _ImageAugmenter:
    """Applies transforms to the images of one Box space.

    Attributes:
        stack_depth: The number of frames in each image.
    """

    def __init__(self, space: Box) -> None:
        self._is_uint8 = space.dtype == np.uint8
        low = float(space.low.min())
        high = float(space.high.max())
        self._bounds = (low, high)
        is_bounded = math.isfinite(high - low)
        self._value_range = high - low if is_bounded else 1.0
        self._fill_value = low + self._value_range / 2 if is_bounded else 0.5
        self._channel_count, height, width = images.get_plane_shape(space.shape)
        self._max_shift = max(1, min(height, width) // _SHIFT_DIVISOR)
        self.stack_depth = 1

    def shift(self, planes: th.Tensor) -> th.Tensor:
        return functional.shift(planes, self._max_shift)

    def jitter_color(self, planes: th.Tensor) -> th.Tensor:
        channels_per_frame = self._channel_count // self.stack_depth
        return functional.jitter_color(planes, is_rgb=channels_per_frame % 3 == 0)

    def add_noise(self, planes: th.Tensor) -> th.Tensor:
        return functional.add_noise(planes, self._value_range)

    def erase(self, planes: th.Tensor) -> th.Tensor:
        return functional.erase(planes, self._fill_value)

    def apply_transforms(self, transforms: Sequence[Transform], pixels: th.Tensor) -> th.Tensor:
        """Return the transformed batch, in the layout and dtype of `pixels`."""
        planes = images.to_planes(pixels)
        for transform in transforms:
            if isinstance(transform, str):
                planes = _TRANSFORMS_BY_NAME[transform](self, planes)
                continue
            inputs = self._convert_dtype(planes, pixels.dtype)
            planes = transform(inputs)
            if planes.shape != inputs.shape:
                raise ValueError(
                    f"augmentation={transform!r} returned shape {tuple(planes.shape)} for images "
                    f"of shape {tuple(inputs.shape)}: it must keep their shape."
                )
        planes = self._convert_dtype(planes, pixels.dtype)
        return images.from_planes(planes, tuple(pixels.shape[1:]))

    def _convert_dtype(self, planes: th.Tensor, dtype: th.dtype) -> th.Tensor:
        """Cast to `dtype`, after clamping floats to the bounds and, for uint8, rounding them."""
        if not planes.is_floating_point():
            return planes.to(dtype)
        planes = planes.clamp(*self._bounds)
        return (planes.round_() if self._is_uint8 else planes).to(dtype)


_TRANSFORMS_BY_NAME: dict[str, Callable[[_ImageAugmenter, th.Tensor], th.Tensor]] = {
    "shift": _ImageAugmenter.shift,
    "rotate": lambda _, planes: functional.rotate(planes),
    "blur": lambda _, planes: functional.blur(planes),
    "color": _ImageAugmenter.jitter_color,
    "noise": _ImageAugmenter.add_noise,
    "erase": _ImageAugmenter.erase,
    "flip": lambda _, planes: functional.flip(planes),
}
AUGMENTATION_NAMES = tuple(_TRANSFORMS_BY_NAME)


class AugmentationPipeline:
    """Applies transforms, in order, to every image of a batch of observations.

    Args:
        augmentation: The transforms.
        space: The observation space.

    Attributes:
        transforms: `augmentation` as a list.

    Raises:
        ValueError: If a name is unknown, or if there are transforms and `space` has no image.
    """

    def __init__(self, augmentation: AugmentationSpec, space: Space) -> None:
        self.transforms: list[Transform] = []
        if isinstance(augmentation, list | tuple):
            self.transforms.extend(map(_validate_transform, augmentation))
        elif augmentation:
            self.transforms.append(_validate_transform(augmentation))
        self._augmenters = {
            key: _ImageAugmenter(subspace)
            for key, subspace in spaces.get_image_subspaces(space).items()
        }
        if self.transforms and not self._augmenters:
            raise ValueError(
                f"augmentation={augmentation!r} needs images, but {space} has none: pass "
                "augmentation=None."
            )

    def fit_stack_depths(self, demonstrations: Demonstrations) -> None:
        """Detect frame stacks, so that "color" does not treat three greyscale frames as RGB."""
        if "color" in self.transforms:
            for key, depth in detect_stack_depths(demonstrations, list(self._augmenters)).items():
                self._augmenters[key].stack_depth = depth

    def __call__(self, obs: TensorObs) -> TensorObs:
        """Return the augmented observations, in the shapes and dtypes of `obs`."""
        obs_by_key = spaces.split_by_key(obs)
        if self.transforms:
            for key, augmenter in self._augmenters.items():
                obs_by_key[key] = augmenter.apply_transforms(self.transforms, obs_by_key[key])
        return spaces.merge_by_key(obs_by_key)


def _validate_transform(transform: object) -> Transform:
    if callable(transform):
        return transform
    require_choice("augmentation", transform, AUGMENTATION_NAMES)
    assert isinstance(transform, str)
    return transform
