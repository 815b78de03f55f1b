"""Reader for Atari-HEAD (doi:10.5281/zenodo.3451402).

Each trial consists of a `.tar.bz2` archive of PNG screens and a `.txt` label file.
"""

import itertools
import tarfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import cv2
import numpy as np
import torch as th
from gymnasium import spaces

from scil_imitation import atari
from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.frame_store import FrameStore, compute_stack_rows, require_stack_depth
from scil_imitation.data.metadata import Metadata
from scil_imitation.data.preprocessing import Preprocessing
from scil_imitation.data.readers.atari_actions import AMBIGUOUS, build_action_table
from scil_imitation.data.readers.atari_head_labels import (
    Label,
    parse_frame_number,
    read_episode_labels,
)
from scil_imitation.space_utils.spaces import ROOT_KEY
from scil_imitation.utils.argument_checks import require_between, require_count

_ARCHIVE_SUFFIX = ".tar.bz2"
_LABELS_SUFFIX = ".txt"
_SUFFIXES = (_ARCHIVE_SUFFIX, _LABELS_SUFFIX)
# A trial that resumes a saved state begins with a stale start screen, then a blend with it.
_STALE_FRAME_COUNT = 2
_SCREEN_SHAPE = (210, 160, 3)
_EMULATOR_FPS = 60
# Twice the size of an uncompressed screen.
_MAX_PNG_BYTES = 200_000
_DECODE_CHUNK_SIZE = 256
_MAX_SCREEN_SIZE = 1024


class Trial(NamedTuple):
    """The paths of one trial's screen archive and label file."""

    archive: Path
    labels: Path


def find_trials(path: Path) -> list[Trial]:
    """Return the trial that a file belongs to, or all trials below a directory.

    Raises:
        ValueError: If the trials are from several games, or one lacks its archive or labels.
    """
    candidates = sorted(path.rglob("*") if path.is_dir() else path.parent.iterdir())
    files = {(file.parent, file.name.lower()): file for file in candidates}
    if path.is_dir():
        archives = [file for (_, name), file in files.items() if name.endswith(_ARCHIVE_SUFFIX)]
        stems = [(file.parent, file.name[: -len(_ARCHIVE_SUFFIX)]) for file in archives]
        stems = [(directory, stem) for directory, stem in stems if not stem.startswith(".")]
    else:
        suffixes = [suffix for suffix in _SUFFIXES if path.name.lower().endswith(suffix)]
        stems = [(path.parent, path.name[: -len(suffix)]) for suffix in suffixes]
    game_directories = {_get_game_directory(directory) for directory, _ in stems}
    if len(game_directories) > 1:
        names = sorted(directory.name for directory in game_directories)
        raise ValueError(
            f"{path} contains trials in the directories {names}: pass the directory of one game."
        )
    for (directory, stem), suffix in itertools.product(stems, _SUFFIXES):
        if (directory, stem.lower() + suffix) not in files:
            raise ValueError(
                f"{directory / (stem + suffix)} is missing: an Atari-HEAD trial is a "
                f"{_ARCHIVE_SUFFIX} and a {_LABELS_SUFFIX} of the same name in one directory."
            )
    return [
        Trial(
            archive=files[directory, stem.lower() + _ARCHIVE_SUFFIX],
            labels=files[directory, stem.lower() + _LABELS_SUFFIX],
        )
        for directory, stem in stems
    ]


def read_trials(
    trials: Sequence[Trial],
    *,
    frame_stack: int = atari.FRAME_STACK,
    frame_skip: int = atari.FRAME_SKIP,
    screen_size: int = atari.SCREEN_SIZE,
    action_meanings: Sequence[str] = atari.ACTION_MEANINGS,
) -> Demonstrations:
    """Read trials with the preprocessing of `atari.make_env` and SB3's Atari wrappers.

    Every recorded frame that has an action becomes a step. A game reset starts a new episode.

    Args:
        trials: The result of `find_trials`.
        frame_stack: The number of frames in an observation.
        frame_skip: The stride between the frames of a stack, in emulator frames.
        screen_size: The height and width of a frame.
        action_meanings: The environment's action names, by default all 18 of ALE's.

    Returns:
        Demonstrations with uint8 observations of shape (frame_stack, screen_size, screen_size),
        and actions that index `action_meanings`.

    Raises:
        ValueError: If an option is out of range, or a file is invalid.
    """
    require_stack_depth("frame_stack", frame_stack)
    require_count("frame_skip", frame_skip)
    require_count("screen_size", screen_size)
    require_between("screen_size", screen_size, 1, _MAX_SCREEN_SIZE)
    episodes_by_trial = [_read_episodes_with_actions(trial.labels) for trial in trials]
    episode_actions = [
        _map_actions(labels, action_meanings, trial.labels)
        for trial, episodes in zip(trials, episodes_by_trial, strict=True)
        for labels in episodes
    ]
    frame_count = sum(len(labels) for episodes in episodes_by_trial for labels in episodes)
    pool = np.empty((frame_count, 1, screen_size, screen_size), np.uint8)
    stack_rows = []
    start = 0
    for trial, episodes in zip(trials, episodes_by_trial, strict=True):
        frame_numbers = [label.frame_number for labels in episodes for label in labels]
        pngs_by_number = _read_archive(trial.archive, frame_numbers)
        for labels in episodes:
            pngs = [(label.frame_number, pngs_by_number[label.frame_number]) for label in labels]
            frames = pool[start : start + len(labels), 0]
            _decode_frames(trial.archive, pngs, frames, max_pool=frame_skip > 1)
            step_rows = np.flatnonzero([label.action is not None for label in labels])
            final_row = min(step_rows[-1] + 1, len(labels) - 1)
            rows = start + np.append(step_rows, final_row)
            stack_rows.append(
                compute_stack_rows(rows, start, frame_stack, frame_skip, pad_with_zeros=True)
            )
            start += len(labels)
    store = FrameStore(pool, np.concatenate(stack_rows), (frame_stack, screen_size, screen_size))
    preprocessing = Preprocessing(
        size=(screen_size, screen_size),
        grayscale=True,
        source_size=_SCREEN_SHAPE[:2],
        step_rate=_EMULATOR_FPS / int(frame_skip),
        frame_stack=frame_stack,
    )
    return Demonstrations.from_columns(
        {ROOT_KEY: store},
        np.concatenate(episode_actions),
        np.cumsum([len(actions) for actions in episode_actions]),
        np.zeros(len(episode_actions), bool),
        metadata=Metadata(spaces.Discrete(len(action_meanings)), preprocessing=preprocessing),
    )


def _get_game_directory(directory: Path) -> Path:
    return directory.parent if directory.name == "highscore" else directory


def _map_actions(labels: Sequence[Label], meanings: Sequence[str], path: Path) -> np.ndarray:
    """Return the indices in `meanings` of the labels' actions, which were read from `path`."""
    ale_ids = np.array([label.action for label in labels if label.action is not None])
    directory = _get_game_directory(path.absolute().parent)
    actions = build_action_table(meanings, directory.name)[ale_ids]
    ambiguous_ids = ale_ids[actions == AMBIGUOUS]
    if len(ambiguous_ids):
        raise ValueError(
            f"{path} has the action {atari.ACTION_MEANINGS[ambiguous_ids[0]]}, which the games "
            f"with action_meanings={meanings!r} treat differently: name {directory} after its "
            "game, such as qbert or king_kong."
        )
    return actions


def _read_episodes_with_actions(path: Path) -> list[list[Label]]:
    """Return the labels of each episode that has an action, without the stale frames."""
    episodes = []
    for all_labels in read_episode_labels(path):
        labels = [label for label in all_labels if label.frame_number > _STALE_FRAME_COUNT]
        if any(label.action is not None for label in labels):
            episodes.append(labels)
    if not episodes:
        raise ValueError(f"{path} has no rows with an action: exclude this trial.")
    return episodes


def _read_archive(path: Path, frame_numbers: Sequence[int]) -> dict[int, bytes]:
    """Return the encoded PNG of each requested frame. Nothing is extracted to disk.

    Decoding is deferred, because the archive's members may be in any order.
    """
    requested_numbers = set(frame_numbers)
    pngs = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                if member.size > _MAX_PNG_BYTES:
                    raise ValueError(
                        f"{path} contains {member.name} of {member.size} bytes, but a frame has "
                        f"at most {_MAX_PNG_BYTES}: pass the trial's original archive."
                    )
                name = PurePosixPath(member.name)
                is_png = name.suffix.lower() == ".png" and not name.name.startswith(".")
                frame_number = parse_frame_number(name.stem)
                if is_png and frame_number in requested_numbers and member.isfile():
                    file = archive.extractfile(member)
                    assert file is not None  # It is None only for members that are not files.
                    pngs[frame_number] = file.read()
    except (tarfile.TarError, EOFError, OSError) as error:
        raise ValueError(f"{path} cannot be read ({error}): download it again.") from error
    missing_numbers = requested_numbers - pngs.keys()
    if missing_numbers:
        raise ValueError(
            f"{path} lacks {len(missing_numbers)} frames that its label file lists, starting with "
            f"frame {min(missing_numbers)}: download the trial again, or remove those rows."
        )
    return pngs


def _decode_frames(
    archive: Path, pngs: Sequence[tuple[int, bytes]], out: np.ndarray, *, max_pool: bool
) -> None:
    """Decode and preprocess the screens of one episode, in parallel.

    Args:
        archive: The path to name in error messages.
        pngs: The frame number and the encoded PNG of each of N screens.
        out: Receives the grayscale frames, shape (N, size, size).
        max_pool: Whether to take the pixel-wise maximum of each screen and the previous one.
    """

    def decode_screen(index: int) -> np.ndarray:
        frame_number, png = pngs[index]
        image = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR) if png else None
        if image is None or image.shape != _SCREEN_SHAPE:
            raise ValueError(
                f"Frame {frame_number} in {archive} is not a 160x210 PNG: download it again."
            )
        return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)

    def decode_chunk(start: int) -> None:
        previous = decode_screen(max(start - 1, 0))
        for index in range(start, min(start + _DECODE_CHUNK_SIZE, len(out))):
            current = decode_screen(index)
            out[index] = atari.to_frame(previous if max_pool else current, current, out.shape[1])
            previous = current

    with ThreadPoolExecutor(th.get_num_threads()) as executor:
        list(executor.map(decode_chunk, range(0, len(out), _DECODE_CHUNK_SIZE)))
