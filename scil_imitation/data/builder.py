"""Incremental construction of demonstrations, so that no episode has to fit in memory."""

import numpy as np

from scil_imitation.data.episodes import NO_DEMONSTRATIONS_MESSAGE, ArraysByKey, Episode
from scil_imitation.data.frame_store import FrameStore, FrameStoreBuilder
from scil_imitation.data.metadata import Metadata
from scil_imitation.space_utils import images
from scil_imitation.space_utils.action_arrays import split_fields
from scil_imitation.space_utils.spaces import describe_key, squeeze_shape

Column = np.ndarray | FrameStore
"""The observations of one key: an array, or deduplicated images."""

ColumnBuilder = FrameStoreBuilder | list[np.ndarray]


def make_column_builder(part: np.ndarray) -> ColumnBuilder:
    """Return a `FrameStoreBuilder` if `part` is a batch of images, and an empty list otherwise."""
    shape = part.shape[1:]
    dtype = np.uint8 if part.dtype.kind in "iu" else part.dtype
    return FrameStoreBuilder(shape) if images.is_image(shape, dtype) else []


class DemonstrationsBuilder:
    """Accumulates episodes, each as T + 1 observations followed by its T actions.

    Attributes:
        source_name: The file that episodes currently come from, if any, for error messages.
        metadata: What the sources have stated about their episodes.
    """

    def __init__(self) -> None:
        self.source_name: str | None = None
        self.metadata = Metadata()
        self._builders: dict[str, ColumnBuilder] = {}
        self._actions: list[np.ndarray] = []
        self._terminals: list[bool] = []
        self._first_shapes: dict[str, dict[str, images.Shape]] = {}

    @property
    def episode_count(self) -> int:
        """The number of completed episodes."""
        return len(self._actions)

    def add_metadata(self, metadata: Metadata) -> None:
        """Record a source's metadata, or raise ValueError if it conflicts with an earlier one's."""
        self.metadata = self.metadata.merge(metadata, self.source_name)

    def add_episode(self, episode: Episode) -> None:
        """Add a complete episode."""
        self.add_observations(episode.observations)
        self.add_observations(episode.final_observation)
        self.end_episode(episode.actions, episode.terminal)

    def add_observations(self, observations: ArraysByKey) -> None:
        """Copy a batch of observations into the current episode."""
        shapes = {key: part.shape[1:] for key, part in observations.items()}
        self._require_same_shapes("observation", shapes)
        if not self._builders:
            self._builders = {key: make_column_builder(part) for key, part in observations.items()}
        for key, builder in self._builders.items():
            part = observations[key]
            builder.append(part.copy() if isinstance(builder, list) else part)

    def end_episode(self, actions: np.ndarray, terminal: bool) -> None:
        """Complete the current episode with its actions and its terminal flag."""
        shapes = {key: squeeze_shape(part.shape[1:]) for key, part in split_fields(actions).items()}
        self._require_same_shapes("action", shapes)
        first_actions = self._actions[0] if self._actions else actions
        self._actions.append(actions.reshape(-1, *first_actions.shape[1:]))
        self._terminals.append(terminal)

    def build(self) -> tuple[dict[str, Column], np.ndarray, np.ndarray, np.ndarray]:
        """Return the arguments of `Demonstrations.from_columns`. The builder stays usable."""
        if not self._actions:
            raise ValueError(NO_DEMONSTRATIONS_MESSAGE)
        columns = {
            key: np.concatenate(builder) if isinstance(builder, list) else builder.build()
            for key, builder in self._builders.items()
        }
        ends = np.cumsum([len(actions) for actions in self._actions])
        return columns, np.concatenate(self._actions), ends, np.array(self._terminals)

    def _require_same_shapes(self, kind: str, shapes_by_key: dict[str, images.Shape]) -> None:
        shapes = {describe_key(key, kind): shape for key, shape in shapes_by_key.items()}
        expected = self._first_shapes.setdefault(kind, shapes)
        if shapes != expected:
            origin = f", from {self.source_name}," if self.source_name else ""
            raise ValueError(
                f"Episode {self.episode_count}{origin} has the shapes {shapes}, but episode 0 has "
                f"{expected}: record all episodes with the same wrappers."
            )
