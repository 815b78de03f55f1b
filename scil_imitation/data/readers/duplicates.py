"""Detection of copied recordings, as opposed to identical episodes recorded separately."""

import filecmp
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

RecordingFiles: TypeAlias = tuple[Path, ...]
"""The files of one recording, such as a video and its log."""

# The unique part of the file names that RecordDemonstrations and DAgger assign to each episode.
_RECORDING_ID_PATTERN = re.compile(r"\d{16,}-[0-9a-f]{8}|dagger-demo-\d+-[0-9a-f]{32}")


def drop_copied_recordings(recordings: Sequence[RecordingFiles]) -> list[RecordingFiles]:
    """Return the recordings, except those whose files all equal an earlier recording's."""
    unique_recordings = []
    recordings_by_sizes: dict[tuple[int, ...], list[RecordingFiles]] = {}
    for recording in recordings:
        candidates = recordings_by_sizes.setdefault(
            tuple(path.stat().st_size for path in recording), []
        )
        if not any(all(map(_has_same_content, recording, other)) for other in candidates):
            candidates.append(recording)
            unique_recordings.append(recording)
    return unique_recordings


def _has_same_content(first: Path, second: Path) -> bool:
    return first.samefile(second) or filecmp.cmp(first, second, shallow=False)


def find_copied_episodes(
    hashes: np.ndarray, paths: Sequence[Path], episode_counts: Sequence[int]
) -> np.ndarray:
    """Return a mask of the episodes that are copies of those in another file.

    A deterministic demonstrator repeats episodes, and their frequencies are part of the data.
    Repeats within one file are therefore kept, and a recorder's one-episode files count as one
    file.

    Args:
        hashes: The content hash of each episode, in the order of `paths`, shape (E,).
        paths: The files that the episodes came from.
        episode_counts: The number of episodes in each file.

    Returns:
        A boolean array of shape (E,).
    """
    is_copy = np.ones(len(hashes), bool)
    loaded_counts: Counter[int] = Counter()
    for indices in sorted(_group_episodes(paths, episode_counts), key=len, reverse=True):
        keys = hashes[indices].tolist()
        counts = Counter(keys)
        if all(count <= loaded_counts[key] for key, count in counts.items()):
            continue
        # If episodes repeat within a file, a partial overlap with another file is coincidental.
        has_repeats = len(counts) < len(keys)
        new_indices = [
            index
            for index, key in zip(indices, keys, strict=True)
            if has_repeats or not loaded_counts[key]
        ]
        is_copy[new_indices] = False
        loaded_counts.update(hashes[new_indices].tolist())
    return is_copy


def _group_episodes(paths: Sequence[Path], episode_counts: Sequence[int]) -> list[list[int]]:
    """Return groups of episode indices. No group contains one recorded episode twice."""
    recorder_indices: list[int] = []
    groups = [recorder_indices]
    recording_ids = set()
    for path, count, end in zip(paths, episode_counts, np.cumsum(episode_counts), strict=True):
        match = _RECORDING_ID_PATTERN.search(path.name)
        if match and count == 1 and match[0] not in recording_ids:
            recording_ids.add(match[0])
            recorder_indices.append(end - 1)
        else:
            groups.append(list(range(end - count, end)))
    return groups
