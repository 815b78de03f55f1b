"""Reader for the files that `Demonstrations.save` writes."""

from pathlib import Path

import safetensors

from scil_imitation.data.builder import DemonstrationsBuilder
from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.readers.directories import list_visible_files


def find_files(path: Path) -> list[Path]:
    """Return `path` itself if it is a file, or else the `.safetensors` files below it."""
    files = list_visible_files(path)
    return [file for file in files if file == path or file.suffix.lower() == ".safetensors"]


def is_unrelated(path: Path) -> bool:
    """Return whether `path` is a valid safetensors file of another kind, such as a policy."""
    try:
        with safetensors.safe_open(path, framework="np") as file:
            return "episode_ends" not in file.keys()  # noqa: SIM118
    except safetensors.SafetensorError:
        return False


def collect_episodes(path: Path, builder: DemonstrationsBuilder) -> None:
    """Add the file's episodes to `builder`."""
    Demonstrations.load(path).add_to_builder(builder)
