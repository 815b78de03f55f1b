"""Conversion of every demonstration format that imitation's BC accepts to episodes."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import numpy as np
import pyarrow as pa
from imitation.data import types

from scil_imitation.space_utils.action_arrays import as_actions, as_array
from scil_imitation.space_utils.spaces import slice_rows, split_by_key

if TYPE_CHECKING:
    import datasets
    from imitation.data.huggingface_utils import TrajectoryDatasetSequence

ArraysByKey = dict[str, np.ndarray]
"""A batch of observations, as `split_by_key` returns it."""

NO_DEMONSTRATIONS_MESSAGE = "There are no demonstrations: pass at least one step."

_COMPARISON_CHUNK_SIZE = 256


class Episode(NamedTuple):
    """T consecutive steps.

    Attributes:
        observations: The observation before each action.
        actions: The T actions, as `as_actions` returns them.
        final_observation: One row: the observation after the last action or, if that is unknown,
            the one before it.
        terminal: Whether the episode ended in a terminal state.
    """

    observations: ArraysByKey
    actions: np.ndarray
    final_observation: ArraysByKey
    terminal: bool


def is_memory_mapped(array: object) -> bool:
    """Return whether `array` is an `np.memmap`, or a view of one."""
    while isinstance(array, np.ndarray) and not isinstance(array, np.memmap):
        array = array.base
    return isinstance(array, np.memmap) and array.filename is not None


def is_dataset(source: object) -> TypeGuard["TrajectoryDatasetSequence"]:
    """Return whether `source` is a result of imitation's `serialize.load`."""
    # Importing the module is slow, and no instance exists unless it has been imported.
    module = sys.modules.get("imitation.data.huggingface_utils")
    return module is not None and isinstance(source, module.TrajectoryDatasetSequence)


def to_arrays_by_key(observations: object) -> ArraysByKey:
    """Return an array, a tensor, a dict of either or a DictObs as arrays by key."""
    return {key: as_array(part) for key, part in split_by_key(observations).items()}


def _require_batch(batch: object) -> Mapping[str, object]:
    if not isinstance(batch, Mapping) or not {"obs", "acts"} <= batch.keys():
        actual = f"the keys {list(batch)}" if isinstance(batch, Mapping) else type(batch).__name__
        raise ValueError(
            f"The demonstrations hold an item with {actual}: pass trajectories, transitions, "
            "or batches with the keys 'obs' and 'acts'."
        )
    return batch


def read_batch(item: object) -> tuple[ArraysByKey, np.ndarray]:
    """Return the observations and actions of one of imitation's transition mappings.

    Raises:
        ValueError: If `item` lacks "obs" or "acts", or their lengths differ.
    """
    batch = _require_batch(item)
    observations = to_arrays_by_key(batch["obs"])
    step_count = max(map(len, observations.values()), default=0)
    actions = as_actions(batch["acts"], step_count)
    for part in observations.values():
        if len(part) != len(actions):
            raise ValueError(
                f"Got {len(part)} observations and {len(actions)} actions: "
                "pass one observation for each action."
            )
    return observations, actions


def require_iterable(source: object) -> Iterable[object]:
    """Return `source`, or raise ValueError unless it could yield trajectories or batches."""
    if isinstance(source, (str, bytes, Mapping)) or not isinstance(source, Iterable):
        raise ValueError(
            f"The demonstrations are a {type(source).__name__}: pass trajectories, transitions or "
            "an iterable of batches. Use load_demonstrations for a path, and "
            "Demonstrations.from_arrays for arrays."
        )
    return source


def iterate_episodes(source: object) -> Iterator[Episode]:
    """Yield the episodes of trajectories, transitions or a finite iterable of batches."""
    if is_dataset(source):
        yield from iterate_dataset_episodes(source.dataset)
        return
    items = [source] if isinstance(source, types.TransitionsMinimal) else require_iterable(source)
    for item in items:
        if isinstance(item, Episode):
            yield item
        elif isinstance(item, types.Trajectory):
            yield make_episode(item.obs, item.acts, item.terminal)
        elif isinstance(item, types.TransitionsMinimal):
            yield from _iterate_batch_episodes(vars(item))
        else:
            yield from _iterate_batch_episodes(item)


def make_episode(observations: object, actions: object, terminal: bool) -> Episode:
    """Return the episode of T actions and T + 1 observations."""
    parts = to_arrays_by_key(observations)
    steps = read_batch({"obs": slice_rows(parts, slice(-1)), "acts": actions})
    return Episode(*steps, slice_rows(parts, slice(-1, None)), bool(terminal))


def _iterate_batch_episodes(item: object) -> Iterator[Episode]:
    batch = _require_batch(item)
    observations, actions = read_batch(batch)
    if len(actions) == 0:
        return
    next_observations = to_arrays_by_key(batch["next_obs"]) if "next_obs" in batch else observations
    ends, terminals = find_episode_ends(observations, next_observations, batch.get("dones"))
    yield from split_episodes(observations, actions, ends, terminals, next_observations)


def find_episode_ends(
    observations: ArraysByKey, next_observations: ArraysByKey, dones: object
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index after each episode's last step, and whether that step is terminal.

    Args:
        observations: The observation before each step.
        next_observations: The observation after each step; unknown if equal to `observations`.
        dones: Whether each step is terminal, or None.
    """
    is_terminal = np.zeros(len(next(iter(observations.values()))), bool)
    if dones is not None:
        is_terminal = as_array(dones).astype(bool).ravel()
    is_end = is_terminal.copy()
    is_end[-1] = True
    for key, part in observations.items():
        # A truncated episode is not marked done, and shows only as a jump in the observations.
        if next_observations[key] is not part and not all(
            map(np.array_equal, next_observations[key], part)
        ):
            is_end[:-1] |= _find_differing_rows(next_observations[key][:-1], part[1:])
    return np.flatnonzero(is_end) + 1, is_terminal[is_end]


def split_episodes(
    observations: ArraysByKey,
    actions: np.ndarray,
    ends: np.ndarray,
    terminals: np.ndarray,
    next_observations: ArraysByKey,
) -> Iterator[Episode]:
    """Yield the episodes of consecutive steps, given the results of `find_episode_ends`."""
    for (start, end), terminal in zip(itertools.pairwise([0, *ends]), terminals, strict=True):
        steps = slice(start, end)
        final_observation = slice_rows(next_observations, slice(end - 1, end))
        yield Episode(
            slice_rows(observations, steps), actions[steps], final_observation, bool(terminal)
        )


def validate_episode_ends(episode_ends: object, step_count: int) -> np.ndarray:
    """Return the index after each episode's last step, or raise ValueError."""
    if step_count == 0:
        raise ValueError(NO_DEMONSTRATIONS_MESSAGE)
    ends = np.array(episode_ends)
    is_integer_vector = ends.ndim == 1 and ends.dtype.kind in "iu" and len(ends) > 0
    if not (is_integer_vector and (ends > np.r_[0, ends[:-1]]).all() and ends[-1] == step_count):
        raise ValueError(
            f"episode_ends={ends} is not valid: pass increasing integers, the last of which is "
            f"the number of steps, {step_count}."
        )
    return ends.astype(np.int64)


def _find_differing_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return an (N,) mask of the rows in which the arrays differ."""
    is_different = np.zeros(len(first), bool)
    for start in range(0, len(first), _COMPARISON_CHUNK_SIZE):
        rows = slice(start, start + _COMPARISON_CHUNK_SIZE)
        is_different[rows] = (first[rows] != second[rows]).any(axis=tuple(range(1, first.ndim)))
    return is_different


def iterate_dataset_episodes(dataset: "datasets.Dataset") -> Iterator[Episode]:
    """Yield the episodes of a Hugging Face dataset of trajectories.

    Arrow's buffers are read directly, as imitation converts every pixel to a Python integer.
    """
    for row in dataset.with_format("arrow").iter(batch_size=1):
        observations = lists_to_array(row["obs"].chunk(0))
        actions = lists_to_array(row["acts"].chunk(0))
        yield make_episode(observations[0], actions[0], row["terminal"][0].as_py())


def lists_to_array(lists: pa.Array) -> np.ndarray:
    """Return Arrow's nested lists, or an extension type such as `Array2D`, as one array."""
    shape = [len(lists)]
    while isinstance(lists, pa.ExtensionArray) or pa.types.is_nested(lists.type):
        if isinstance(lists, pa.ExtensionArray):
            lists = lists.storage
            continue
        if pa.types.is_struct(lists.type):
            raise ValueError(
                f"The dataset has a column of {lists.type}: store observations and actions as "
                "nested lists of numbers, or as Array2D to Array5D."
            )
        shape.append(len(lists[0]))
        lists = lists.flatten()
    return lists.to_numpy(zero_copy_only=False).reshape(shape)
