"""Validation of the observations passed to `predict`, and their conversion to tensors."""

import math
from collections.abc import Mapping

import numpy as np
import torch as th
from gymnasium import spaces
from imitation.data.types import DictObs
from numpy.typing import ArrayLike
from stable_baselines3.common.type_aliases import PyTorchObs

from scil_imitation.space_utils import images, value_ranges
from scil_imitation.space_utils.action_arrays import as_array
from scil_imitation.space_utils.spaces import (
    ROOT_KEY,
    describe_key,
    has_channel_layout,
    merge_by_key,
    split_by_key,
)

Observation = ArrayLike | Mapping[str, ArrayLike] | DictObs


class ObservationConverter:
    """Checks observations against a space. Data derived from the space is cached."""

    def __init__(self, space: spaces.Space) -> None:
        self._parts = {key: _PartConverter(part, key) for key, part in split_by_key(space).items()}

    def convert(self, observation: Observation, device: th.device) -> tuple[PyTorchObs, bool]:
        """Return tensors of shape (N, *space.shape), and whether `observation` was a batch.

        Raises:
            ValueError: If the keys, a shape or the scale of an image do not match the space.
        """
        tensors = {}
        batch_size = None
        for key, values in self._read_parts(observation).items():
            batch, is_batch = self._parts[key].reshape(values, batch_size)
            batch_size = len(batch) if is_batch else batch_size
            # torch needs writable arrays with positive strides. Only uint8 is not copied here, as
            # preprocessing copies it before an extractor can modify it in place.
            if batch.dtype != np.uint8 or not batch.flags.writeable or min(batch.strides) < 0:
                batch = batch.copy(order="K")
            tensors[key] = th.as_tensor(batch, device=device)
        return merge_by_key(tensors), batch_size is not None

    def check(self, observation: Observation) -> None:
        """Raise ValueError if the keys or the scale of an image do not match the space."""
        self._read_parts(observation)

    def _read_parts(self, observation: Observation) -> dict[str, np.ndarray]:
        parts = split_by_key(observation)
        if not self._parts.keys() <= parts.keys():
            actual = "is not a dict" if ROOT_KEY in parts else f"has the keys {list(parts)}"
            expected = "an array" if ROOT_KEY in self._parts else f"the keys {list(self._parts)}"
            raise ValueError(f"observation {actual}: pass {expected}, as in the observation space.")
        arrays = {key: as_array(parts[key]) for key in self._parts}
        for key, values in arrays.items():
            self._parts[key].check_scale(values)
        return arrays


class _PartConverter:
    """Checks and reshapes the values of one array space."""

    def __init__(self, space: spaces.Space, key: str) -> None:
        self._space = space
        self._name = describe_key(key)
        self._shape = space.shape or ()
        self._plane_shape = (
            images.get_plane_shape(self._shape) if has_channel_layout(space) else None
        )
        self._limits: dict[np.dtype, tuple[float, float] | None] = {}
        self._has_raw_pixels = (
            isinstance(space, spaces.Box)
            and self._plane_shape is not None
            and space.dtype == np.uint8
            and space.high.max() == 255
        )

    def reshape(self, values: np.ndarray, batch_size: int | None) -> tuple[np.ndarray, bool]:
        """Return a view of shape (N, *space.shape), and whether `values` is a batch.

        Args:
            values: One observation or a batch. Images may be channels-first or channels-last.
            batch_size: The batch size of the preceding parts of a Dict, if they are batches.
        """
        shape = self._shape
        is_batch = values.ndim > len(shape)
        batch = values if is_batch else values[None]
        if batch.shape[1:] == shape:
            return batch, is_batch
        is_image = self._plane_shape is not None
        # With another number of axes, a batch of frames could be mistaken for one frame stack.
        is_comparable = is_image and batch.ndim == len(shape) + 1
        if is_comparable and images.get_plane_shape(batch.shape[1:]) == self._plane_shape:
            return images.from_planes(images.to_planes(batch), shape), is_batch
        if not is_image and batch_size and values.size == batch_size * math.prod(shape):
            return values.reshape(batch_size, *shape), True
        raise ValueError(
            f"{self._name} has shape {values.shape}: pass shape {shape}, or a batch of that shape. "
            "Apply the wrappers that the demonstrations were recorded with."
        )

    def check_scale(self, values: np.ndarray) -> None:
        """Raise ValueError for images or bytes on another scale than the space's."""
        if not isinstance(self._space, spaces.Box):
            return
        dtype = values.dtype
        if dtype not in self._limits:
            self._limits[dtype] = value_ranges.compute_observation_limits(self._space, dtype)
        limits = self._limits[dtype]
        if limits is None or not values.size:
            return
        minimum = values.min()
        maximum = values.max()
        is_normalized = (
            self._has_raw_pixels
            and dtype.kind == "f"
            and (maximum <= value_ranges.MAX_STANDARD_SCORE if minimum < 0 else 0 < maximum <= 1)
        )
        if is_normalized or not limits[0] <= float(minimum) <= float(maximum) <= limits[1]:
            remedy = "pass unscaled uint8 pixels" if self._has_raw_pixels else "scale it to match"
            raise ValueError(
                f"{self._name} has {dtype} values from {minimum:g} to {maximum:g}, but its space "
                f"is {self._space}: {remedy}."
            )
