"""Shuffled epochs over stored demonstrations."""

import copy
from collections.abc import Callable, Iterator

import numpy as np
import torch as th

from scil_imitation.data import device_transfer, sampling_weights
from scil_imitation.data.batches import Batch, BatchFormat
from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.sampler import DemonstrationSampler
from scil_imitation.space_utils.images import Array

# Small batches are gathered together, up to this many observation values, to amortise overhead.
_CPU_CHUNK_VALUES = 2**16
# On a GPU each gather costs several kernel launches, so the chunks are larger.
_DEVICE_CHUNK_BYTES = 2**25

Shard = tuple[int, int]
"""The rank of this process, and the world size."""


class ShuffledLoader(DemonstrationSampler):
    """Iterates over stored demonstrations in random order, gathering batches by index.

    As in imitation, each epoch drops its last, incomplete batch.

    Args:
        demonstrations: The steps to iterate over. They are validated.
        batch_format: The spaces of the batches.
        size: The number of steps in a batch; reduced if each process has fewer steps.
        shard: Selects this process's part of each epoch.

    Attributes:
        weights: The expected number of times that an epoch samples each step; None for once.
    """

    is_repeatable = True

    def __init__(
        self,
        demonstrations: Demonstrations,
        batch_format: BatchFormat,
        size: int,
        shard: Shard = (0, 1),
    ) -> None:
        super().__init__(demonstrations, batch_format)
        self._rank, self._world_size = shard
        self.size = self._limit_batch_size(size, len(demonstrations))
        self.weights: np.ndarray | None = None
        self._resident: device_transfer.ResidentDemonstrations | None = None

    def __len__(self) -> int:
        return len(self.demonstrations) // (self.size * self._world_size)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_resident": None}

    def split(
        self, validation_fraction: float, rng: np.random.Generator, assignments: dict[int, bool]
    ) -> tuple["ShuffledLoader", DemonstrationSampler]:
        """Return a loader of the training episodes, and a sampler of the held-out ones.

        The arguments are those of `Demonstrations.split`. `assignments` changes only on success.
        """
        updated_assignments = dict(assignments)
        train, held_out = self.demonstrations.split(validation_fraction, rng, updated_assignments)
        # Copying avoids validating the steps again.
        train_loader = copy.copy(self)
        train_loader.demonstrations = train
        train_loader.size = self._limit_batch_size(self.size, len(train))
        validation_sampler = DemonstrationSampler(held_out, self.batch_format, is_validated=True)
        assignments.update(updated_assignments)
        return train_loader, validation_sampler

    def iterate_epoch(
        self, rng: np.random.Generator, skip: int, device: th.device
    ) -> Iterator[Batch]:
        """Yield this process's batches of one epoch on `device`, except for the first `skip`."""
        if self.weights is None:
            order = rng.permutation(len(self.demonstrations))
        else:
            order = sampling_weights.sample_epoch(self.weights, rng)
        steps = order[: len(self) * self._world_size * self.size]
        steps = steps.reshape(len(self), self._world_size, self.size)
        return self._load_batches(steps[skip:, self._rank], device)

    def _limit_batch_size(self, size: int, step_count: int) -> int:
        if step_count < self._world_size:
            raise ValueError(
                f"{step_count} steps are too few for {self._world_size} processes: pass more "
                "demonstrations, or start fewer processes."
            )
        return min(size, step_count // self._world_size)

    def _load_batches(self, steps: np.ndarray, device: th.device) -> Iterator[Batch]:
        """Yield one batch for each row of the (batches, size) step indices."""

        def fetch(steps: np.ndarray) -> Batch:
            return self._get_training_batch(steps).to(device)

        if not device_transfer.is_cuda(device):
            chunk_size = _CPU_CHUNK_VALUES // self.batch_format.values_per_step
            return self._gather_in_chunks(fetch, steps.ravel(), chunk_size)
        if self._resident is None and self._can_store_on(device):
            self._resident = device_transfer.ResidentDemonstrations(self, device)
        if self._resident is None:
            return device_transfer.prefetch_batches(fetch, steps)
        chunk_size = _DEVICE_CHUNK_BYTES // self._resident.bytes_per_step
        device_steps = th.tensor(steps.ravel(), device=self._resident.device)
        return self._gather_in_chunks(self._resident.gather, device_steps, chunk_size)

    def _can_store_on(self, device: th.device) -> bool:
        return self.demonstrations.nbytes <= device_transfer.get_memory_budget(device)

    def _gather_in_chunks(
        self, gather: Callable[[Array], Batch], steps: Array, max_chunk_size: int
    ) -> Iterator[Batch]:
        """Yield batches of the flat `steps`, as views of chunks that hold at least one batch."""
        chunk_size = max(1, max_chunk_size // self.size) * self.size
        for start in range(0, len(steps), chunk_size):
            yield from gather(steps[start : start + chunk_size]).split(self.size)
