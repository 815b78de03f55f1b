"""Oversampling of the steps that follow a change of action.

People hold a key for many steps, and a frame stack shows which key that is. A BC policy can then
be correct on most steps by repeating its last action (the copycat problem), and never learn when
to change it.
"""

import numpy as np

from scil_imitation.data.action_runs import find_run_starts
from scil_imitation.data.demonstrations import Demonstrations

# Oversampling never raises the changes above this fraction of an epoch, so demonstrations with
# frequent changes are sampled uniformly.
_MAX_CHANGE_FRACTION = 0.45
# The window after a change, as a fraction of the mean run of equal actions. Being relative, it is
# independent of the frame rate.
_WINDOW_FRACTION = 1 / 6


def compute_step_weights(demonstrations: Demonstrations, change_weight: float) -> np.ndarray | None:
    """Return (N,) sampling weights with mean 1, or None if sampling is uniform.

    Args:
        demonstrations: The N steps to weight.
        change_weight: The maximum weight of a step after a change, relative to the other steps.
    """
    steps = np.arange(len(demonstrations))
    is_episode_start = np.isin(steps, np.r_[0, demonstrations.episode_ends])
    is_run_start = find_run_starts(demonstrations)
    run_starts = np.maximum.accumulate(np.where(is_run_start, steps, 0))
    window = max(1, round(_WINDOW_FRACTION / is_run_start.mean()))
    is_after_change = (steps - run_starts < window) & ~is_episode_start[run_starts]
    if not is_after_change.any():
        return None
    max_weight = (1 / is_after_change.mean() - 1) / (1 / _MAX_CHANGE_FRACTION - 1)
    weight = min(change_weight, max_weight)
    if weight <= 1:
        return None
    weights = np.where(is_after_change, weight, 1)
    return weights / weights.mean()


def sample_epoch(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return N shuffled step indices by systematic resampling of (N,) `weights` with mean 1.

    Each step occurs as often as its weight, rounded up or down.
    """
    positions = np.arange(len(weights)) + rng.random()
    return rng.permutation(np.searchsorted(weights.cumsum()[:-1], positions, side="right"))
