"""Validation of stored demonstrations, and random access to them as tensors."""

import math
from collections.abc import Collection, Iterator

import numpy as np
import torch as th

from scil_imitation.data.batches import MAX_VALUES_TO_FIT, Batch, BatchFormat
from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.frame_store import VALUES_CHUNK_SIZE
from scil_imitation.data.sequence_index import SequenceIndex
from scil_imitation.space_utils import spaces

_MIN_SAMPLE_COUNT = 256
_MAX_SAMPLE_BATCH_SIZE = 512


def validate_demonstrations(
    demonstrations: Demonstrations, batch_format: BatchFormat
) -> Demonstrations:
    """Check every step, and return the demonstrations with named action columns in space order.

    Raises:
        ValueError: If a key, a shape, a value or the recorded action space does not match
            `batch_format`.
    """
    layout = batch_format.layout
    demonstrations = demonstrations.match_action_space(layout.space)
    if demonstrations.metadata.action_space not in (None, layout.space):
        raise ValueError(
            f"The demonstrations have actions from {demonstrations.action_space}, but "
            f"the trainer's action space is {layout.space}. For Atari-HEAD, pass "
            "action_meanings=env.unwrapped.get_action_meanings() to load_demonstrations."
        )
    first_observation = spaces.split_by_key(demonstrations.observations([0]))
    batch_format.validate(first_observation, demonstrations.actions[:1], 0)
    layout.validate(demonstrations.actions)
    chunk_size = _compute_chunk_size(batch_format)
    for key, space in spaces.split_by_key(batch_format.observation_space).items():
        column = demonstrations.columns[key]
        if spaces.is_always_valid(column.dtype, space):
            continue  # Avoids reading what may be gigabytes on disk.
        for start in range(0, len(demonstrations), chunk_size):
            steps = np.arange(start, min(start + chunk_size, len(demonstrations)))
            values = column[demonstrations.get_observation_rows(steps)]
            spaces.check_values(values, space, spaces.describe_key(key), start)
    return demonstrations


class DemonstrationSampler:
    """Evenly spaced or random batches of demonstrations, which the constructor validates.

    Args:
        demonstrations: The steps to sample from.
        batch_format: The spaces of the batches.
        is_validated: Whether the steps have passed `validate_demonstrations` already.

    Attributes:
        steps_ahead: The step offsets whose observations training batches hold in `later`.
        action_offsets: The step offsets of `act_sequence`; by default, those of `batch_format`.
    """

    def __init__(
        self,
        demonstrations: Demonstrations,
        batch_format: BatchFormat,
        *,
        is_validated: bool = False,
    ) -> None:
        if not is_validated:
            demonstrations = validate_demonstrations(demonstrations, batch_format)
        self.demonstrations = demonstrations
        self.batch_format = batch_format
        self.steps_ahead: Collection[int] = ()
        self.action_offsets = batch_format.action_offsets

    def sample(self, count: int | None = None) -> Iterator[Batch]:
        """Yield batches of up to `count` evenly spaced steps; by default, enough for statistics."""
        if not count:
            count = max(_MIN_SAMPLE_COUNT, MAX_VALUES_TO_FIT // self.batch_format.values_per_step)
        steps = self.demonstrations.sample_evenly(count)
        batch_size = min(_compute_chunk_size(self.batch_format), _MAX_SAMPLE_BATCH_SIZE)
        return map(self._get_batch, np.array_split(steps, math.ceil(len(steps) / batch_size)))

    def sample_batch(self, rng: np.random.Generator, count: int) -> Batch:
        """Return a training batch of up to `count` random steps, without replacement."""
        step_count = len(self.demonstrations)
        steps = rng.choice(step_count, min(count, step_count), replace=False)
        return self._get_training_batch(steps)

    def get_action_rows(self) -> np.ndarray:
        """Return all actions as an (N, columns) array."""
        return self.batch_format.layout.flatten(self.demonstrations.actions)

    def _get_batch(self, steps: np.ndarray, steps_ahead: Collection[int] = ()) -> Batch:
        demonstrations = self.demonstrations
        batch_format = self.batch_format
        observations = spaces.split_by_key(demonstrations.observations(steps))
        batch = batch_format.make_batch(observations, demonstrations.actions[steps])
        offsets = [*batch_format.history_offsets, *steps_ahead]
        if not offsets and not self.action_offsets:
            return batch
        index = SequenceIndex.from_episode_ends(demonstrations.episode_ends, steps)
        for offset in offsets:
            rows = index.get_observation_rows(steps, offset)
            observations = {key: column[rows] for key, column in demonstrations.columns.items()}
            batch.later[offset] = batch_format.convert_observations(observations)
        if not self.action_offsets:
            return batch
        action_steps = index.get_action_steps(steps, np.array(self.action_offsets))
        actions = batch_format.layout.flatten(demonstrations.actions[action_steps.ravel()])
        sequence = actions.astype(np.float32).reshape(*action_steps.shape, -1)
        return batch._replace(act_sequence=th.from_numpy(sequence))

    def _get_training_batch(self, steps: np.ndarray) -> Batch:
        return self._get_batch(steps, self.steps_ahead)


def _compute_chunk_size(batch_format: BatchFormat) -> int:
    """Return the number of steps that hold about `VALUES_CHUNK_SIZE` observation values."""
    return max(1, VALUES_CHUNK_SIZE // batch_format.values_per_step)
