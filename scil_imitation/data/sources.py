"""Selection of a loader for each kind of source that `demonstrations=` accepts."""

import itertools
from collections.abc import Iterable

import numpy as np
from imitation.data import types
from torch.utils.data import DataLoader, RandomSampler

from scil_imitation.data import episodes
from scil_imitation.data.batches import BatchFormat
from scil_imitation.data.demonstrations import Demonstrations, is_demonstrations_list
from scil_imitation.data.shuffled_loader import Shard, ShuffledLoader
from scil_imitation.data.splitting import has_fragments
from scil_imitation.data.streaming_loader import StreamingLoader
from scil_imitation.type_aliases import DemonstrationSource

Loader = ShuffledLoader | StreamingLoader


def is_stored(source: object) -> bool:
    """Return whether `source` is one or more `Demonstrations`, transitions or a dataset."""
    is_in_memory = isinstance(source, Demonstrations | types.TransitionsMinimal)
    return is_in_memory or is_demonstrations_list(source) or episodes.is_dataset(source)


def make_loader(
    source: DemonstrationSource,
    batch_format: BatchFormat,
    minibatch_size: int,
    batch_size: int,
    shard: Shard,
) -> Loader:
    """Return a `StreamingLoader` for an iterable of batches, and else a `ShuffledLoader`.

    Args:
        source: Anything that `demonstrations=` accepts.
        batch_format: The spaces that the steps must match.
        minibatch_size: The number of steps in each batch of the loader.
        batch_size: The other size that the batches of `source` may have.
        shard: Selects this process's part of each shuffled epoch.

    Raises:
        ValueError: If `source` is empty, or does not match `batch_format`.
    """
    transitions = _unwrap_data_loader(source, (minibatch_size, batch_size))
    if transitions is not None:
        source = transitions
    if isinstance(source, types.TransitionsMinimal) and episodes.is_memory_mapped(source.obs):
        source = _wrap_mapped_transitions(source)
    if is_stored(source):
        return ShuffledLoader(Demonstrations(source), batch_format, minibatch_size, shard)
    first, items = _peek_first_item(episodes.require_iterable(source))
    if isinstance(first, types.Trajectory):
        demonstrations = Demonstrations(episodes.iterate_episodes(items))
        return ShuffledLoader(demonstrations, batch_format, minibatch_size, shard)
    batch_format.validate(*episodes.read_batch(first), 0)
    return StreamingLoader(items, batch_format, minibatch_size, batch_size)


def _peek_first_item(source: Iterable[object]) -> tuple[object, Iterable[object]]:
    """Return the first item, and an iterable that still yields all items."""
    items = iter(source)
    first = next(items, None)
    if first is None:
        raise ValueError(episodes.NO_DEMONSTRATIONS_MESSAGE)
    return first, itertools.chain([first], items) if items is source else source


def _wrap_mapped_transitions(transitions: types.TransitionsMinimal) -> Demonstrations:
    """Return transitions whose observations are an `np.memmap`, without copying frames."""
    if not isinstance(transitions, types.Transitions):
        return Demonstrations.from_arrays(transitions.obs, transitions.acts)
    ends, terminals = episodes.find_episode_ends(
        episodes.to_arrays_by_key(transitions.obs),
        episodes.to_arrays_by_key(transitions.next_obs),
        transitions.dones,
    )
    if has_fragments(np.diff(ends, prepend=0), terminals):
        # Declaring the fragments as episodes would let a validation split separate them.
        shuffled = Demonstrations.from_arrays(transitions.obs, transitions.acts)
        shuffled.is_shuffled = True
        return shuffled
    demonstrations = Demonstrations.from_arrays(transitions.obs, transitions.acts, ends.tolist())
    demonstrations.terminals = terminals
    return demonstrations


def _unwrap_data_loader(source: object, batch_sizes: tuple[int, int]) -> types.Transitions | None:
    """Return the transitions of a DataLoader that only shuffles them, as DAgger's does, or None.

    `ShuffledLoader` does the same work faster, with one gather for each batch.
    """
    if type(source) is not DataLoader or source.batch_size not in batch_sizes:
        return None
    dataset = source.dataset
    sampler = source.sampler
    if (
        isinstance(dataset, types.Transitions)
        and type(dataset) in (types.Transitions, types.TransitionsWithRew)
        and source.collate_fn is types.transitions_collate_fn
        and type(sampler) is RandomSampler
        and sampler.generator is None
        and not sampler.replacement
        and len(sampler) == len(dataset)
    ):
        return dataset
    return None
