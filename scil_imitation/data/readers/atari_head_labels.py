"""Parser for the label file of an Atari-HEAD trial, which has one row for each emulator frame."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from scil_imitation.atari import ACTION_MEANINGS
from scil_imitation.data.readers.tables import open_table, parse_number

_ACTION_COUNT = len(ACTION_MEANINGS)
_COLUMNS = ("frame_id", "episode_id", "score", "unclipped_reward", "action")


class Label(NamedTuple):
    """One row of a label file. A field that is `null` or empty in the file is None."""

    frame_number: int
    episode_id: float | None
    score: float | None
    reward: float | None
    action: int | None


def parse_frame_number(frame_id: str) -> int | None:
    """Return the numeric suffix of `frame_id` (12 for `RZ_5037271_12`), or None if it has none."""
    digits = frame_id.rpartition("_")[2]
    return int(digits) if digits.isdecimal() else None


def read_episode_labels(path: Path) -> list[list[Label]]:
    """Return the labels in frame order, split at each game reset and each gap in the frames.

    Raises:
        ValueError: If the file is malformed, or has two rows for one frame.
    """
    episodes: list[list[Label]] = []
    last_scored_label: Label | None = None
    episode_id = None
    for label in sorted(_read_labels(path), key=lambda label: label.frame_number):
        previous_number = episodes[-1][-1].frame_number if episodes else None
        if label.frame_number == previous_number:
            raise ValueError(f"{path} has two rows for frame {label.frame_number}: remove one.")
        is_consecutive = previous_number == label.frame_number - 1
        has_new_id = None not in (episode_id, label.episode_id) and label.episode_id != episode_id
        if not is_consecutive or has_new_id or _is_score_reset(last_scored_label, label):
            episodes.append([])
        episodes[-1].append(label)
        if label.score is not None:
            last_scored_label = label
        if label.episode_id is not None:
            episode_id = label.episode_id
    return episodes


def _is_score_reset(previous: Label | None, current: Label) -> bool:
    """Return whether the score drops to 0 without a negative reward that accounts for it.

    This detects game resets in files that have no episode ids.
    """
    if previous is None or not previous.score or current.score != 0:
        return False
    return -previous.score not in (previous.reward, current.reward)


def _read_labels(path: Path) -> Iterator[Label]:
    with open_table(path, lambda name: name == "frame_id", "the column frame_id") as table:
        header = table.header
        missing_columns = [name for name in _COLUMNS if name not in header]
        if missing_columns:
            raise ValueError(f"the header lacks the columns {missing_columns}")
        column_indices = [header.index(name) for name in _COLUMNS]
        for row in table.rows:
            if len(row) <= max(column_indices):
                raise ValueError(f"the row has only {len(row)} fields")
            yield _parse_label([row[index] for index in column_indices])


def _parse_label(cells: list[str]) -> Label:
    """Parse the cells of one row, which are in the order of `_COLUMNS`."""
    frame_number = parse_frame_number(cells[0])
    if frame_number is None:
        raise ValueError(f"the frame_id {cells[0]!r} does not end in a frame number")
    episode_id, score, reward, action = map(_parse_optional_number, _COLUMNS[1:], cells[1:])
    if action is not None and action not in range(_ACTION_COUNT):
        raise ValueError(
            f"the action {cells[-1]!r} is not one of ALE's ids, 0 to {_ACTION_COUNT - 1}"
        )
    return Label(frame_number, episode_id, score, reward, None if action is None else int(action))


def _parse_optional_number(column: str, cell: str) -> float | None:
    return None if cell.lower() in ("", "null") else parse_number(column, cell)
