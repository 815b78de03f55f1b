"""The container of demonstration episodes, which stores each frame once."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypedDict, TypeGuard

import numpy as np
import torch as th
from gymnasium import spaces
from imitation.data import types

from scil_imitation.data import episodes
from scil_imitation.data.builder import Column, DemonstrationsBuilder, make_column_builder
from scil_imitation.data.frame_store import (
    ZERO_FRAME_INDEX,
    FrameStore,
    compute_stack_rows,
    require_stack_depth,
)
from scil_imitation.data.hashing import hash_array, to_canonical_rows
from scil_imitation.data.memory_map import make_writable_and_contiguous
from scil_imitation.data.metadata import Metadata
from scil_imitation.data.preprocessing import Padding, Preprocessing, find_stack_axis
from scil_imitation.data.splitting import Span, has_fragments, split_spans
from scil_imitation.serialization import container
from scil_imitation.space_utils import images, space_inference
from scil_imitation.space_utils.action_arrays import ActionBatch, split_fields, to_structured_array
from scil_imitation.space_utils.action_columns import match_columns
from scil_imitation.space_utils.action_layout import ActionLayout
from scil_imitation.space_utils.controls import Control
from scil_imitation.space_utils.observations import Observation
from scil_imitation.space_utils.spaces import ROOT_KEY, join_names, merge_by_key, split_by_key
from scil_imitation.type_aliases import ArrayObs, DemonstrationSource, PathLike

_FILE_KIND = "demonstrations"
_FILE_VERSION = 2
_ROW_CHUNK_SIZE = 256


class TransitionBatch(TypedDict):
    """One of imitation's transition mappings, without `infos`."""

    obs: ArrayObs
    acts: np.ndarray
    next_obs: ArrayObs
    dones: np.ndarray


class Demonstrations:
    """Episodes of observations and actions, in the format that `SCILBC` trains on.

    `len()` is the number of steps. Iterating yields imitation's trajectories, one at a time, so
    imitation's own algorithms accept it too. The source's arrays are never changed.

    Args:
        source: Trajectories, transitions or a finite iterable of batches, as for imitation's `BC`;
            or a list of `Demonstrations` to join, which copies their frames.

    Attributes:
        actions: One action for each step. Actions that came as dicts have a field for each part.
        episode_ends: For each episode, the index after its last step.
        terminals: For each episode, whether it ended in a terminal state.
        columns: The observations, by key. Each episode has one more row than it has steps, for
            the observation after its last action.
        metadata: What the recording states: its spaces, column names and preprocessing.
        is_shuffled: Whether the steps are known to be out of order, which rules out `split`.
    """

    actions: np.ndarray
    episode_ends: np.ndarray
    terminals: np.ndarray
    columns: dict[str, Column]
    metadata: Metadata = Metadata()
    is_shuffled = False
    # The episodes that these were selected from, so that all selections infer the same spaces.
    _selected_from: "Demonstrations | None" = None

    def __init__(
        self, source: "DemonstrationSource | Iterable[episodes.Episode | Demonstrations]"
    ) -> None:
        if isinstance(source, Demonstrations):
            vars(self).update(vars(source))
            return
        builder = DemonstrationsBuilder()
        if is_demonstrations_list(source):
            for index, part in enumerate(source):
                builder.source_name = f"item {index} of the list"
                part.add_to_builder(builder)
        else:
            for episode in episodes.iterate_episodes(source):
                builder.add_episode(episode)
        self.metadata = builder.metadata
        self.columns, self.actions, self.episode_ends, self.terminals = builder.build()

    @classmethod
    def from_columns(
        cls,
        columns: dict[str, Column],
        actions: np.ndarray,
        episode_ends: np.ndarray,
        terminals: np.ndarray,
        action_space: spaces.Space | None = None,
        *,
        metadata: Metadata | None = None,
    ) -> "Demonstrations":
        """Build from the attributes' values, without copying or validating them.

        `action_space` is short for `metadata=Metadata(action_space)`.
        """
        self = cls.__new__(cls)
        self.columns = columns
        self.actions = actions
        self.episode_ends = episode_ends
        self.terminals = terminals
        self.metadata = metadata or Metadata(action_space)
        return self

    @classmethod
    def from_arrays(
        cls,
        observations: Observation,
        actions: ActionBatch,
        episode_ends: Sequence[int] | None = None,
    ) -> "Demonstrations":
        """Build from one observation and one action for each step.

        Args:
            observations: An array, or a dict of arrays. Images in an `np.memmap` stay on disk.
            actions: An array, a list of actions, or a dict or tuple of arrays.
            episode_ends: The index after each episode's last step; by default, one episode.
        """
        parts, acts = episodes.read_batch({"obs": observations, "acts": actions})
        if episode_ends is None:
            episode_ends = [len(acts)]
        ends = episodes.validate_episode_ends(episode_ends, len(acts))
        # Each episode's last observation is repeated as the one after its last action.
        rows = np.insert(np.arange(len(acts)), ends, ends - 1)
        columns = {key: _build_column(part, rows) for key, part in parts.items()}
        return cls.from_columns(columns, acts.copy(), ends, np.zeros(len(ends), bool))

    def __len__(self) -> int:
        return len(self.actions)

    def __add__(self, other: "Demonstrations") -> "Demonstrations":
        if not isinstance(other, Demonstrations):
            return NotImplemented
        return Demonstrations([self, other])

    def __repr__(self) -> str:
        shapes = merge_by_key({key: column.shape[1:] for key, column in self.columns.items()})
        return (
            f"<Demonstrations: {len(self)} steps in {len(self.episode_ends)} episodes, "
            f"observations {shapes}, {self.nbytes / 1e6:.1f} MB>"
        )

    def __iter__(self) -> Iterator[types.Trajectory]:
        for index, terminal in enumerate(self.terminals):
            steps, rows = self.get_episode_indices(index)
            yield types.Trajectory(
                obs=types.maybe_wrap_in_dictobs(self._gather(rows)),
                acts=self.actions[steps],
                infos=None,
                terminal=bool(terminal),
            )

    @property
    def preprocessing(self) -> Preprocessing | None:
        """How raw frames and inputs became these steps, or None if they were stored as given."""
        return self.metadata.preprocessing

    @property
    def observation_space(self) -> spaces.Space:
        """The space of the observations: the recorded one, or else one inferred from them."""
        default_space = self.metadata.default_observation_space
        stated_parts = {} if default_space is None else split_by_key(default_space)
        parts: dict[str, spaces.Space] = {}
        for key, column in (self._selected_from or self).columns.items():
            shape = self.columns[key].shape[1:]
            if key in stated_parts and stated_parts[key].shape == shape:
                parts[key] = stated_parts[key]
            else:
                values = column.pool if isinstance(column, FrameStore) else column
                parts[key] = space_inference.infer_observation_space(values, shape)
        return parts[ROOT_KEY] if ROOT_KEY in parts else spaces.Dict(parts)

    @property
    def action_space(self) -> spaces.Space:
        """The space of the actions: the recorded one, or else one inferred from them."""
        for space in (self.metadata.action_space, self.metadata.default_action_space):
            if space is not None:
                return space
        if self.preprocessing and self.preprocessing.controls:
            return space_inference.build_action_space(self.preprocessing.controls)
        return space_inference.infer_action_space((self._selected_from or self).actions)

    @property
    def controls(self) -> tuple[Control, ...]:
        """The name, kind and range of each column of the flattened `action_space`."""
        space = self.action_space
        preprocessing = self.match_action_space(space).preprocessing or Preprocessing()
        return preprocessing.get_controls(space)

    @property
    def control_names(self) -> list[str]:
        """The name of each column of the flattened `action_space`."""
        return [control.name for control in self.controls]

    def get_episode_indices(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the T step indices of episode `index`, and its T + 1 rows of `columns`."""
        start = self.episode_ends[index - 1] if index else 0
        end = self.episode_ends[index]
        return np.arange(start, end), np.arange(start, end + 1) + index

    def add_to_builder(self, builder: DemonstrationsBuilder) -> None:
        """Add the metadata and the episodes to `builder`, in chunks to bound memory use."""
        builder.add_metadata(self.metadata)
        for index, terminal in enumerate(self.terminals):
            steps, rows = self.get_episode_indices(index)
            for chunk in np.array_split(rows, math.ceil(len(rows) / _ROW_CHUNK_SIZE)):
                builder.add_observations(
                    {key: column[chunk] for key, column in self.columns.items()}
                )
            builder.end_episode(self.actions[steps], bool(terminal))

    @property
    def nbytes(self) -> int:
        """The size of the stored observations and actions, in bytes."""
        return self.actions.nbytes + sum(column.nbytes for column in self.columns.values())

    def get_observation_rows(self, steps: np.ndarray) -> np.ndarray:
        """Return the rows of `columns` that hold the observations of these steps."""
        return steps + np.searchsorted(self.episode_ends, steps, side="right")

    def sample_evenly(self, count: int) -> np.ndarray:
        """Return `count` evenly spaced step indices, or all if there are fewer."""
        return np.linspace(0, len(self) - 1, min(count, len(self))).round().astype(int)

    def observations(self, steps: Sequence[int] | np.ndarray) -> ArrayObs:
        """Return a new array, or dict of arrays, with the observations of `steps`.

        Raises:
            IndexError: If a step is negative, or not less than `len(self)`.
        """
        steps = np.asarray(steps)
        invalid = steps[(steps < 0) | (steps >= len(self))]
        if len(invalid):
            raise IndexError(
                f"There is no step {invalid[0]}: pass steps from 0 to {len(self) - 1}."
            )
        return self._gather(self.get_observation_rows(steps))

    def get_future_observations(self, steps: np.ndarray, offset: int) -> ArrayObs:
        """Return the observations at `steps + offset`, clipped to the end of each episode."""
        episode_indices = np.searchsorted(self.episode_ends, steps, side="right")
        future_steps = np.minimum(steps + offset, self.episode_ends[episode_indices])
        return self._gather(future_steps + episode_indices)

    def get_transitions(self, steps: Sequence[int] | np.ndarray) -> TransitionBatch:
        """Return `steps` as one of imitation's batches, without `infos`."""
        steps = np.asarray(steps)
        return {
            "obs": self.observations(steps),
            "acts": self.actions[steps],
            "next_obs": self.get_future_observations(steps, 1),
            "dones": np.isin(steps + 1, self.episode_ends[self.terminals]),
        }

    def select(self, episode_numbers: Sequence[int] | np.ndarray) -> "Demonstrations":
        """Return the episodes at the indices `episode_numbers`, without copying frames."""
        indices = np.arange(len(self.episode_ends))[episode_numbers]
        lengths = np.diff(self.episode_ends, prepend=0)
        return self._select_spans([Span(index, 0, lengths[index]) for index in indices])

    def _select_spans(self, spans: Sequence[Span]) -> "Demonstrations":
        """Return each span as an episode, without copying frames."""
        if not spans:
            raise ValueError(episodes.NO_DEMONSTRATIONS_MESSAGE)
        indices, starts, stops = np.transpose(spans)
        offsets = np.r_[0, self.episode_ends][indices]
        starts = starts + offsets
        stops = stops + offsets
        steps = np.concatenate(list(map(np.arange, starts, stops)))
        rows = np.concatenate(list(map(np.arange, starts + indices, stops + indices + 1)))
        columns: dict[str, Column] = {
            key: dataclasses.replace(column, index=column.index[rows])
            if isinstance(column, FrameStore)
            else column[rows]
            for key, column in self.columns.items()
        }
        terminals = self.terminals[indices] & (stops == self.episode_ends[indices])
        selection = self.from_columns(
            columns,
            self.actions[steps],
            np.cumsum(stops - starts),
            terminals,
            metadata=self.metadata,
        )
        selection._selected_from = self._selected_from or self
        return selection

    def match_action_space(self, space: spaces.Space) -> "Demonstrations":
        """Return demonstrations whose named columns and controls are in the order of `space`."""
        columns = self.metadata.action_columns
        preprocessing = self.preprocessing
        controls = preprocessing.controls if preprocessing else ()
        actions = self.actions
        if columns is None:
            ordered = space_inference.order_controls(controls, ActionLayout(space).columns)
        else:
            order = match_columns(columns, space)
            if order != sorted(order):
                actions = actions[:, order]
            columns = columns._replace(names=[columns.names[index] for index in order])
            ordered = [controls[index] for index in order] if controls else []
        if actions is self.actions and tuple(ordered) == controls:
            return self
        if preprocessing:
            preprocessing = dataclasses.replace(preprocessing, controls=tuple(ordered))
        matched = copy.copy(self)
        matched.actions = actions
        matched.metadata = dataclasses.replace(
            self.metadata,
            action_columns=columns,
            preprocessing=preprocessing,
            default_action_space=space,
        )
        return matched

    def compute_episode_hashes(self) -> np.ndarray:
        """Return a uint64 hash of each episode's observations and actions.

        Equal values give equal hashes, whatever their dtype, channel order (first or last) and
        storage. The observation after the last action is left out, as not every format has it.
        """
        observations = [_to_hashable_rows(self.columns[key]) for key in sorted(self.columns)]
        actions = [to_canonical_rows(part) for part in split_fields(self.actions).values()]
        hashes = np.empty(len(self.episode_ends), np.uint64)
        for index, (start, end) in enumerate(itertools.pairwise([0, *self.episode_ends])):
            parts = [part[start + index : end + index] for part in observations]
            parts += [part[start:end] for part in actions]
            hashes[index] = hash_array(np.array([hash_array(part) for part in parts], np.uint64))
        return hashes

    def split(
        self, share: float, rng: np.random.Generator, assignments: dict[int, bool] | None = None
    ) -> tuple["Demonstrations", "Demonstrations"]:
        """Return training episodes, and random held-out episodes with about `share` of the steps.

        An episode with nearly all of the steps is split by contiguous blocks, with gaps between the
        two sets.

        Args:
            share: The fraction of the steps to hold out. Identical episodes go to the same set.
            rng: Selects the episodes.
            assignments: Maps the hashes of episodes and blocks to whether they are held out.
                Those in it keep their assignment, and the others are added to it.

        Raises:
            ValueError: If either set would be empty, or the steps are shuffled transitions.
        """
        assignments = {} if assignments is None else assignments
        lengths = np.diff(self.episode_ends, prepend=0)
        self._require_whole_episodes(lengths, share)
        hashes = self.compute_episode_hashes()
        training_spans, held_out_spans = split_spans(
            hashes, lengths, share, rng, assignments, self.preprocessing or Preprocessing()
        )
        return self._select_spans(training_spans), self._select_spans(held_out_spans)

    def _require_whole_episodes(self, lengths: np.ndarray, fraction: float) -> None:
        """Raise ValueError for shuffled transitions, which read as unfinished 1-step episodes."""
        if self.is_shuffled:
            raise ValueError(
                f"Cannot hold out {fraction} of shuffled transitions: pass episodes in their "
                "recorded order, or separate demonstrations as validation."
            )
        if not has_fragments(lengths, self.terminals):
            return
        is_fragment = (lengths == 1) & ~self.terminals
        rows = self.get_observation_rows(self.episode_ends[is_fragment] - 1)
        parts = map(_to_hashable_rows, self.columns.values())
        # One-step episodes that were declared with episode_ends repeat their observation.
        if any((part[rows] != part[rows + 1]).any() for part in parts):
            raise ValueError(
                f"Cannot hold out {fraction} of the steps as whole episodes: {is_fragment.sum()} "
                f"of {len(lengths)} episodes are a single step that is not done, as in shuffled "
                "transitions. Pass trajectories, transitions in their recorded order, or "
                "Demonstrations.from_arrays with episode_ends; or pass separate demonstrations "
                "as validation."
            )

    def stack_frames(self, depth: int, *, padding: Padding = "zeros") -> "Demonstrations":
        """Return demonstrations whose observations stack the last `depth` frames or vectors.

        If there are images, only they are stacked, and no frame is copied. Otherwise every part of
        the observation is.

        Args:
            depth: The number of frames in a stack, at most 1,024. Images are concatenated along
                the channel axis, and vectors along the last axis.
            padding: The frames before an episode's first: zeros, as in SB3's `VecFrameStack`,
                or copies of the first frame, as in gymnasium's `FrameStack`.
        """
        if padding not in ("zeros", "repeat"):
            raise ValueError(f"padding={padding!r} is not valid: pass 'zeros' or 'repeat'.")
        stores = [column for column in self.columns.values() if isinstance(column, FrameStore)]
        sizes = [store.index.size for store in stores]
        sizes = sizes or [math.prod(column.shape) for column in self.columns.values()]
        require_stack_depth("depth", depth, sum(sizes))
        lengths = np.diff(self.episode_ends, prepend=0) + 1
        first_rows = np.repeat(np.cumsum(lengths) - lengths, lengths)
        rows = np.arange(len(first_rows))
        stack_rows = compute_stack_rows(
            rows, first_rows, depth, stride=1, pad_with_zeros=padding == "zeros"
        )
        stacked = copy.copy(self)
        stacked.columns = dict(self.columns)
        for key, column in self.columns.items():
            if isinstance(column, FrameStore):
                stacked.columns[key] = column.stack_frames(stack_rows)
            elif not stores and depth > 1:
                stacked.columns[key] = _stack_vectors(column, stack_rows)
        preprocessing = self.preprocessing or Preprocessing()
        if preprocessing.frame_stack == 1:
            preprocessing = dataclasses.replace(preprocessing, frame_stack=depth, padding=padding)
        elif depth > 1:
            # The record cannot describe a stack of stacks, so an agent needs whole observations.
            preprocessing = Preprocessing(
                step_rate=preprocessing.step_rate, controls=preprocessing.controls
            )
        stacked.metadata = dataclasses.replace(self.metadata, preprocessing=preprocessing)
        return stacked

    def save(self, path: PathLike) -> None:
        """Write one file, atomically, that `load_demonstrations` maps into memory."""
        arrays = {"episode_ends": self.episode_ends, "terminals": self.terminals}
        arrays |= {
            join_names("actions", key): part for key, part in split_fields(self.actions).items()
        }
        image_shapes: dict[str, images.Shape | None] = dict.fromkeys(self.columns)
        for key, column in self.columns.items():
            if isinstance(column, FrameStore):
                arrays |= {f"pool/{key}": column.pool, f"index/{key}": column.index}
                image_shapes[key] = column.image_shape
            else:
                arrays[f"values/{key}"] = column
        description = {"image_shapes": image_shapes, **self.metadata.to_dict()}
        tensors = {
            name: th.from_numpy(make_writable_and_contiguous(array))
            for name, array in arrays.items()
        }
        container.write_file(path, _FILE_KIND, _FILE_VERSION, description, tensors)

    @classmethod
    def load(cls, path: PathLike) -> "Demonstrations":
        """Memory-map a file that `save` wrote. Frames are read from disk as batches need them."""
        description, tensors, _ = container.read_file(path, _FILE_KIND, _FILE_VERSION)
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        columns: dict[str, Column] = {
            key: FrameStore(arrays[f"pool/{key}"], arrays[f"index/{key}"], tuple(shape))
            if shape
            else arrays[f"values/{key}"]
            for key, shape in description["image_shapes"].items()
        }
        paths = {name.partition("/"): array for name, array in arrays.items()}
        actions = to_structured_array(
            {key: array for (prefix, _, key), array in paths.items() if prefix == "actions"}
        )
        metadata = Metadata.from_dict(description)
        return cls.from_columns(
            columns, actions, arrays["episode_ends"], arrays["terminals"], metadata=metadata
        )

    def _gather(self, rows: np.ndarray) -> ArrayObs:
        return merge_by_key({key: column[rows] for key, column in self.columns.items()})


def is_demonstrations_list(source: object) -> TypeGuard[Sequence[Demonstrations]]:
    """Return whether `source` is a non-empty list or tuple of `Demonstrations`."""
    if not isinstance(source, list | tuple) or not source:
        return False
    return all(isinstance(item, Demonstrations) for item in source)


def _stack_vectors(column: np.ndarray, stack_rows: np.ndarray) -> np.ndarray:
    """Return an array whose row i concatenates the rows `stack_rows[i]` of `column`."""
    stacks = column.reshape(len(column), *(column.shape[1:] or (1,)))[stack_rows]
    stacks[stack_rows == ZERO_FRAME_INDEX] = 0
    axis = find_stack_axis(stacks.shape[2:], column.dtype)
    return np.concatenate(list(stacks.swapaxes(0, 1)), axis=1 + axis)


def _to_hashable_rows(column: Column) -> np.ndarray:
    """Return a 2-D array whose rows are equal where the column's observations are."""
    if isinstance(column, FrameStore):
        return column.plane_hashes
    shape = column.shape[1:]
    if images.is_image(shape, np.uint8):
        # A float matrix is stored as a plain array, and the same integers as an image.
        index = np.arange(len(column))[:, None]
        return FrameStore(images.to_planes(column), index, shape).plane_hashes
    return to_canonical_rows(column)


def _build_column(part: np.ndarray, rows: np.ndarray) -> Column:
    """Return `part[rows]` as a column. Memory-mapped images are indexed, and not copied."""
    builder = make_column_builder(part)
    if isinstance(builder, list):
        return part[rows]
    if episodes.is_memory_mapped(part):
        return FrameStore(images.to_planes(part), rows[:, None], part.shape[1:])
    builder.append(part)
    store = builder.build()
    return FrameStore(store.pool, store.index[rows], store.image_shape)
