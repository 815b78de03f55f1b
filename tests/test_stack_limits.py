"""Frame stacks that are too deep to build, or whose channel axis would be ambiguous."""

import numpy as np
import pytest

from scil_imitation import Demonstrations


def make_demonstrations(shape):
    frames = np.random.default_rng(0).integers(256, size=(3, *shape), dtype=np.uint8)
    return Demonstrations.from_arrays(frames, [0, 1, 0])


@pytest.mark.parametrize("depth", [1025, 10**7, 10**12])
def test_stack_frames_rejects_excessive_depth(depth):
    with pytest.raises(ValueError, match=f"depth={depth} .* 1024"):
        make_demonstrations((16, 16)).stack_frames(depth)


def test_stack_frames_rejects_ambiguous_channel_axis():
    demonstrations = make_demonstrations((16, 16, 3))
    stacked = demonstrations.stack_frames(5).observations([2])
    np.testing.assert_array_equal(stacked[..., -3:], demonstrations.observations([2]))
    with pytest.raises(ValueError, match=r"depth=6 .* \(16, 16, 18\)"):
        demonstrations.stack_frames(6)
