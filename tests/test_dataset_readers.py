"""Hugging Face and Minari datasets, as their different releases write them."""

import io
import json

import datasets
import h5py
import numpy as np
import pytest
from gymnasium import spaces
from imitation.data import huggingface_utils, serialize, types
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from PIL import Image

from scil_imitation import Demonstrations, load_demonstrations


def make_dataset(observations, feature=None):
    rows = {"obs": [observations], "acts": [[0, 1]], "infos": [["{}"] * 2], "terminal": [True]}
    features = datasets.Dataset.from_dict(rows | {"obs": [[0]]}).features
    features["obs"] = feature or datasets.Sequence(datasets.Value("int64"))
    return datasets.Dataset.from_dict(rows, features)


def test_dataset_dict_with_several_splits_is_rejected(tmp_path):
    splits = {"train": make_dataset([1, 2, 3]), "test": make_dataset([4, 5, 6])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "both")
    for path in (tmp_path / "both", tmp_path):
        with pytest.raises(ValueError, match=r"splits \['train', 'test'\]"):
            load_demonstrations(path)
    assert load_demonstrations(tmp_path / "both/test").observations([0, 1]).tolist() == [4, 5]
    datasets.DatasetDict(train=splits["train"]).save_to_disk(tmp_path / "one")
    assert load_demonstrations(tmp_path / "one").observations([0, 1]).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("shape", "feature"),
    [
        ((3, 4), datasets.Array2D((3, 4), "float32")),
        ((3, 4), datasets.Array2D((None, 4), "float32")),
        ((3, 2, 4), datasets.Sequence(datasets.Array2D((2, 4), "float32"))),
        ((3, 16, 16, 3), datasets.Array4D((None, 16, 16, 3), "uint8")),
    ],
)
def test_array_columns_are_loaded(shape, feature, tmp_path):
    expected = np.random.default_rng(0).integers(256, size=(2, *shape))
    episodes = [make_dataset(observations.tolist(), feature) for observations in expected]
    datasets.concatenate_datasets(episodes).save_to_disk(tmp_path)
    for loaded in (load_demonstrations(tmp_path), Demonstrations(serialize.load(tmp_path))):
        np.testing.assert_array_equal([trajectory.obs for trajectory in loaded], expected)


def make_frames(shape):
    return np.random.default_rng(0).integers(256, size=(4, *shape), dtype=np.uint8)


def write_minari(directory, frames, data_format="hdf5", jpeg_encoding=False):
    """Write one episode, without the `jpeg_encoding` metadata that Minari 0.5.4 added."""
    storage = MinariStorage.new(
        directory / "data",
        spaces.Box(0, 255, frames.shape[1:], np.uint8),
        spaces.Discrete(3),
        data_format=data_format,
        jpeg_encoding=jpeg_encoding,
    )
    flags = {"terminations": [False, False, True], "truncations": [False] * 3}
    episode = EpisodeBuffer(observations=frames, actions=[0, 1, 2], rewards=[0] * 3, **flags)
    storage.update_episodes([episode])
    metadata = MinariStorage.read_raw_metadata(directory / "data")
    del metadata["jpeg_encoding"]
    (directory / "data/metadata.json").write_text(json.dumps(metadata))
    return storage


def write_minari_jpegs(directory, frames):
    """Encode frames of any size, as Minari 0.5.3 does in HDF5, and return them decoded."""
    write_minari(directory, frames)
    buffers = [io.BytesIO() for _ in frames]
    for frame, buffer in zip(frames, buffers, strict=True):
        Image.fromarray(frame).save(buffer, "JPEG")
    rows = [np.frombuffer(buffer.getvalue(), np.uint8) for buffer in buffers]
    dtype = h5py.vlen_dtype(np.uint8) if len(set(map(len, rows))) > 1 else None
    with h5py.File(directory / "data/main_data.hdf5", "a") as file:
        del file["episode_0/observations"]
        file.create_dataset("episode_0/observations", data=rows, dtype=dtype)
    return np.stack([Image.open(buffer) for buffer in buffers])


def load_frames(directory):
    (trajectory,) = load_demonstrations(directory)
    assert trajectory.acts.tolist() == [0, 1, 2]
    return trajectory.obs


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_raw_frames_from_minari_0_5_2_are_loaded(data_format, tmp_path):
    frames = make_frames((64, 64, 3))
    write_minari(tmp_path, frames, data_format)
    np.testing.assert_array_equal(load_frames(tmp_path), frames)


@pytest.mark.parametrize("shape", [(16, 16, 3), (16, 20)])
@pytest.mark.parametrize("is_static", [False, True], ids=["variable length", "fixed length"])
def test_small_jpeg_frames_from_minari_0_5_3_are_decoded(shape, is_static, tmp_path):
    frames = make_frames(shape)
    expected = write_minari_jpegs(tmp_path, frames[[0] * 4] if is_static else frames)
    np.testing.assert_allclose(load_frames(tmp_path).astype(int), expected, atol=1)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_large_jpeg_frames_match_minari_decoder(data_format, tmp_path):
    storage = write_minari(tmp_path, make_frames((64, 48, 3)), data_format, jpeg_encoding=True)
    (expected,) = storage.get_episodes([0])
    np.testing.assert_allclose(load_frames(tmp_path).astype(int), expected["observations"], atol=1)


@pytest.mark.parametrize("shape", [(128,), (7, 7, 3)], ids=["RAM", "MiniGrid"])
def test_jpeg_encoded_non_images_are_rejected(shape, tmp_path):
    write_minari_jpegs(tmp_path, make_frames(shape))
    with pytest.raises(ValueError, match="as JPEG"):
        load_demonstrations(tmp_path)


def test_directory_search_requires_single_minari_dataset(tmp_path):
    for name in ("expert", "random"):
        (tmp_path / name).mkdir()
    frames = make_frames((4,))
    write_minari(tmp_path / "expert", frames)
    np.testing.assert_array_equal(load_frames(tmp_path), frames)
    write_minari(tmp_path / "random", frames)
    with pytest.raises(ValueError, match=r"expert.*random"):
        load_demonstrations(tmp_path)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_observation_keys_select_nested_parts(data_format, tmp_path):
    box = spaces.Box(-9, 9, (2,))
    space = spaces.Dict(
        mission=spaces.Text(9), state=spaces.Dict(arm=spaces.Tuple([box, box]), gear=box)
    )
    first, second, gear = np.arange(18, dtype=np.float32).reshape(3, 3, 2) / 2
    observations = {"mission": ["go"] * 3, "state": {"arm": (first, second), "gear": gear}}
    flags = {"terminations": [False, True], "truncations": [False] * 2}
    storage = MinariStorage.new(
        tmp_path / "data", space, spaces.Discrete(5), data_format=data_format
    )
    storage.update_episodes(
        [EpisodeBuffer(observations=observations, actions=[0, 1], rewards=[0, 0], **flags)]
    )
    for options in ({}, {"observation_keys": ["mission"]}):
        with pytest.raises(ValueError, match=r"observation_keys.*state/arm/1"):
            load_demonstrations(tmp_path, **options)
    loaded = load_demonstrations(tmp_path, observation_keys=["state/arm"])
    assert loaded.observation_space == spaces.Dict({"state/arm/0": box, "state/arm/1": box})
    assert loaded.action_space == spaces.Discrete(5)
    np.testing.assert_array_equal(loaded.observations([0, 1])["state/arm/1"], second[:2])
    (trajectory,) = load_demonstrations(tmp_path, observation_keys="state/gear")
    np.testing.assert_array_equal(trajectory.obs, gear)


def test_parquet_shards_match_trajectories(tmp_path):
    expected = [
        types.Trajectory(
            make_frames((16, 16, 3))[: length + 1], np.arange(length), None, length == 2
        )
        for length in (2, 3, 1)
    ]
    for index, shard in enumerate([expected[:2], expected[2:]]):
        dataset = huggingface_utils.trajectories_to_dataset(shard)
        dataset.to_parquet(tmp_path / f"train-0000{index}-of-00002.parquet")
    datasets.Dataset.from_dict({"score": [1]}).to_parquet(tmp_path / "scores.parquet")
    assert list(load_demonstrations(tmp_path)) == expected
    with pytest.raises(ValueError, match=r"columns \['score'\]"):
        load_demonstrations(tmp_path / "scores.parquet")
    (tmp_path / "test-00000-of-00001.parquet").write_bytes(b"truncated")
    with pytest.raises(ValueError, match="splits"):
        load_demonstrations(tmp_path)
    with pytest.raises(ValueError, match="damaged"):
        load_demonstrations(tmp_path / "test-00000-of-00001.parquet")


def test_godot_episodes_are_loaded(tmp_path):
    episodes = [
        [[[0, 1], [0.5, 2], [1, 3]], [[-1, 0], [1, 1]]],
        [[[7, 7]], []],
        [[[4, 5], [6, 7]], [[0, 1]]],
    ]
    (tmp_path / "demo.json").write_text(json.dumps(episodes, indent=1))
    (tmp_path / "settings.json").write_text("{}")
    loaded = load_demonstrations(tmp_path)
    assert [[item.obs.tolist(), item.acts.tolist()] for item in loaded] == episodes[::2]
    assert loaded.terminals.all()
    assert loaded.action_space == spaces.Box(-1, 1, (2,))
    for content in ([[[[0], [1]], [[0], [1]]]], {"obs": []}, [[[[0], [1, 2]], [[0]]]]):
        (tmp_path / "demo.json").write_text(json.dumps(content))
        with pytest.raises(ValueError, match=r"demo\.json"):
            load_demonstrations(tmp_path / "demo.json")
