"""Recursive directory listing."""

from pathlib import Path


def list_visible_files(path: Path) -> list[Path]:
    """Return the files at or below `path` sorted by name, except hidden (and temporary) ones."""
    if not path.is_dir():
        return [path]
    children = sorted(child for child in path.iterdir() if not child.name.startswith("."))
    return [file for child in children for file in list_visible_files(child)]
