"""The episode files in a DAgger scratch directory, and their aggregation."""

import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from imitation.data import serialize, types

from scil_imitation.data import episodes
from scil_imitation.data.builder import DemonstrationsBuilder
from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.readers import rollouts

# imitation's dataset directories have this suffix. They cannot hold Dict observations.
_IMITATION_SUFFIX = ".npz"
_DICT_SUFFIX = ".safetensors"


def get_round_directory(scratch_dir: Path, round_num: int) -> Path:
    """Return the directory in which imitation stores a round's episodes."""
    return scratch_dir / "demos" / f"round-{round_num:03d}"


def list_episode_paths(round_directory: Path) -> list[Path]:
    """Return the episode files of a round sorted by name; a missing directory has none."""
    suffixes = (_IMITATION_SUFFIX, _DICT_SUFFIX)
    return sorted(path for path in round_directory.glob("[!.]*") if path.suffix in suffixes)


class EpisodeStore:
    """Writes episodes to round directories, and reads each of their files once.

    Args:
        demonstrations: The episodes that a checkpoint holds.
        last_round: The last round that has an episode in `demonstrations`, or -1.
    """

    def __init__(self, demonstrations: Demonstrations | None = None, last_round: int = -1) -> None:
        self.demonstrations = demonstrations
        self.last_round = last_round
        self._builder: DemonstrationsBuilder | None = None
        # Paths are relative, so that they stay valid if the scratch directory moves.
        self._read_paths: set[str] = set()
        self._ignored_paths: set[str] = set()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_builder": None}

    @property
    def episode_count(self) -> int:
        """The number of episodes in `demonstrations`."""
        return 0 if self.demonstrations is None else len(self.demonstrations.episode_ends)

    def ignore_existing_files(self, scratch_dir: Path) -> None:
        """Exclude the existing files from reading: the checkpoint holds them or predates them."""
        for directory in scratch_dir.glob("demos/round-*"):
            self._ignored_paths.update(map(_get_relative_path, list_episode_paths(directory)))

    def write_episode(
        self, directory: Path, episode: types.Trajectory, prefix: str, rng: np.random.Generator
    ) -> None:
        """Write one file, with the name that imitation would sample from `rng`."""
        identifier = uuid.UUID(bytes=rng.bytes(16), version=4).hex
        suffix = _DICT_SUFFIX if isinstance(episode.obs, types.DictObs) else _IMITATION_SUFFIX
        # After a load, `rng` repeats the names of the episodes that followed the checkpoint.
        path = directory / f"{prefix}-{identifier}{suffix}"
        repeat_count = 0
        while _get_relative_path(path) in self._ignored_paths:
            repeat_count += 1
            path = directory / f"{prefix}-{identifier}-{repeat_count}{suffix}"
        if path.exists():
            raise ValueError(
                f"{path} exists already, from another run with the same rng: pass an empty "
                "scratch_dir, or continue that run with SCILDAgger.load."
            )
        if suffix == _DICT_SUFFIX:
            Demonstrations([episode]).save(path)
        else:
            serialize.save(path, [episode])

    def read_new_files(self, scratch_dir: Path, round_num: int) -> None:
        """Add the unread episodes of all rounds up to `round_num` to `demonstrations`."""
        known_paths = self._read_paths | self._ignored_paths
        round_by_path = {
            path: index
            for index in range(max(self.last_round, 0), round_num + 1)
            for path in list_episode_paths(get_round_directory(scratch_dir, index))
            if _get_relative_path(path) not in known_paths
        }
        if not round_by_path:
            return
        builder = self._builder or self._create_builder()
        # If reading raises, the partially filled builder must not be reused.
        self._builder = None
        for path in round_by_path:
            for episode in _read_episodes(path):
                builder.add_episode(episode)
        self.demonstrations = Demonstrations.from_columns(*builder.build())
        self.last_round = max(round_by_path.values())
        self._read_paths.update(map(_get_relative_path, round_by_path))
        self._builder = builder

    def _create_builder(self) -> DemonstrationsBuilder:
        builder = DemonstrationsBuilder()
        if self.demonstrations is not None:
            for episode in episodes.iterate_episodes(self.demonstrations):
                builder.add_episode(episode)
        return builder


def _get_relative_path(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def _read_episodes(path: Path) -> Iterator[episodes.Episode]:
    if path.suffix == _DICT_SUFFIX:
        return episodes.iterate_episodes(Demonstrations.load(path))
    return rollouts.read_episodes([path])
