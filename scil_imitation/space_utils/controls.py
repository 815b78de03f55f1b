"""Named controls: the columns of an action, with their kinds and ranges in the log's units."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from gymnasium import spaces

from scil_imitation.space_utils.action_layout import ActionLayout
from scil_imitation.space_utils.spaces import ROOT_KEY, get_category_ranges, join_names

ControlKind = Literal["binary", "categorical", "continuous", "relative"]

# A column of integers with a wider range than this is an analog axis.
_MAX_CATEGORY_COUNT = 32


@dataclasses.dataclass(frozen=True)
class Control:
    """One column of the flattened action. Actions are stored in the log's units, unscaled.

    Attributes:
        name: The name of the log's column, key or axis.
        kind: "binary" for a button, "categorical" for one of a few integers, "continuous" for an
            absolute position, or "relative" for a displacement that is summed over each step.
        low: The lower bound, or None if there is none.
        high: The upper bound, or None if there is none.
        is_integer: Whether all values are integers.
        part: The field of structured actions that holds the column, or `ROOT_KEY` if they are flat.
    """

    name: str
    kind: ControlKind
    low: float | None
    high: float | None
    is_integer: bool
    part: str = ROOT_KEY

    def convert_value(self, value: float) -> int | float:
        """Return a predicted value as the log would hold it: an int if `is_integer`."""
        if self.kind in ("binary", "categorical"):
            value = float(np.clip(value, self.low, self.high))
        return round(float(value)) if self.is_integer else float(value)


def infer_control(
    name: str, values: np.ndarray, *, is_relative: bool = False, part: str = ROOT_KEY
) -> Control:
    """Return the control whose kind and range fit the finite `values`, of shape (N,)."""
    low = min(float(values.min()), 0.0)
    high = max(float(values.max()), 1.0)
    is_integer = bool((values == np.round(values)).all())
    if is_relative:
        bound = max(-low, high)
        return Control(name, "relative", -bound, bound, is_integer, part)
    if is_integer and high - low < _MAX_CATEGORY_COUNT:
        kind: ControlKind = "binary" if high - low == 1 else "categorical"
        return Control(name, kind, low, high, True, part)
    if is_integer:
        # Devices report an axis in a whole number of bits, such as -32768 to 32767 or 0 to 255.
        limit = 2.0 ** math.ceil(math.log2(max(-low, high + 1)))
        return Control(name, "continuous", -limit if low else 0.0, limit - 1, True, part)
    bound = max(-low, high)
    return Control(name, "continuous", -bound if low else 0.0, bound, False, part)


def describe_controls(space: spaces.Space) -> tuple[Control, ...]:
    """Return a control for each column of `space`, named as "action", "fire" or "stick/0"."""
    controls = []
    for key, part in ActionLayout(space).parts.items():
        kind: ControlKind
        if isinstance(part, spaces.Box):
            kind = "continuous"
            lows = part.low.ravel()
            highs = part.high.ravel()
        else:
            kind = "binary" if isinstance(part, spaces.MultiBinary) else "categorical"
            lows, counts = get_category_ranges(part)
            highs = lows + counts - 1
        prefix = key or "action"
        for index, bounds in enumerate(zip(lows, highs, strict=True)):
            low, high = (float(bound) if np.isfinite(bound) else None for bound in bounds)
            name = prefix if len(lows) == 1 else join_names(prefix, index)
            controls.append(Control(name, kind, low, high, lows.dtype.kind != "f", key))
    return tuple(controls)


def merge_controls(first: Control, second: Control) -> Control:
    """Return a control that covers the values of one column in two recordings."""
    kinds: Sequence[ControlKind] = ("binary", "categorical", "continuous", "relative")
    return dataclasses.replace(
        first,
        kind=max(first.kind, second.kind, key=kinds.index),
        low=None if first.low is None or second.low is None else min(first.low, second.low),
        high=None if first.high is None or second.high is None else max(first.high, second.high),
        is_integer=first.is_integer and second.is_integer,
    )
