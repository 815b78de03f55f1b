"""Detection of frame stacks, as opposed to images whose channels are colours or depth."""

import numpy as np

from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.frame_store import FrameStoreBuilder
from scil_imitation.space_utils.spaces import split_by_key

_CLIP_COUNT = 8
_CLIP_LENGTH = 64


def detect_stack_depths(demonstrations: Demonstrations, keys: list[str]) -> dict[str, int]:
    """Return the depth of each image key in `keys` that stacks several frames, oldest first."""
    step_count = len(demonstrations)
    starts = np.linspace(0, max(0, step_count - _CLIP_LENGTH), _CLIP_COUNT).astype(int)
    steps = np.unique(starts[:, None] + np.arange(min(step_count, _CLIP_LENGTH)))
    depths = {}
    for key in keys:
        builder = FrameStoreBuilder(demonstrations.columns[key].shape[1:])
        for clip in np.array_split(steps, min(_CLIP_COUNT, len(steps))):
            builder.append(split_by_key(demonstrations.observations(clip))[key])
        depths[key] = _infer_depth(builder.build().index)
    return {key: depth for key, depth in depths.items() if depth > 1}


def _infer_depth(index: np.ndarray) -> int:
    """Return the largest depth at which older frames repeat the newest frames of other steps.

    Args:
        index: (steps, channels) content identifiers, numbered in order of first appearance.
    """
    for depth in range(index.shape[1], 1, -1):
        if index.shape[1] % depth:
            continue
        frames = index.reshape(len(index), depth, -1)
        # Equal frames are no evidence: they may be a static scene, or the colours of a grey one.
        changing_frames = frames[(frames[:, -1] != frames[:, -2]).any(axis=1)]
        if not len(changing_frames):
            continue
        overlap_fraction = min(
            np.isin(np.unique(channel[:-1]), channel[-1]).mean() for channel in changing_frames.T
        )
        older, newest = np.unique(changing_frames[:, -2:].max(axis=2), axis=0).T
        if overlap_fraction > 0.5 and (newest > older).mean() > 0.5:
            return depth
    return 1
