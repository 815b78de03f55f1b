"""Random augmentations of a batch of images, with the same parameters for all frames of a stack.

`pixels` is a batch in any layout. `planes` has shape (N, channels, height, width), with the frames
of a stack along the channels. Each function returns the shape of its input.
"""

import math

import torch as th
from torch.nn import functional as F

from scil_imitation.space_utils import images

_MAX_ROTATION_RADIANS = math.radians(5)
_MAX_HUE_RADIANS = 0.15
_MAX_BRIGHTNESS_CHANGE = 0.1
_RELATIVE_NOISE_STD = 0.01
_ERASED_FRACTION_RANGE = (0.1, 0.4)
_BLUR_RADIUS = 2


def shift(pixels: th.Tensor, max_shift: int) -> th.Tensor:
    """Translate each image by up to `max_shift` pixels along each axis, with replicate padding."""
    planes = images.to_planes(pixels)
    batch_size, _, height, width = planes.shape
    padded = F.pad(planes, (max_shift,) * 4, mode="replicate")
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    top, left = th.randint(2 * max_shift + 1, (2, batch_size), device=pixels.device)
    shifted = windows[th.arange(batch_size, device=pixels.device), :, top, left]
    return images.from_planes(shifted, tuple(pixels.shape[1:]))


def drop_history(pixels: th.Tensor, depth: int, probability: float) -> th.Tensor:
    """With `probability` for each stack of `depth` frames, replace all frames with the newest."""
    planes = images.to_planes(pixels)
    frames = planes.reshape(len(planes) * depth, -1)
    indices = th.arange(len(frames), device=pixels.device).view(-1, depth)
    is_dropped = th.rand(len(planes), 1, device=pixels.device) < probability
    selected = frames.index_select(0, th.where(is_dropped, indices[:, -1:], indices).flatten())
    return images.from_planes(selected.view(planes.shape), tuple(pixels.shape[1:]))


def rotate(planes: th.Tensor) -> th.Tensor:
    """Rotate each image about its centre by up to 5 degrees. Returns floats."""
    height, width = planes.shape[2:]
    angle = _sample_symmetric(planes, _MAX_ROTATION_RADIANS)
    # On a CPU, `affine_grid` takes as long as `grid_sample`, so the grid is built by broadcasting.
    # The coordinates are in half pixels from the centre.
    x = th.arange(1 - width, width, 2, device=planes.device)
    y = th.arange(1 - height, height, 2, device=planes.device)
    cos = angle.cos()
    sin = angle.sin()
    x_terms = th.cat([cos / width, sin / height], dim=1) * x
    y_terms = th.cat([-sin / width, cos / height], dim=1) * y[:, None]
    grid = (x_terms + y_terms).permute(0, 2, 3, 1)
    return F.grid_sample(planes.float(), grid, padding_mode="border", align_corners=False)


def blur(planes: th.Tensor) -> th.Tensor:
    """With probability 0.5, apply a Gaussian blur of standard deviation 1 pixel. Returns floats."""
    offsets = th.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, device=planes.device)
    kernel = (-offsets.square() / 2).softmax(dim=0)
    channel_count = planes.shape[1]
    is_selected = _sample_mask(planes).view(-1, 1, 1, 1)
    planes = planes.float()
    padded = F.pad(planes, (_BLUR_RADIUS,) * 4, mode="replicate")
    weight = kernel.outer(kernel).repeat(channel_count, 1, 1, 1)
    return th.where(is_selected, F.conv2d(padded, weight, groups=channel_count), planes)


def jitter_color(planes: th.Tensor, *, is_rgb: bool) -> th.Tensor:
    """Scale brightness by up to 10%, and rotate RGB hues by up to 0.15 radians. Returns floats."""
    gain = 1 + _sample_symmetric(planes, _MAX_BRIGHTNESS_CHANGE)
    if not is_rgb:
        return planes * gain
    angle = _sample_symmetric(planes, _MAX_HUE_RADIANS)
    # Rodrigues' formula for a rotation about the grey axis (1, 1, 1).
    identity = th.eye(3, device=planes.device)
    cross_matrix = (identity.roll(1, 0) - identity.roll(1, 1)) / math.sqrt(3)
    rotation = angle.cos() * identity + angle.sin() * cross_matrix + (1 - angle.cos()) / 3
    frames = planes.float().reshape(len(planes), planes.shape[1] // 3, 3, -1)
    return (gain * rotation @ frames).view(planes.shape)


def add_noise(planes: th.Tensor, value_range: float) -> th.Tensor:
    """Add Gaussian noise of standard deviation `0.01 * value_range`, equal in all channels.

    Returns floats.
    """
    noise = th.randn(len(planes), 1, *planes.shape[2:], device=planes.device)
    return planes + noise.mul_(_RELATIVE_NOISE_STD * value_range)


def erase(planes: th.Tensor, fill_value: float) -> th.Tensor:
    """With probability 0.5, set a rectangle of 10% to 40% of each side to `fill_value`."""

    def sample_interval_mask(size: int) -> th.Tensor:
        length = _sample_uniform(planes, *_ERASED_FRACTION_RANGE)[:, None] * size
        start = _sample_uniform(planes, 0, 1)[:, None] * (size - length)
        pixel_centers = th.arange(size, device=planes.device) + 0.5
        return (pixel_centers >= start) & (pixel_centers < start + length)

    row_mask = sample_interval_mask(planes.shape[2]) & _sample_mask(planes)[:, None]
    column_mask = sample_interval_mask(planes.shape[3])
    return planes.masked_fill(row_mask[:, None, :, None] & column_mask[:, None, None], fill_value)


def flip(planes: th.Tensor) -> th.Tensor:
    """Flip each image horizontally with probability 0.5."""
    return th.where(_sample_mask(planes).view(-1, 1, 1, 1), planes.flip(3), planes)


def _sample_uniform(planes: th.Tensor, low: float, high: float) -> th.Tensor:
    """Return (N,) uniform values from `low` to `high`."""
    return th.empty(len(planes), device=planes.device).uniform_(low, high)


def _sample_symmetric(planes: th.Tensor, limit: float) -> th.Tensor:
    """Return (N, 1, 1, 1) uniform values from `-limit` to `limit`."""
    return _sample_uniform(planes, -limit, limit).view(-1, 1, 1, 1)


def _sample_mask(planes: th.Tensor) -> th.Tensor:
    """Return an (N,) mask that selects each image with probability 0.5."""
    return _sample_uniform(planes, 0, 1) < 0.5
