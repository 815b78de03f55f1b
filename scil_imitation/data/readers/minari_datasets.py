"""Reader for the on-disk formats of Minari datasets.

Minari's storage classes infer from the space whether frames are JPEG-encoded, with rules that
differ between its releases. This reader detects the encoding from the stored values.
"""

import importlib.util
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import cv2
import numpy as np
import pyarrow as pa
from gymnasium import spaces

from scil_imitation.data.builder import DemonstrationsBuilder
from scil_imitation.data.episodes import lists_to_array, make_episode
from scil_imitation.data.metadata import Metadata
from scil_imitation.data.readers.directories import list_visible_files
from scil_imitation.space_utils import images
from scil_imitation.space_utils.action_arrays import as_actions
from scil_imitation.space_utils.action_layout import get_subspaces
from scil_imitation.space_utils.spaces import ARRAY_SPACES, ROOT_KEY, split_by_key

_METADATA_FILE = "metadata.json"
_HDF5_FILE = "main_data.hdf5"
_COLUMNS = ("observations", "actions", "terminations")

_KeyPath: TypeAlias = tuple[object, ...]
_StoredValues: TypeAlias = np.ndarray | dict[str, "_StoredValues"]
_DecodedValues: TypeAlias = np.ndarray | dict[str, "_DecodedValues"] | tuple["_DecodedValues", ...]


class _StoredEpisode(NamedTuple):
    observations: _StoredValues
    actions: _StoredValues
    is_terminal: bool


def find_datasets(path: Path) -> list[Path]:
    """Return the data directory of the dataset at or below `path`, if there is one.

    Raises:
        ValueError: If there are several datasets below `path`.
    """
    for directory in (path / "data", path):
        if directory.name == "data" and (directory / _METADATA_FILE).is_file():
            return [directory]
    candidates = [
        file.parent for file in list_visible_files(path) if file.match(f"data/{_METADATA_FILE}")
    ]
    directories = [
        directory
        for directory in candidates
        if (directory / _HDF5_FILE).is_file() or (directory / "0" / _METADATA_FILE).is_file()
    ]
    if len(directories) > 1:
        names = [str(directory.parent) for directory in directories]
        raise ValueError(
            f"{path} contains the Minari datasets {names}: pass one, or a list of them."
        )
    return directories


def collect_episodes(
    directory: Path,
    builder: DemonstrationsBuilder,
    observation_keys: str | Sequence[str] | None = None,
) -> None:
    """Add the episodes in a dataset's data directory to `builder`.

    Args:
        directory: A result of `find_datasets`.
        builder: Receives the episodes.
        observation_keys: The parts of the observation to keep, with "/" between nested keys or
            tuple indices. A list gives a Dict, and a string that names one array gives that array.

    Raises:
        ImportError: If Minari is not installed.
        ValueError: If the spaces are missing or unsupported, or a JPEG frame is invalid.
    """
    if importlib.util.find_spec("minari") is None:
        raise ImportError(f"{directory} is a Minari dataset: pip install 'scil_imitation[minari]'.")
    from minari.serialization import deserialize_space

    metadata = json.loads((directory / _METADATA_FILE).read_bytes())
    # Inferring the spaces would execute the environment code that the dataset names.
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise ValueError(f"{directory} does not state its spaces: save it with a newer Minari.")
    observation_space = deserialize_space(metadata["observation_space"])
    action_space = deserialize_space(metadata["action_space"])
    paths = _select_observation_parts(observation_space, observation_keys, directory)
    parts = {key: _get_subspace(observation_space, path) for key, path in paths.items()}
    selected_space = parts[ROOT_KEY] if ROOT_KEY in parts else spaces.Dict(parts)
    builder.add_metadata(
        Metadata(default_action_space=action_space, default_observation_space=selected_space)
    )
    if metadata["data_format"] == "hdf5":
        episodes = _read_hdf5(directory, metadata["total_episodes"])
    else:
        episodes = _read_arrow(directory, metadata["total_episodes"], metadata["data_format"])
    for episode in episodes:
        observations = {
            key: _decode_values(_get_stored_part(episode.observations, path), parts[key], directory)
            for key, path in paths.items()
        }
        actions = as_actions(_decode_values(episode.actions, action_space, directory))
        builder.add_episode(make_episode(observations, actions, episode.is_terminal))


def _list_leaf_paths(space: spaces.Space) -> list[_KeyPath]:
    """Return the keys or indices that lead to each space without subspaces."""
    subspaces = get_subspaces(space)
    paths = [(key, *path) for key, part in subspaces.items() for path in _list_leaf_paths(part)]
    return paths or [()]


def _get_subspace(space: spaces.Space, path: _KeyPath) -> spaces.Space:
    return _get_subspace(get_subspaces(space)[path[0]], path[1:]) if path else space


def _get_stored_part(values: _StoredValues, path: _KeyPath) -> _StoredValues:
    if not path or not isinstance(values, dict):
        return values
    # HDF5 datasets name the parts of a Tuple with a prefix, and Arrow datasets without.
    name = str(path[0]) if str(path[0]) in values else f"_index_{path[0]}"
    return _get_stored_part(values[name], path[1:])


def _select_observation_parts(
    space: spaces.Space, keys: str | Sequence[str] | None, directory: Path
) -> dict[str, _KeyPath]:
    """Return the path of each array to load, by its key in the result, or raise ValueError."""
    all_paths = {"/".join(map(str, path)): path for path in _list_leaf_paths(space)}
    paths = {
        name: path
        for name, path in all_paths.items()
        if isinstance(_get_subspace(space, path), ARRAY_SPACES)
    }
    if keys is None:
        if all(isinstance(part, ARRAY_SPACES) for part in split_by_key(space).values()):
            return paths
        raise ValueError(
            f"{directory} has the observation space {space}, which is not supported whole: pass "
            f"observation_keys, chosen from {list(paths)}."
        )
    if isinstance(keys, str) and keys in paths:
        return {ROOT_KEY: paths[keys]}
    selected_paths: dict[str, _KeyPath] = {}
    for key in [keys] if isinstance(keys, str) else keys or [""]:
        names = [name for name in paths if f"{name}/".startswith(f"{key}/")]
        if not names:
            raise ValueError(
                f"observation_keys={keys!r} is not valid for {directory}: choose from its numeric "
                f"parts, {list(paths)}."
            )
        selected_paths |= {name: paths[name] for name in names}
    return selected_paths


def _read_hdf5(directory: Path, episode_count: int) -> Iterator[_StoredEpisode]:
    import h5py

    def read_node(node: h5py.Group | h5py.Dataset) -> _StoredValues:
        if isinstance(node, h5py.Group):
            return {name: read_node(child) for name, child in node.items()}
        return node[()]

    with h5py.File(directory / _HDF5_FILE, "r") as file:
        for index in range(episode_count):
            group = file[f"episode_{index}"]
            yield _StoredEpisode(
                observations=read_node(group["observations"]),
                actions=read_node(group["actions"]),
                is_terminal=bool(group["terminations"][-1]),
            )


def _read_arrow(directory: Path, episode_count: int, data_format: str) -> Iterator[_StoredEpisode]:
    """Yield the episodes of a dataset whose `data_format` is "arrow" or "parquet"."""
    import pyarrow.dataset

    def read_array(array: pa.Array) -> _StoredValues:
        if pa.types.is_struct(array.type):
            names = [field.name for field in array.type]
            return dict(zip(names, map(read_array, array.flatten()), strict=True))
        return lists_to_array(array)

    for index in range(episode_count):
        table = pyarrow.dataset.dataset(
            directory / str(index),
            format=data_format,
            ignore_prefixes=["_", ".", _METADATA_FILE],
        ).to_table(columns=list(_COLUMNS))
        # All columns but the observations end with a row of padding.
        terminations = lists_to_array(table["terminations"][:-1].combine_chunks())
        yield _StoredEpisode(
            observations=read_array(table["observations"].combine_chunks()),
            actions=read_array(table["actions"][:-1].combine_chunks()),
            is_terminal=bool(terminations[-1]),
        )


def _decode_values(values: _StoredValues, space: spaces.Space, directory: Path) -> _DecodedValues:
    """Return stored values as a (steps, *shape) array, or a dict or tuple of those."""
    if isinstance(values, dict) and isinstance(space, spaces.Dict):
        return {
            key: _decode_values(values[key], subspace, directory) for key, subspace in space.items()
        }
    if isinstance(values, dict) and isinstance(space, spaces.Tuple):
        values_by_index = {name.removeprefix("_index_"): child for name, child in values.items()}
        return tuple(
            _decode_values(values_by_index[str(index)], subspace, directory)
            for index, subspace in enumerate(space)
        )
    if isinstance(values, dict) or space.shape is None:
        raise ValueError(f"{directory} contains values from {space}, which is not supported.")
    if not _is_jpeg(values, space):
        return values.reshape(len(values), *space.shape)
    if not images.is_image(space.shape, space.dtype):
        raise ValueError(
            f"{directory} contains values from {space} as JPEG, which is lossy, although they "
            "are not images: record the dataset again with Minari 0.5.4 or later."
        )
    return np.stack([_decode_jpeg(row, directory).reshape(space.shape) for row in values])


def _is_jpeg(values: np.ndarray, space: spaces.Space) -> bool:
    # Raw frames can be flat too, but not with a JPEG's start and end markers at once.
    if values.dtype != object and (values.dtype != np.uint8 or values.ndim != 2):
        return False
    first_row = bytes(values[0])
    has_markers = first_row.startswith(b"\xff\xd8\xff") and first_row.endswith(b"\xff\xd9")
    return space.dtype == np.uint8 and has_markers


def _decode_jpeg(encoded: bytes | np.ndarray, directory: Path) -> np.ndarray:
    image = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_UNCHANGED)
    if image is None:
        raise ValueError(f"{directory} contains a damaged JPEG frame: download the dataset again.")
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB) if image.ndim == 3 else image
