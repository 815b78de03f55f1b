"""Pairing of videos with their input logs, and options that differ between recordings."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from scil_imitation.data.readers import vpt
from scil_imitation.data.readers.directories import list_visible_files

_Value = TypeVar("_Value")

_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".flv")
_LOG_SUFFIXES = (".csv", ".tsv")


class Recording(NamedTuple):
    """The paths of a video and its input log."""

    video: Path
    log: Path


def find_recordings(path: Path) -> list[Recording]:
    """Return the recording that a video or log belongs to, or all recordings below a directory.

    Raises:
        ValueError: If a video does not have exactly one log of its own, or `path` is a log without
            a video.
    """
    if path.is_file() and path.suffix.lower() not in (*_VIDEO_SUFFIXES, *_LOG_SUFFIXES, vpt.SUFFIX):
        return []
    files = list_visible_files(path) if path.is_dir() else sorted(path.parent.iterdir())
    logs = {_get_pairing_key(file): file for file in files if file.suffix.lower() in _LOG_SUFFIXES}
    videos = [file for file in files if file.suffix.lower() in _VIDEO_SUFFIXES]
    # Other programs write JSON lines too, so these count only beside a video without a table.
    video_keys = set(map(_get_pairing_key, videos))
    for file in files:
        if file.suffix.lower() == vpt.SUFFIX and _get_pairing_key(file) in video_keys:
            logs.setdefault(_get_pairing_key(file), file)
    videos = [
        video
        for video in videos
        if path.is_dir() or _get_pairing_key(video) == _get_pairing_key(path)
    ]
    if path.is_file() and not videos:
        raise ValueError(f"{path} has no video of the same name in its directory, such as an .mp4.")
    if path.is_dir() and not logs:
        return []
    for video, next_video in itertools.pairwise(sorted(videos, key=_get_pairing_key)):
        if _get_pairing_key(video) == _get_pairing_key(next_video):
            raise ValueError(
                f"{video} and {next_video} would share one log: keep only one of them."
            )
    for video in videos:
        if _get_pairing_key(video) not in logs:
            raise ValueError(
                f"{video} has no log of the same name in its directory, such as a .csv."
            )
    return [Recording(video, logs[_get_pairing_key(video)]) for video in videos]


def _get_pairing_key(file: Path) -> tuple[Path, str]:
    return file.parent, file.stem.lower()


def resolve_per_file(
    name: str, option: _Value | Mapping[str, _Value], recordings: Sequence[Recording]
) -> list[_Value | None]:
    """Return each recording's value of an option that is one value, or a dict by file name.

    A key is the name or the path of a video or its log, with or without the suffix.

    Raises:
        ValueError: If a key matches no recording.
    """
    if not isinstance(option, Mapping):
        return [option] * len(recordings)
    values: list[_Value | None] = [None] * len(recordings)
    for key, value in option.items():
        parts = Path(str(key).lower()).parts
        indices = [
            index
            for index, recording in enumerate(recordings)
            for file in (*recording, recording.video.with_suffix(""))
            if Path(str(file.absolute()).lower()).parts[-len(parts) :] == parts
        ]
        if not indices:
            raise ValueError(
                f"{name} has the key {key!r}, which is not among the recordings: pass file names, "
                f"such as {recordings[0].video.name!r}."
            )
        for index in indices:
            values[index] = value
    return values
