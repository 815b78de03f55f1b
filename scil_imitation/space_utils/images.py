"""Detection of image shapes, and conversion between image layouts.

The canonical layout is called *planes*: (channels, height, width), with the channels of a frame
stack in order from the oldest frame to the newest.
"""

import math
from typing import TypeVar

import numpy as np
import torch as th

Shape = tuple[int, ...]
Array = TypeVar("Array", np.ndarray, th.Tensor)

_MIN_IMAGE_SIDE = 16


def find_height_axis(shape: Shape) -> int:
    """Return the index of the height axis. The width follows it; other axes are channels."""
    return max(range(len(shape) - 1), key=lambda axis: (min(shape[axis : axis + 2]), axis))


def get_plane_shape(shape: Shape) -> tuple[int, int, int]:
    """Return the (channels, height, width) of an image of this shape."""
    axis = find_height_axis(shape)
    height, width = shape[axis : axis + 2]
    return math.prod(shape) // (height * width), height, width


def is_image(shape: Shape, dtype: np.typing.DTypeLike | None) -> bool:
    """Return whether `shape` is that of an image or a frame stack. 2-D images must be uint8."""
    if len(shape) not in (3, 4) and not (len(shape) == 2 and dtype == np.uint8):
        return False
    return min(get_plane_shape(shape)[1:]) >= _MIN_IMAGE_SIDE


def _move_plane(batch: Array, source: int, destination: int) -> Array:
    """Move the adjacent height and width axes from index `source` to `destination`."""
    axes = ((source, source + 1), (destination, destination + 1))
    return batch.movedim(*axes) if isinstance(batch, th.Tensor) else np.moveaxis(batch, *axes)


def to_planes(batch: Array) -> Array:
    """Return a batch of images in any layout as (N, channels, height, width)."""
    shape = tuple(batch.shape[1:])
    return _move_plane(batch, 1 + find_height_axis(shape), -2).reshape(-1, *get_plane_shape(shape))


def from_planes(planes: Array, shape: Shape) -> Array:
    """Invert `to_planes`: return a view of (N, channels, height, width) as (N, *shape)."""
    axis = find_height_axis(shape)
    grouped = planes.reshape(len(planes), *shape[:axis], *shape[axis + 2 :], *planes.shape[-2:])
    return _move_plane(grouped, -2, 1 + axis)
