"""Transfer of batches to a GPU: gathered on the device if the data fits, and else prefetched."""

import collections
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch as th

from scil_imitation.data.batches import Batch
from scil_imitation.data.builder import Column
from scil_imitation.data.frame_store import ZERO_FRAME_INDEX, FrameStore
from scil_imitation.data.sampler import DemonstrationSampler
from scil_imitation.data.sequence_index import SequenceIndex
from scil_imitation.space_utils import images, spaces
from scil_imitation.type_aliases import ArraySpace, TensorObs

_PREFETCH_BATCH_COUNT = 3
_UPLOAD_CHUNK_FRAMES = 4096


def is_cuda(device: th.device) -> bool:
    """Return whether `device` is a CUDA device."""
    return device.type == "cuda"


def get_memory_budget(device: th.device) -> int:
    """Return the bytes available for demonstrations: half of the free memory, to allow training."""
    return th.cuda.mem_get_info(device)[0] // 2


class ResidentDemonstrations:
    """A copy of validated demonstrations on a device, with each frame stored once.

    Attributes:
        device: The device of the tensors.
        bytes_per_step: The size of one gathered observation and action.
    """

    def __init__(self, sampler: DemonstrationSampler, device: th.device) -> None:
        demonstrations = sampler.demonstrations
        batch_format = sampler.batch_format
        self._gather_functions = {
            key: _upload_column(demonstrations.columns[key], space, device)
            for key, space in spaces.split_by_key(batch_format.observation_space).items()
        }
        self._actions = batch_format.convert_actions(demonstrations.actions).to(device)
        self.device = self._actions.device
        steps = np.arange(len(demonstrations))
        index = SequenceIndex.from_episode_ends(demonstrations.episode_ends, steps)
        columns = [index.episode_indices, index.starts, index.ends]
        self._index_columns = th.tensor(np.stack(columns), device=device)
        self._observation_offsets = [*batch_format.history_offsets, *sampler.steps_ahead]
        self._action_offsets = th.tensor(sampler.action_offsets, dtype=th.int64, device=device)
        first_step = self.gather(th.zeros(1, dtype=th.int64, device=self.device))
        self.bytes_per_step = sum(tensor.nbytes for tensor in first_step.list_tensors())

    def gather(self, steps: th.Tensor) -> Batch:
        """Return the batch of the (N,) step indices, which must be on `device`."""
        index = SequenceIndex(*self._index_columns[:, steps])

        def gather_observations(offset: int) -> TensorObs:
            rows = index.get_observation_rows(steps, offset)
            functions = self._gather_functions
            return spaces.merge_by_key({key: gather(rows) for key, gather in functions.items()})

        later = {offset: gather_observations(offset) for offset in self._observation_offsets}
        act_sequence = None
        if len(self._action_offsets):
            action_steps = index.get_action_steps(steps, self._action_offsets)
            act_sequence = self._actions[action_steps].reshape(*action_steps.shape, -1).float()
        return Batch(gather_observations(0), self._actions[steps], later, act_sequence)


def _upload_column(
    column: Column, space: ArraySpace, device: th.device
) -> Callable[[th.Tensor], th.Tensor]:
    """Copy `column` to `device`, and return a function from row indices to observations."""
    if not isinstance(column, FrameStore) or not spaces.is_image_space(space):
        values = column[np.arange(column.shape[0])]
        return spaces.to_tensor(values, space, "observation").to(device).__getitem__
    dtype = spaces.get_training_dtype(space)
    frames = column.pool
    # The extra last frame stays zero, for ZERO_FRAME_INDEX.
    pool = th.from_numpy(np.zeros((1, *frames.shape[1:]), dtype)).to(device)
    pool = pool.repeat(len(frames) + 1, 1, 1, 1)
    for start in range(0, len(frames), _UPLOAD_CHUNK_FRAMES):
        chunk = frames[start : start + _UPLOAD_CHUNK_FRAMES]
        pool[start : start + len(chunk)] = th.from_numpy(chunk.astype(dtype))
    index = column.index
    pool_index = th.tensor(np.where(index == ZERO_FRAME_INDEX, len(frames), index), device=device)
    image_shape = space.shape or ()
    plane_shape = images.get_plane_shape(image_shape)

    def gather(rows: th.Tensor) -> th.Tensor:
        return images.from_planes(pool[pool_index[rows]].reshape(-1, *plane_shape), image_shape)

    return gather


def prefetch_batches(fetch: Callable[[np.ndarray], Batch], steps: np.ndarray) -> Iterator[Batch]:
    """Yield `fetch` of each row of `steps`, while a background thread fetches the next rows."""
    with ThreadPoolExecutor(1) as executor:
        pending: collections.deque[Future[Batch]] = collections.deque()
        for batch_steps in steps:
            pending.append(executor.submit(fetch, batch_steps))
            if len(pending) > _PREFETCH_BATCH_COUNT:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
