"""Reader for the expert demonstrations of Godot RL Agents.

A file is a JSON list of episodes. Each is a list of T + 1 observations and a list of T actions, and
is saved only once it has terminated.
"""

import json
import re
from pathlib import Path

import numpy as np

from scil_imitation.data.builder import DemonstrationsBuilder
from scil_imitation.data.episodes import make_episode
from scil_imitation.data.readers.directories import list_visible_files

_FILE_START_PATTERN = re.compile(rb"(\xef\xbb\xbf)?(\s*\[){4}")
_FILE_START_BYTES = 256
_MAX_FILE_BYTES = 2 * 2**30


def find_files(path: Path) -> list[Path]:
    """Return `path` if it is a `.json` file, or else those below it that start like episodes."""
    files = [file for file in list_visible_files(path) if file.suffix.lower() == ".json"]
    return [file for file in files if file == path or _starts_with_episode(file)]


def _starts_with_episode(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_FILE_START_PATTERN.match(file.read(_FILE_START_BYTES)))


def collect_episodes(path: Path, builder: DemonstrationsBuilder) -> None:
    """Add the file's episodes to `builder`, or raise ValueError if it is too large or invalid."""
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {_MAX_FILE_BYTES // 2**30} GB: split it.")
    try:
        episodes = [
            (np.array(observations, np.float32), _to_actions(actions))
            for observations, actions in json.loads(path.read_bytes())
            if actions
        ]
    except (RecursionError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is not a JSON list of [observations, actions] for each episode, as Godot RL "
            f"Agents records: {error}"
        ) from error
    for index, (observations, actions) in enumerate(episodes):
        if observations.shape[:1] != (len(actions) + 1,):
            raise ValueError(
                f"Episode {index} of {path} has observations of shape {observations.shape} for "
                f"{len(actions)} actions: each episode needs one observation more than actions."
            )
        builder.add_episode(make_episode(observations, actions, terminal=True))


def _to_actions(values: list[object]) -> np.ndarray:
    """Return indices as int64, and other numbers as float32. Godot may write -1.0 as -1."""
    actions = np.array(values)
    if not actions.ndim:
        raise ValueError(f"the actions {values!r} are not a list")
    is_discrete = actions.dtype.kind in "bi" and actions.min() >= 0
    return actions.astype(np.int64 if is_discrete else np.float32)
