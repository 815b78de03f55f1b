"""Concatenation of stored episodes into one `Demonstrations`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from scil_imitation.data.builder import DemonstrationsBuilder
from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.readers import native
from scil_imitation.data.readers.duplicates import find_copied_episodes


class Source(NamedTuple):
    """A file or dataset directory, and the function that adds its episodes to a builder."""

    path: Path
    collect_episodes: Callable[[Path, DemonstrationsBuilder], None]


def join_sources(sources: Sequence[Source]) -> Demonstrations:
    """Return the sources' episodes in order, without those that are copies."""
    sources_by_path: dict[Path, Source] = {}
    for source in sources:
        sources_by_path.setdefault(source.path.resolve(), source)
    if len(sources_by_path) == 1 and sources[0].collect_episodes is native.collect_episodes:
        return Demonstrations.load(sources[0].path)  # Memory-mapped, with no frame copied.
    builder = DemonstrationsBuilder()
    episode_counts = []
    for source in sources_by_path.values():
        previous_count = builder.episode_count
        builder.source_name = str(source.path)
        source.collect_episodes(source.path, builder)
        episode_counts.append(builder.episode_count - previous_count)
    demonstrations = Demonstrations.from_columns(*builder.build(), metadata=builder.metadata)
    if len(sources_by_path) == 1:
        return demonstrations
    is_copy = find_copied_episodes(
        demonstrations.compute_episode_hashes(), list(sources_by_path), episode_counts
    )
    return demonstrations.select(~is_copy) if is_copy.any() else demonstrations
