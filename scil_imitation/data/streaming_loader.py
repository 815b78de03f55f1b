"""Minibatches from a user's list, DataLoader or generator of batches."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NoReturn

import numpy as np
import torch as th

from scil_imitation.data import episodes
from scil_imitation.data.batches import MAX_VALUES_TO_FIT, Batch, BatchFormat

# Statistics are fitted on at most this many steps of an iterable that may be infinite.
_MAX_LOOKAHEAD_STEPS = 4096


class StreamingLoader:
    """Iterates over a user's batches in their order, as validated minibatches.

    A sequence is validated at once. object other source may be infinite, so each of its batches is
    validated when it is read.

    Args:
        source: imitation's transition mappings, each of `minibatch_size` or `batch_size` steps.
        batch_format: The spaces that the steps must match.
        minibatch_size: The number of steps in each yielded batch.
        batch_size: A multiple of `minibatch_size`.
    """

    def __init__(
        self,
        source: Iterable[object],
        batch_format: BatchFormat,
        minibatch_size: int,
        batch_size: int,
    ) -> None:
        self._source = source
        self.batch_format = batch_format
        self.size = minibatch_size
        self._batch_size = batch_size
        if isinstance(source, Sequence):
            for _ in self:
                pass

    @property
    def is_repeatable(self) -> bool:
        """Whether the source can be iterated over more than once."""
        return not isinstance(self._source, Iterator)

    @property
    def is_sequence(self) -> bool:
        """Whether the source is a sequence, whose content is known in advance."""
        return isinstance(self._source, Sequence)

    def __iter__(self) -> Iterator[Batch]:
        return self._iterate_minibatches(self._source)

    def iterate_epoch(
        self, rng: np.random.Generator, skip: int, device: th.device
    ) -> Iterator[Batch]:
        """Yield one pass on `device`, without its first `skip` minibatches.

        `skip` does not apply to an iterator, from which those minibatches have been consumed.
        """
        remaining = itertools.islice(self, skip if self.is_repeatable else 0, None)
        return (batch.to(device) for batch in remaining)

    def sample(self) -> Iterator[Batch]:
        """Yield the steps to estimate statistics from, without consuming them for training."""
        if isinstance(self._source, Sequence):
            return iter(self)
        step_count = min(
            _MAX_LOOKAHEAD_STEPS, MAX_VALUES_TO_FIT // self.batch_format.values_per_step
        )
        source = self._source
        if not self.is_repeatable:
            source, self._source = itertools.tee(self._source)
        return itertools.islice(self._iterate_minibatches(source), max(1, step_count // self.size))

    def split(
        self, validation_fraction: float, rng: np.random.Generator, assignments: dict[int, bool]
    ) -> NoReturn:
        """Raise ValueError, because batches have no episodes to hold out."""
        raise ValueError(
            f"validation={validation_fraction} needs episodes to hold out, but an iterable of "
            "batches has no episode boundaries: pass trajectories, or other demonstrations as "
            "validation."
        )

    def get_action_rows(self) -> np.ndarray:
        """Return the actions of `sample` as an (N, columns) array."""
        actions = th.cat([batch.acts for batch in self.sample()])
        return self.batch_format.layout.flatten(actions.numpy())

    def _iterate_minibatches(self, source: Iterable[object]) -> Iterator[Batch]:
        step = 0
        for item in source:
            observations, actions = episodes.read_batch(item)
            if len(actions) not in (self.size, self._batch_size):
                raise ValueError(
                    f"The batch at step {step} has {len(actions)} steps, but the trainer expects "
                    f"{self.size}: set batch_size to match, and drop_last=True in a "
                    "DataLoader."
                )
            self.batch_format.validate(observations, actions, step)
            for start in range(0, len(actions), self.size):
                rows = slice(start, start + self.size)
                # Copies, because a source may refill its arrays while minibatches accumulate.
                parts = {key: part[rows].copy() for key, part in observations.items()}
                yield self.batch_format.make_batch(parts, actions[rows].copy())
            step += len(actions)
