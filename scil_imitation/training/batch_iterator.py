"""The sequence of training batches over epochs, resumable at any update."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch as th

from scil_imitation.data.batches import Batch
from scil_imitation.data.sources import Loader
from scil_imitation.training.state import TrainerState
from scil_imitation.utils import torch_state


class BatchIterator:
    """Yields the minibatches of each update, from the position in `state`.

    As in imitation, the minibatches of one update may span the end of an epoch.

    Args:
        loader: Gives each epoch's minibatches.
        state: Gives the seed and the position, which only `commit` advances.
        minibatches_per_batch: The number of minibatches in a full batch.
        end_epoch: The index of the epoch at which to stop; None never stops.
        device: Where the minibatches go.
        on_epoch_end: Called with the index of the next epoch.
    """

    def __init__(
        self,
        loader: Loader,
        state: TrainerState,
        *,
        minibatches_per_batch: int,
        end_epoch: int | None,
        device: th.device,
        on_epoch_end: Callable[[int], None],
    ) -> None:
        self._loader = loader
        self._state = state
        self._minibatches_per_batch = minibatches_per_batch
        self._end_epoch = end_epoch
        self._device = device
        self._on_epoch_end = on_epoch_end
        self._epoch = state.epoch
        self._minibatch_index = state.minibatch_index

    def __iter__(self) -> Iterator[list[Batch]]:
        minibatches = self._iterate_minibatches()
        while batch := list(itertools.islice(minibatches, self._minibatches_per_batch)):
            yield batch

    def commit(self) -> None:
        """Record in the state that every minibatch so far has been trained on."""
        self._state.epoch = self._epoch
        self._state.minibatch_index = self._minibatch_index

    def _iterate_minibatches(self) -> Iterator[Batch]:
        seed = self._state.seed
        yielded_count = 0
        while self._end_epoch is None or self._epoch < self._end_epoch:
            rng = np.random.default_rng([seed, self._epoch])
            # A user's DataLoader shuffles with torch's generator.
            torch_state.seed_generators(seed - 1 - self._epoch, self._device)
            for minibatch in self._loader.iterate_epoch(rng, self._minibatch_index, self._device):
                self._minibatch_index += 1
                yielded_count += 1
                yield minibatch
            if self._minibatch_index == 0:
                raise ValueError(
                    "The demonstrations are used up, as an iterator can be read only once: pass a "
                    "list of batches, or Demonstrations(batches)."
                )
            self._epoch += 1
            self._minibatch_index = 0
            if yielded_count % self._minibatches_per_batch == 0:
                self.commit()
            self._on_epoch_end(self._epoch)
