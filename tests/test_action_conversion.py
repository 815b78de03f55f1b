"""Policy outputs convert to the same elements of a space as arrays and as tensors."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from scil_imitation.space_utils.action_conversion import convert_actions


@pytest.mark.parametrize("make_batch", [np.float32, th.tensor], ids=["array", "tensor"])
@pytest.mark.parametrize(
    ("space", "is_squashed", "outputs", "expected"),
    [
        (spaces.Box(-1, 2, (3,)), False, [-5.0, 0.25, 5.0], [-1, 0.25, 2]),
        (spaces.Box(0, np.inf, (3,), np.float64), False, [-5.0, 0.25, 1e6], [0, 0.25, 1e6]),
        (spaces.Box(-3, 3, (3,), np.int32), False, [-1.6, 0.9, 7.0], [-2, 1, 3]),
        (spaces.Box(10, 14, (3,)), True, [-1.0, 0.5, 1.5], [10, 13, 14]),
        (spaces.MultiBinary(3), False, [1.0, 0.0, 1.0], [1, 0, 1]),
    ],
)
def test_convert_actions_clips_rounds_and_casts(space, is_squashed, outputs, expected, make_batch):
    actual = convert_actions(make_batch([outputs]), space, is_squashed=is_squashed)
    np.testing.assert_array_equal(
        np.asarray(actual), np.array([expected], space.dtype), strict=True
    )
