"""The observation history and action queue that a chunking policy keeps in `predict`'s `state`."""

import dataclasses
from collections.abc import Mapping

import numpy as np


@dataclasses.dataclass
class ChunkState:
    """The state of N environments. Every array has the environments on its first axis.

    Attributes:
        queue: The (N, n_action_steps, columns) actions of each environment's current chunk.
        next_index: The (N,) index in `queue` of the next action; `n_action_steps` if none is left.
        history: For each observation key, the last (N, n_obs_steps, *shape) values, oldest first.
    """

    queue: np.ndarray
    next_index: np.ndarray
    history: dict[str, np.ndarray]

    def to_tuple(self) -> tuple[np.ndarray, ...]:
        """Return the arrays in the format of SB3's `state`."""
        return self.queue, self.next_index, *self.history.values()


def advance_state(
    state: tuple[np.ndarray, ...] | None,
    observations: Mapping[str, np.ndarray],
    episode_start: np.ndarray | None,
    *,
    n_obs_steps: int,
    queue_shape: tuple[int, int],
) -> ChunkState:
    """Return a copy of `state` with `observations` appended to its history.

    An environment whose episode starts gets an empty queue, and a history that repeats its
    observation, as in training.

    Args:
        state: The result of `to_tuple` at the previous step, or None to start every episode.
        observations: The (N, *shape) observations, by key.
        episode_start: Whether each environment, or all of them, starts an episode. None is False.
        n_obs_steps: The length of the history.
        queue_shape: `n_action_steps`, and the number of action columns.

    Raises:
        ValueError: If `state` or `episode_start` does not match the N observations.
    """
    env_count = len(next(iter(observations.values())))
    advanced = ChunkState(
        queue=np.zeros((env_count, *queue_shape), np.float32),
        next_index=np.full(env_count, queue_shape[0]),
        history={
            key: values[:, None].repeat(n_obs_steps, axis=1) for key, values in observations.items()
        },
    )
    is_start = np.asarray(False if episode_start is None else episode_start, bool).ravel()
    if len(is_start) not in (1, env_count):
        raise ValueError(
            f"episode_start has {len(is_start)} values for {env_count} observations: pass one for "
            "each environment."
        )
    if state is None or is_start.all():
        return advanced
    shapes = [np.shape(array) for array in state]
    expected_shapes = [array.shape for array in advanced.to_tuple()]
    if shapes != expected_shapes:
        raise ValueError(
            f"state has arrays of shapes {shapes}, but {env_count} observations need "
            f"{expected_shapes}: pass the state that predict last returned for these "
            "environments, or None to start new episodes."
        )
    continues = np.broadcast_to(~is_start, env_count)
    queue, next_index, *histories = state
    advanced.queue[continues] = queue[continues]
    advanced.next_index[continues] = next_index[continues]
    for history, previous_history in zip(advanced.history.values(), histories, strict=True):
        history[continues, :-1] = previous_history[continues, 1:]
    return advanced
