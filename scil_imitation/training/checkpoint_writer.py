"""When and where a run writes checkpoints, and what happens if a write fails."""

import warnings
from collections.abc import Callable
from pathlib import Path

from scil_imitation.serialization.temporary_files import create_locked_directory
from scil_imitation.training import distributed
from scil_imitation.type_aliases import PathLike


class CheckpointWriter:
    """Calls `save` on `path`; with no path, does nothing.

    The constructor makes a trial write, so that a path or a trainer that cannot be saved fails
    before the trainer's state or the file at `path` changes.
    """

    def __init__(self, save: Callable[[Path], None], path: PathLike | None) -> None:
        self._save = save
        self._path = None if path is None or distributed.get_rank() > 0 else Path(path)
        if self._path is None:
            return
        if self._path.is_dir():
            raise ValueError(f"checkpoint_path={path} is a directory: pass the path of a file.")
        target = self._path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with create_locked_directory(target.parent, ".save-check-") as directory:
            save(directory / target.name)

    def write_initial(self) -> None:
        """Write a checkpoint, unless that would replace an earlier run's before any update."""
        if self._path is not None and not self._path.is_file():
            self._save(self._path)

    def write_periodic(self) -> None:
        """Write a checkpoint. A failure only warns, as a later write may succeed."""
        if self._path is not None:
            try:
                self._save(self._path)
            except OSError as error:
                message = f"{error}. Training continues, and the last checkpoint is intact."
                warnings.warn(message, stacklevel=1)

    def write_final(self) -> None:
        """Write the last checkpoint, or raise OSError."""
        if self._path is not None:
            try:
                self._save(self._path)
            except OSError as error:
                raise OSError(
                    f"Training finished, but checkpoint_path={self._path} could not be written "
                    f"({error}). Call trainer.save with another path."
                ) from error
