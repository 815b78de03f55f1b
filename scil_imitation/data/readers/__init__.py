"""Loading of `Demonstrations` from files and directories, with format detection."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.readers import (
    atari_head,
    godot,
    minari_datasets,
    native,
    parquet,
    rollouts,
    video,
)
from scil_imitation.data.readers.duplicates import RecordingFiles, drop_copied_recordings
from scil_imitation.data.readers.joining import Source, join_sources
from scil_imitation.data.readers.recordings import find_recordings
from scil_imitation.type_aliases import PathLike


class _RawFormat(NamedTuple):
    """A format whose recordings consist of several files each, and are decoded with options."""

    name: str
    find_recordings: Callable[[Path], Sequence[RecordingFiles]]
    read_recordings: Callable[..., Demonstrations]


_ATARI_HEAD = _RawFormat("Atari-HEAD trials", atari_head.find_trials, atari_head.read_trials)
_VIDEOS = _RawFormat("videos with input logs", find_recordings, video.read_recordings)
_STORED_FORMATS = (
    "Minari datasets, imitation's rollouts, Godot RL Agents' JSON, .npz files and saved "
    "Demonstrations"
)


def load_demonstrations(path: PathLike | Sequence[PathLike], **options: object) -> Demonstrations:
    """Load demonstrations in any format of docs/demonstrations.md. No pickle is ever executed.

    An episode is loaded once, however many paths, links, copies or joined files contain it.

    Args:
        path: A file, a directory, or a list of those.
        **options: The keyword arguments of `video.read_recordings` or `atari_head.read_trials`.
            Minari datasets take `observation_keys`, and other formats have no options.

    Raises:
        FileNotFoundError: If a path does not exist.
        ValueError: If a path contains no demonstrations, a file is invalid, the formats cannot be
            combined, or an option does not apply to the format.
    """
    entries = [path] if isinstance(path, str | os.PathLike) else path
    paths = [Path(entry).expanduser() for entry in entries]
    if not paths:
        raise ValueError(f"path={path!r} is empty: pass at least one file or directory.")
    recordings_by_format: dict[_RawFormat, list[RecordingFiles]] = {}
    sources: list[Source] = []
    for entry in paths:
        if not entry.exists():
            raise FileNotFoundError(f"There is no file or directory {entry}.")
        raw_format, recordings = _find_recordings(entry)
        if recordings:
            recordings_by_format.setdefault(raw_format, []).extend(recordings)
        if not recordings or entry.is_dir():
            sources += _find_sources(entry, has_recordings=bool(recordings))
    if len(recordings_by_format) > 1:
        names = " and ".join(raw_format.name for raw_format in recordings_by_format)
        raise ValueError(f"{path} contains both {names}: load each format separately.")
    if not recordings_by_format:
        return join_sources(_bind_options(sources, options))
    raw_format, recordings = recordings_by_format.popitem()
    _, *supported_options = inspect.signature(raw_format.read_recordings).parameters
    _require_supported_options(options, supported_options, raw_format.name)
    demonstrations = raw_format.read_recordings(drop_copied_recordings(recordings), **options)
    _require_episode_subset(sources, demonstrations, raw_format.name)
    return demonstrations


def _find_recordings(path: Path) -> tuple[_RawFormat, Sequence[RecordingFiles]]:
    trials = _ATARI_HEAD.find_recordings(path)
    if trials:
        return _ATARI_HEAD, trials
    return _VIDEOS, _VIDEOS.find_recordings(path)


def _find_sources(path: Path, *, has_recordings: bool) -> list[Source]:
    """Return the files and datasets of stored episodes at or below `path`, sorted by path."""
    minari_paths = minari_datasets.find_datasets(path)
    rollout_paths = rollouts.find_rollouts(path)
    parquet_paths = parquet.find_files(path)
    godot_paths = godot.find_files(path)
    other_paths = [minari_paths, rollout_paths, parquet_paths, godot_paths]
    # A file with any other suffix is assumed to come from Demonstrations.save.
    native_paths = [] if path.is_file() and any(other_paths) else native.find_files(path)
    format_count = sum(map(bool, (has_recordings, *other_paths, native_paths)))
    if format_count > 1:
        # Checkpoints and logs with the same suffixes often share the directory.
        rollout_paths = [file for file in rollout_paths if not rollouts.is_unrelated(file)]
        native_paths = [file for file in native_paths if not native.is_unrelated(file)]
    sources = [Source(dataset, minari_datasets.collect_episodes) for dataset in minari_paths]
    sources += [Source(file, rollouts.collect_episodes) for file in rollout_paths]
    sources += [Source(file, parquet.collect_episodes) for file in parquet_paths]
    sources += [Source(file, godot.collect_episodes) for file in godot_paths]
    sources += [Source(file, native.collect_episodes) for file in native_paths]
    if not sources and not has_recordings:
        raise ValueError(
            f"Found no demonstrations in {path}. The formats are: {_ATARI_HEAD.name}, "
            f"{_VIDEOS.name}, {_STORED_FORMATS}."
        )
    return sorted(sources, key=lambda source: source.path)


def _bind_options(sources: list[Source], options: dict[str, object]) -> list[Source]:
    """Return the sources with `options` passed to those of Minari, or raise ValueError."""
    is_minari = [source.collect_episodes is minari_datasets.collect_episodes for source in sources]
    if not any(is_minari):
        _require_supported_options(options, [], "stored episodes")
        return sources
    _require_supported_options(options, ["observation_keys"], "Minari datasets")
    return [
        Source(path, functools.partial(collect, **options) if takes_options else collect)
        for (path, collect), takes_options in zip(sources, is_minari, strict=True)
    ]


def _require_supported_options(
    options: Iterable[str], supported_options: list[str], format_name: str
) -> None:
    unsupported_options = [option for option in options if option not in supported_options]
    if unsupported_options:
        raise ValueError(
            f"The options {unsupported_options} do not apply: {format_name} take "
            f"{supported_options}."
        )


def _require_episode_subset(
    sources: Sequence[Source], demonstrations: Demonstrations, format_name: str
) -> None:
    """Raise ValueError unless every episode of `sources` is in `demonstrations`.

    Any other episode is ambiguous: it may be new, or a recording decoded with other options.
    """
    if not sources:
        return
    hashes = demonstrations.compute_episode_hashes()
    for source in sources:
        if not np.isin(join_sources([source]).compute_episode_hashes(), hashes).all():
            raise ValueError(
                f"{source.path} contains other episodes than the {format_name} yield with these "
                "options: move it to another directory, or pass the paths of only one format."
            )
