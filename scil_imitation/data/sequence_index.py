"""Index arithmetic for the observations and actions around a step, within its episode."""

import dataclasses
from typing import Generic

import numpy as np

from scil_imitation.space_utils.images import Array


@dataclasses.dataclass(frozen=True)
class SequenceIndex(Generic[Array]):
    """The episode of each of N steps, as (N,) arrays or tensors.

    Attributes:
        episode_indices: The index of each step's episode.
        starts: The first step of that episode.
        ends: The index after its last step.
    """

    episode_indices: Array
    starts: Array
    ends: Array

    @staticmethod
    def from_episode_ends(
        episode_ends: np.ndarray, steps: np.ndarray
    ) -> "SequenceIndex[np.ndarray]":
        """Return the index of `steps`, given the index after each episode's last step."""
        episode_indices = np.searchsorted(episode_ends, steps, side="right")
        starts = np.where(episode_indices > 0, episode_ends[episode_indices - 1], 0)
        return SequenceIndex(episode_indices, starts, episode_ends[episode_indices])

    def get_observation_rows(self, steps: Array, offset: int) -> Array:
        """Return the (N,) rows of `Demonstrations.columns` at `offset` steps from `steps`."""
        return (steps + offset).clip(self.starts, self.ends) + self.episode_indices

    def get_action_steps(self, steps: Array, offsets: Array) -> Array:
        """Return the (N, len(offsets)) steps at non-negative `offsets` from `steps`."""
        return (steps[:, None] + offsets).clip(max=self.ends[:, None] - 1)
