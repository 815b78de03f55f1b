"""Runs of equal consecutive actions, whose mean length is the time scale of the demonstrations."""

import numpy as np

from scil_imitation.data.demonstrations import Demonstrations

FUTURE_ACTION_COUNT = 8
# The future actions then span about two runs, at any frame rate.
_FUTURE_ACTIONS_PER_RUN = 4


def find_run_starts(demonstrations: Demonstrations) -> np.ndarray:
    """Return the (N,) mask of the steps that start an episode or change the action."""
    actions = demonstrations.actions.reshape(len(demonstrations), -1)
    is_run_start = np.r_[True, (actions[1:] != actions[:-1]).any(axis=1)]
    is_run_start[demonstrations.episode_ends[:-1]] = True
    return is_run_start


def select_future_action_offsets(demonstrations: Demonstrations) -> tuple[int, ...]:
    """Return offset 0, and the evenly spaced offsets of `FUTURE_ACTION_COUNT` later actions."""
    mean_run_length = 1 / find_run_starts(demonstrations).mean()
    stride = max(1, round(mean_run_length / _FUTURE_ACTIONS_PER_RUN))
    return tuple(stride * index for index in range(FUTURE_ACTION_COUNT + 1))
