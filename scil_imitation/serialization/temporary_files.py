"""Temporary directories that a later writer removes if their process was killed.

A writer keeps a file in its directory locked. The operating system releases the lock when the
process ends, so a directory whose lock can be acquired has no writer.
"""

import contextlib
import glob
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_LOCK_NAME = ".writer-lock"


@contextlib.contextmanager
def create_locked_directory(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield a new directory in `parent`, after removing those with `prefix` that have no writer."""
    for directory in parent.glob(f"{glob.escape(prefix)}*"):
        with contextlib.suppress(OSError):
            _remove_if_abandoned(directory)
    lock_file = None
    while lock_file is None:
        directory = Path(tempfile.mkdtemp(dir=parent, prefix=prefix))
        lock_file = _acquire_lock(directory)
    try:
        with lock_file:
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _acquire_lock(directory: Path) -> BinaryIO | None:
    """Return the locked file, or None if another process removed the directory before the lock."""
    lock_path = directory / _LOCK_NAME
    try:
        lock_file = lock_path.open("xb")
    except FileNotFoundError:
        return None
    if sys.platform != "win32":
        # On a file system without locks, `_remove_if_abandoned` fails too, and removes nothing.
        with contextlib.suppress(OSError):
            fcntl.flock(lock_file, fcntl.LOCK_EX)
    if lock_path.exists():
        return lock_file
    lock_file.close()
    return None


def _remove_if_abandoned(directory: Path) -> None:
    """Remove the directory, or raise OSError if it has a writer."""
    names = [child.name for child in directory.iterdir()]
    if not names:
        directory.rmdir()
    elif _LOCK_NAME not in names:
        shutil.rmtree(directory)
    elif sys.platform == "win32":
        # Windows refuses to delete a file that is open.
        (directory / _LOCK_NAME).unlink()
        shutil.rmtree(directory)
    else:
        with (directory / _LOCK_NAME).open("rb+") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(directory)
