"""Reader for imitation's rollouts (dataset directories or `.npz`) and for plain `.npz` files."""

import itertools
import json
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from scil_imitation.data import episodes
from scil_imitation.data.builder import DemonstrationsBuilder

_ROLLOUT_FIELDS = ["obs", "acts", "indices", "terminal"]
_PLAIN_FIELDS = {
    "observations": ("observations", "obs", "state", "states"),
    "actions": ("actions", "acts", "action"),
}
# An `.npz` is loaded into memory in full.
_MAX_NPZ_BYTES = 32 * 2**30


def find_rollouts(path: Path) -> list[Path]:
    """Return the saved rollouts at or below `path`, sorted by name.

    Raises:
        ValueError: If a directory is a DatasetDict with several splits.
    """
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".npz" else []
    if (path / "state.json").is_file():
        return [path]
    index_path = path / "dataset_dict.json"
    if index_path.is_file():
        splits = json.loads(index_path.read_bytes())["splits"]
        if len(splits) > 1:
            raise ValueError(
                f"{path} is a DatasetDict with the splits {splits}: pass one split's directory, "
                f"such as {path / splits[0]}."
            )
    children = sorted(child for child in path.iterdir() if not child.name.startswith("."))
    return [rollout for child in children for rollout in find_rollouts(child)]


def is_unrelated(path: Path) -> bool:
    """Return whether a result of `find_rollouts` is other data, such as SB3's evaluations.npz."""
    if path.is_dir():
        return not (path / "dataset_info.json").is_file()
    try:
        with zipfile.ZipFile(path) as archive:
            names = {Path(name).stem.lower() for name in archive.namelist()}
    except zipfile.BadZipFile:
        return False
    return names.isdisjoint(itertools.chain(*_PLAIN_FIELDS.values()))


def collect_episodes(path: Path, builder: DemonstrationsBuilder) -> None:
    """Add the rollouts to `builder`. Their `infos`, which are pickles, are not loaded."""
    for episode in read_episodes([path]):
        builder.add_episode(episode)


def read_episodes(paths: Sequence[Path]) -> Iterator[episodes.Episode]:
    """Yield the episodes of each dataset directory or `.npz` file in `paths`.

    Raises:
        ValueError: If a file is damaged, too large, lacks a field, or needs a pickle.
    """
    for path in paths:
        yield from _read_dataset_episodes(path) if path.is_dir() else _read_npz_episodes(path)


def _read_dataset_episodes(path: Path) -> Iterator[episodes.Episode]:
    import datasets  # Deferred, because the import is slow.

    dataset = datasets.load_from_disk(str(path))
    _require_fields(path, dataset.column_names, ["obs", "acts", "terminal"])
    return episodes.iterate_dataset_episodes(dataset)


def _read_npz_episodes(path: Path) -> Iterator[episodes.Episode]:
    supported_fields = {*_ROLLOUT_FIELDS, "episode_ends", *itertools.chain(*_PLAIN_FIELDS.values())}
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            names = archive.files
            uncompressed_size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            arrays = {}
            if uncompressed_size <= _MAX_NPZ_BYTES:
                arrays = {
                    name.lower(): archive[name]
                    for name in names
                    if name.lower() in supported_fields
                }
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"{path} is damaged, or contains pickles, which are never loaded: {error}"
        ) from error
    if uncompressed_size > _MAX_NPZ_BYTES:
        raise ValueError(f"{path} unpacks to over {_MAX_NPZ_BYTES // 2**30} GB: split it.")
    if "indices" not in arrays:
        return _split_plain_arrays(path, names, arrays)
    _require_fields(path, names, _ROLLOUT_FIELDS)
    observations = arrays["obs"]
    actions = arrays["acts"]
    splits = arrays["indices"].astype(np.int64)
    terminals = arrays["terminal"]
    if not len(terminals) == len(splits) + 1 == len(observations) - len(actions):
        raise ValueError(
            f"{path} has {len(observations)} observations for {len(actions)} actions in "
            f"{len(splits) + 1} episodes: each episode needs one observation more than actions."
        )
    observation_splits = splits + np.arange(len(splits)) + 1
    return map(
        episodes.make_episode,
        np.split(observations, observation_splits),
        np.split(actions, splits),
        terminals,
    )


def _split_plain_arrays(
    path: Path, names: Sequence[str], arrays: dict[str, np.ndarray]
) -> Iterator[episodes.Episode]:
    observation_names = arrays.keys() & _PLAIN_FIELDS["observations"]
    action_names = arrays.keys() & _PLAIN_FIELDS["actions"]
    if len(observation_names) != 1 or len(action_names) != 1 or "episode_ends" not in arrays:
        raise ValueError(
            f"{path} has the fields {list(names)}: save it with {[*_PLAIN_FIELDS, 'episode_ends']}."
        )
    batch = {"obs": arrays[observation_names.pop()], "acts": arrays[action_names.pop()]}
    observations, actions = episodes.read_batch(batch)
    ends = episodes.validate_episode_ends(arrays["episode_ends"], len(actions))
    terminals = np.zeros(len(ends), bool)
    return episodes.split_episodes(observations, actions, ends, terminals, observations)


def _require_fields(path: Path, fields: Sequence[str], required_fields: Sequence[str]) -> None:
    if not set(required_fields) <= set(fields):
        raise ValueError(
            f"{path} has the fields {list(fields)}, but imitation's rollouts have "
            f"{list(required_fields)}. For custom arrays, use Demonstrations.from_arrays."
        )
