"""Conversion of policy outputs to elements of an action space, for arrays and tensors."""

import numpy as np
import torch as th
from gymnasium import spaces

from scil_imitation.space_utils.images import Array
from scil_imitation.type_aliases import ArraySpace


def clip_actions(
    actions: Array, low: np.ndarray, high: np.ndarray, *, is_squashed: bool = False
) -> Array:
    """Return `actions` clipped to [`low`, `high`].

    Args:
        actions: Floating-point values, of a shape that the bounds broadcast to.
        low: The lower bounds, which may be infinite unless `is_squashed`.
        high: The upper bounds, likewise.
        is_squashed: Whether to rescale `actions` from [-1, 1] to the bounds first.
    """
    if isinstance(actions, th.Tensor):
        minimum = actions.new_tensor(low)
        maximum = actions.new_tensor(high)
    else:
        minimum = low
        maximum = high
    if is_squashed:
        actions = minimum + (actions + 1) / 2 * (maximum - minimum)
    return actions.clip(minimum, maximum)


def cast_actions(actions: Array, space: spaces.Space) -> Array:
    """Return `actions` in the dtype of `space`, rounded first if that is not floating-point."""
    dtype = np.dtype(space.dtype)
    if isinstance(actions, th.Tensor):
        if actions.is_floating_point() and dtype.kind != "f":
            actions = actions.round()
        return actions.to(th.from_numpy(np.empty(0, dtype)).dtype)
    if actions.dtype.kind == "f" and dtype.kind != "f":
        actions = actions.round()
    return np.asarray(actions, dtype)


def convert_actions(actions: Array, space: ArraySpace, *, is_squashed: bool = False) -> Array:
    """Return policy outputs as elements of `space`: clipped if it is a Box, then cast.

    Args:
        actions: Values of shape `space.shape` or (N, *space.shape).
        space: The action space.
        is_squashed: Whether the values of a Box are in [-1, 1], as with `squash_output=True`.
    """
    if isinstance(space, spaces.Box):
        actions = clip_actions(actions, space.low, space.high, is_squashed=is_squashed)
    return cast_actions(actions, space)
