"""The record of how raw frames and inputs became observations and actions, and its application."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Literal

import cv2
import numpy as np
from gymnasium import spaces

from scil_imitation.data.frame_store import require_stack_depth
from scil_imitation.space_utils import images
from scil_imitation.space_utils.action_arrays import as_actions
from scil_imitation.space_utils.action_layout import ActionLayout
from scil_imitation.space_utils.controls import Control, describe_controls, merge_controls
from scil_imitation.type_aliases import Action
from scil_imitation.utils.argument_checks import require_between, require_count

Size = tuple[int, int]
Crop = tuple[int, int, int, int]
Padding = Literal["zeros", "repeat"]

GRAYSCALE_WEIGHTS = (0.299, 0.587, 0.114)
"""The weights of red, green and blue in OpenCV's conversion to grayscale."""

# Rates such as 29.97 and 30 fps, or a game loop under varying load, count as equal.
MAX_STEP_RATE_RATIO = 1.1
_MAX_SIDE_LENGTH = 4096
_ASPECT_RATIO_TOLERANCE = 0.02
# OpenCV halves a frame ten times faster than it averages other areas. Frames are halved first, as
# long as they remain this many times the output size.
_MIN_INTERMEDIATE_SCALE = 3


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """What an agent must do to raw frames and to actions, to match its demonstrations.

    Attributes:
        size: The (height, width) that frames are resized to. If None, the reader did not process
            frames, and `process_frame` returns its input.
        crop: The (top, left, height, width) that is kept of a frame of `source_size`.
        grayscale: Whether frames are converted to one channel.
        source_size: The (height, width) of the raw frames, if it is known.
        step_rate: Steps per second, if it is known.
        frame_stack: The number of frames in an observation, oldest first.
        padding: What precedes an episode's first frame in a stack: zeros, or copies of it.
        controls: One control for each column of the flattened action, if the source names them.
    """

    size: Size | None = None
    crop: Crop | None = None
    grayscale: bool = False
    source_size: Size | None = None
    step_rate: float | None = None
    frame_stack: int = 1
    padding: Padding = "zeros"
    controls: tuple[Control, ...] = ()

    def __post_init__(self) -> None:
        if self.size is not None:
            self._set_integers("size", "height, width", minimums=(1, 1))
            require_between("size", max(self.size), 1, _MAX_SIDE_LENGTH)
        if self.source_size is not None:
            self._set_integers("source_size", "height, width", minimums=(1, 1))
        if self.crop is not None:
            self._set_integers("crop", "top, left, height, width", minimums=(0, 0, 1, 1))
        if self.crop is not None and self.source_size is not None:
            self.compute_crop(self.source_size)
        if self.grayscale not in (False, True):
            raise ValueError(f"grayscale={self.grayscale!r} is not valid: pass True or False.")
        object.__setattr__(self, "grayscale", bool(self.grayscale))
        require_stack_depth("frame_stack", self.frame_stack)
        object.__setattr__(self, "frame_stack", int(self.frame_stack))
        if self.padding not in ("zeros", "repeat"):
            raise ValueError(f"padding={self.padding!r} is not valid: pass 'zeros' or 'repeat'.")

    def _set_integers(self, name: str, description: str, minimums: tuple[int, ...]) -> None:
        """Validate the field `name`, and convert it to a tuple of Python integers."""
        values = getattr(self, name)
        if np.shape(values) != (len(minimums),):
            raise ValueError(f"{name}={values!r} is not valid: pass ({description}).")
        for value, minimum in zip(values, minimums, strict=True):
            require_count(name, value, minimum=minimum)
        object.__setattr__(self, name, tuple(map(int, values)))

    def to_dict(self) -> dict[str, object]:
        """Return the record as JSON data."""
        fields = dataclasses.asdict(self)
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in fields.items()
        }

    @classmethod
    def from_dict(cls, description: Mapping[str, object]) -> "Preprocessing":
        """Invert `to_dict`, or raise ValueError."""
        try:
            controls = tuple(Control(**fields) for fields in description["controls"])  # type: ignore[attr-defined]
            return cls(**{**description, "controls": controls})  # type: ignore[arg-type]
        except (KeyError, TypeError) as error:
            raise ValueError(
                f"The preprocessing record has a missing or invalid field ({error!r}): use an "
                "undamaged copy of the file."
            ) from error

    def compute_crop(self, frame_size: Size) -> Crop:
        """Return the (top, left, height, width) to keep of a frame of `frame_size`.

        `crop` is scaled for a frame of another resolution than `source_size`.

        Raises:
            ValueError: If the aspect ratio differs from the source's, or `crop` does not fit.
        """
        source_size = self.source_size or frame_size
        y_scale, x_scale = np.divide(frame_size, source_size).tolist()
        is_resized = self.crop is None and frame_size == self.size
        if not is_resized and not math.isclose(y_scale, x_scale, rel_tol=_ASPECT_RATIO_TOLERANCE):
            raise ValueError(
                f"The frame has the (height, width) {frame_size}, but the demonstrations' frames "
                f"had {source_size}: pass uncropped frames with the same aspect ratio."
            )
        top, left, height, width = self.crop or (0, 0, *source_size)
        if top + height > source_size[0] or left + width > source_size[1]:
            raise ValueError(
                f"crop={self.crop} does not fit frames of (height, width) {source_size}: pass "
                "(top, left, height, width) within them."
            )
        first_row = math.floor(top * y_scale)
        first_column = math.floor(left * x_scale)
        row_count = max(1, round((top + height) * y_scale) - first_row)
        column_count = max(1, round((left + width) * x_scale) - first_column)
        return first_row, first_column, row_count, column_count

    def process_frame(self, frame: np.ndarray) -> np.ndarray:
        """Crop, convert to grayscale, and resize by area averaging, in that order.

        Args:
            frame: A raw uint8 RGB frame of shape (H, W, 3).

        Returns:
            A uint8 frame of shape (*size, 3), or (*size, 1) if `grayscale`.
        """
        if self.size is None:
            return frame
        if frame.ndim != 3 or frame.shape[2] != 3 or frame.dtype != np.uint8:
            raise ValueError(
                f"The frame has shape {frame.shape} and dtype {frame.dtype}: pass a uint8 RGB "
                "array of shape (height, width, 3)."
            )
        top, left, height, width = self.compute_crop((frame.shape[0], frame.shape[1]))
        halving_count = _count_halvings((height, width), self.size)
        factor = 2**halving_count
        pixels = frame[top : top + height - height % factor, left : left + width - width % factor]
        if self.grayscale:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
        for _ in range(halving_count):
            pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        pixels = cv2.resize(pixels, self.size[::-1], interpolation=cv2.INTER_AREA)
        return pixels.reshape(*self.size, -1)

    def compute_resize_matrices(self, frame_size: Size) -> tuple[np.ndarray, np.ndarray]:
        """Return the crop and the resize of `process_frame` as two float32 matrices.

        For a channel of shape (H, W) = `frame_size`, `round(rows @ channel @ columns.T)` is within
        one level of `process_frame`, also after weighting the colors by `GRAYSCALE_WEIGHTS`.

        Returns:
            `rows` of shape (size[0], H), and `columns` of shape (size[1], W).
        """
        top, left, height, width = self.compute_crop(frame_size)
        size = self.size or (height, width)
        factor = 2 ** _count_halvings((height, width), size)
        # OpenCV switches both axes to a two-tap filter if it enlarges either of them.
        stretch = 2 if size[0] > height or size[1] > width else 1

        def compute_matrix(axis: int, start: int, length: int) -> np.ndarray:
            identity = np.eye(length // factor, dtype=np.float32)
            shape = (stretch * len(identity), size[axis])
            weights = cv2.resize(identity, shape, interpolation=cv2.INTER_AREA)[:, ::stretch]
            weights = weights.repeat(factor, axis=1) / factor
            return np.pad(weights, [(0, 0), (start, frame_size[axis] - start - weights.shape[1])])

        return compute_matrix(0, top, height), compute_matrix(1, left, width)

    def stack_frames(self, frames: Sequence[np.ndarray]) -> np.ndarray:
        """Return the observation for an episode's processed frames or vectors so far, oldest first.

        The last `frame_stack` of them are padded and concatenated as `Demonstrations.stack_frames`
        does: images along their channel axis, and vectors along their last axis.
        """
        recent = list(frames)[-self.frame_stack :]
        if self.frame_stack == 1:
            return recent[0]
        padding = np.zeros_like(recent[0]) if self.padding == "zeros" else recent[0]
        stack = [padding] * (self.frame_stack - len(recent)) + recent
        if padding.ndim == 0 or (
            padding.ndim == 2 and images.is_image(padding.shape, padding.dtype)
        ):
            return np.stack(stack)
        return np.concatenate(stack, axis=find_stack_axis(padding.shape, padding.dtype))

    def get_controls(self, action_space: spaces.Space) -> tuple[Control, ...]:
        """Return `controls` or, if there are none, controls named after `action_space`."""
        return self.controls or describe_controls(action_space)

    def name_action(self, action: Action, action_space: spaces.Space) -> dict[str, int | float]:
        """Return one member of `action_space` as a dict of control values in the log's units."""
        row = ActionLayout(action_space).flatten(as_actions([action], 1))[0]
        return {
            control.name: control.convert_value(value)
            for control, value in zip(self.get_controls(action_space), row, strict=True)
        }

    def merge(self, other: "Preprocessing") -> "Preprocessing":
        """Return the record for the episodes of both records, or raise ValueError."""
        if self.size is None and other.size is not None:
            return other.merge(self)
        names = ["frame_stack", "padding"]
        if other.size is not None:
            names += ["size", "crop", "grayscale", *(["source_size"] if self.crop else [])]
        conflicts = [name for name in names if getattr(self, name) != getattr(other, name)]
        rates = [rate for rate in (self.step_rate, other.step_rate) if rate]
        if rates and max(rates) > MAX_STEP_RATE_RATIO * min(rates):
            conflicts.append("step_rate")
        if conflicts:
            name = conflicts[0]
            raise ValueError(
                f"Episodes with {name}={getattr(self, name)!r} and {getattr(other, name)!r} cannot "
                "be joined: load all of them with the same options."
            )
        controls = self.controls or other.controls
        if self.controls and other.controls:
            first, second = (
                [control.name.lower() for control in record.controls] for record in (self, other)
            )
            if first != second:
                raise ValueError(
                    f"Episodes with the controls {first} and {second} cannot be joined: load all "
                    "of them in one call, or with the same columns=[...]."
                )
            controls = tuple(map(merge_controls, self.controls, other.controls))
        has_same_source = other.size is None or self.source_size == other.source_size
        return dataclasses.replace(
            self,
            source_size=self.source_size if has_same_source else None,
            step_rate=self.step_rate or other.step_rate,
            controls=controls,
        )


def find_stack_axis(shape: images.Shape, dtype: np.dtype) -> int:
    """Return the axis that `VecFrameStack` extends: an image's channels, or else the last."""
    has_channels = images.is_image(shape, dtype) or (len(shape) == 3 and dtype == np.uint8)
    return 0 if has_channels and images.find_height_axis(shape) else len(shape) - 1


def _count_halvings(frame_size: Size, size: Size) -> int:
    """Return how often a frame is halved before the final resize to `size`."""
    ratio = min(frame_size[0] / size[0], frame_size[1] / size[1]) / _MIN_INTERMEDIATE_SCALE
    return max(0, math.floor(math.log2(ratio)))
