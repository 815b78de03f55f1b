"""The safetensors container of every stored file: tensors, a JSON description and a version."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch as th

from scil_imitation.serialization.temporary_files import create_locked_directory
from scil_imitation.type_aliases import PathLike

_METADATA_KEY = "scil_imitation"
# With its random suffix, a temporary directory's name must fit in 255 bytes of UTF-8.
_MAX_PREFIX_LENGTH = 56


class FileContent(NamedTuple):
    """The decoded JSON description of a file, its tensors by name, and its format version."""

    description: Any
    tensors: dict[str, th.Tensor]
    version: int


def write_file(
    path: PathLike, kind: str, version: int, description: object, tensors: Mapping[str, th.Tensor]
) -> None:
    """Write one safetensors file, atomically.

    Args:
        path: The file.
        kind: The kind of content, such as "policy", which `read_file` checks.
        version: The format version of that kind.
        description: JSON data.
        tensors: Contiguous CPU tensors, by name.

    Raises:
        OSError: If the write fails. `path` then keeps its previous content.
    """
    header = json.dumps({"kind": kind, "version": version, "description": description})
    with write_atomically(path) as temporary_path:
        try:
            safetensors.torch.save_file(dict(tensors), temporary_path, {_METADATA_KEY: header})
        except safetensors.SafetensorError as error:
            raise OSError(f"{path} could not be written: {error}") from error


@contextlib.contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `path` atomically if the block succeeds.

    If `path` is a symbolic link, its target is replaced. Of concurrent writers, the last wins.
    """
    target = Path(os.path.realpath(Path(path).expanduser()))
    _require_regular_file(target, path)
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name[:_MAX_PREFIX_LENGTH]}.temp-"
    with create_locked_directory(target.parent, prefix) as directory:
        # Video writers choose their format from the suffix of `path`.
        temporary_path = directory / Path(path).name
        temporary_path.touch()
        # safetensors sets mode 0600, regardless of the umask and of the replaced file's mode.
        mode = (target if target.exists() else temporary_path).stat().st_mode
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.chmod(mode)
        temporary_path.replace(target)


def _require_regular_file(resolved_path: Path, path: PathLike) -> None:
    if resolved_path.exists() and not resolved_path.is_file():
        file_type = "a directory" if resolved_path.is_dir() else "a device, pipe or socket"
        raise ValueError(f"path={os.fspath(path)!r} is {file_type}: pass the path of a file.")


def read_file(path: PathLike, kind: str, max_version: int) -> FileContent:
    """Return the content of a file from `write_file`, with memory-mapped tensors.

    Raises:
        ValueError: If the file is damaged, is not of `kind`, or is newer than `max_version`.
    """
    resolved_path = Path(path).expanduser()
    _require_regular_file(resolved_path, path)
    # safetensors opens the path twice, for the header and for the tensors. If a writer replaces
    # the file in between, they belong to different files.
    while True:
        identity = _get_file_identity(resolved_path)
        try:
            content = _read_content(resolved_path, kind, max_version)
        except (ValueError, RuntimeError):
            if _get_file_identity(resolved_path) == identity:
                raise
        else:
            if _get_file_identity(resolved_path) == identity:
                return content


def _get_file_identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


def _read_content(path: Path, kind: str, max_version: int) -> FileContent:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            header = json.loads((file.metadata() or {})[_METADATA_KEY])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        file_kind = header["kind"]
        file_version = int(header["version"])
        description = header["description"]
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} is not a scil_imitation {kind} file, or is truncated ({error}). "
            "Pickled files are never loaded, because they can run code."
        ) from error
    if file_kind != kind:
        raise ValueError(f"{path} is a {file_kind} file: pass a {kind} file.")
    check_version(path, file_version, max_version)
    return FileContent(description, tensors, file_version)


def check_version(path: PathLike, version: int, max_version: int) -> None:
    """Raise ValueError if `version`, a format version in the file `path`, exceeds `max_version`."""
    if version > max_version:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to {max_version}: "
            "upgrade scil_imitation."
        )


@contextlib.contextmanager
def report_malformed_content(source: PathLike) -> Iterator[None]:
    """Turn the errors that a missing or mistyped field causes into a ValueError about `source`."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"{source} has a missing or invalid field ({error!r}): use an undamaged copy."
        ) from error
