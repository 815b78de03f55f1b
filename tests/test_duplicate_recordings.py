"""Each recorded episode loads once, however many paths refer to it."""

import shutil

import av
import gymnasium as gym
import numpy as np
import pytest
import safetensors.numpy

from scil_imitation import Demonstrations, RecordDemonstrations, load_demonstrations
from tests.png_archives import write_png_archive


def write_video(directory, name, length):
    with av.open(str(directory / f"{name}.mp4"), "w") as container:
        stream = container.add_stream("h264", 10, width=32, height=32)
        for index in range(length):
            pixels = np.full((32, 32, 3), 20 * index, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    rows = [f"{index / 10},{index % 2}" for index in range(length)]
    (directory / f"{name}.csv").write_text("\n".join(["time,fire", *rows]))


def write_trial(directory, name, length):
    frame_numbers = range(1, length + 3)  # The reader skips a trial's first two frames.
    screens = {
        f"AB_1_{number}.png": np.full((210, 160, 3), (number, 0, 0), np.uint8)
        for number in frame_numbers
    }
    write_png_archive(directory / f"{name}.tar.bz2", screens)
    rows = [f"AB_1_{number},null,0,0,{number % 2}" for number in frame_numbers]
    header = "frame_id,episode_id,score,unclipped_reward,action"
    (directory / f"{name}.txt").write_text("\n".join([header, *rows]))


def make_arrays(*lengths):
    observations = [np.random.default_rng(n).random((n, 4), np.float32) for n in lengths]
    return {
        "observations": np.concatenate(observations),
        "actions": np.zeros(sum(lengths), int),
        "episode_ends": np.cumsum(lengths),
    }


def write_npz(directory, name, *lengths):
    np.savez(directory / f"{name}.npz", **make_arrays(*lengths))


def write_safetensors(directory, name, *lengths):
    Demonstrations.from_arrays(**make_arrays(*lengths)).save(directory / f"{name}.safetensors")


def record_episodes(directory, lengths):
    """Episodes of equal length are identical."""
    with RecordDemonstrations(gym.make("CartPole-v1"), directory) as env:
        for length in lengths:
            env.reset(seed=length)
            for step in range(length):
                env.step(step % 2)


def load_lengths(path, **options):
    return [len(trajectory) for trajectory in load_demonstrations(path, **options)]


@pytest.mark.parametrize(
    "write_recording", [write_video, write_trial, write_npz, write_safetensors]
)
def test_globs_links_and_copies_load_once(write_recording, tmp_path):
    write_recording(tmp_path, "a", 5)
    write_recording(tmp_path, "b", 7)
    paths = sorted(tmp_path.glob("*"))
    assert load_lengths(paths) == [5, 7]
    assert load_lengths([tmp_path, paths[0], tmp_path]) == [5, 7]
    for path in paths:
        shutil.copy(path, tmp_path / f"copy of {path.name}")
        (tmp_path / f"link to {path.name}").symlink_to(path)
    assert load_lengths(tmp_path) == [5, 7]


@pytest.mark.parametrize(
    "write_recording", [write_video, write_trial, write_npz, write_safetensors]
)
def test_joined_file_and_its_sources_load_once(write_recording, tmp_path):
    write_recording(tmp_path, "a", 5)
    write_recording(tmp_path, "b", 7)
    load_demonstrations(tmp_path).save(tmp_path / "all.safetensors")
    write_recording(tmp_path, "c", 9)
    assert load_lengths(tmp_path) == [5, 7, 9]
    assert load_lengths(sorted(tmp_path.glob("*"))) == [5, 7, 9]


def test_file_of_other_episodes_in_video_directory_is_rejected(tmp_path):
    write_video(tmp_path, "a", 5)
    load_demonstrations(tmp_path, size=(20, 20)).save(tmp_path / "all.safetensors")
    with pytest.raises(ValueError, match=r"all\.safetensors contains other episodes"):
        load_demonstrations(tmp_path)


def test_overlapping_joined_files_load_once(tmp_path):
    write_safetensors(tmp_path, "a", 3, 4, 5)
    write_safetensors(tmp_path, "b", 4, 5, 6)
    assert load_lengths(tmp_path) == [3, 4, 5, 6]


def test_recordings_and_npz_are_joined(tmp_path):
    record_episodes(tmp_path, [3, 4, 5, 6])
    write_npz(tmp_path, "more", 7)
    assert load_lengths(tmp_path) == [3, 4, 5, 6, 7]
    np.savez(tmp_path / "more.npz", obs=np.zeros((2, 9)), acts=[0, 1], episode_ends=[2])
    with pytest.raises(ValueError, match=r"more\.npz, has the shapes"):
        load_demonstrations(tmp_path)


def test_identical_episodes_recorded_separately_are_kept(tmp_path):
    record_episodes(tmp_path / "day 1", [3, 3, 3, 4])
    load_demonstrations(tmp_path).save(tmp_path / "all.safetensors")
    shutil.copytree(tmp_path / "day 1", tmp_path / "backup")
    record_episodes(tmp_path / "day 2", [3])
    assert sorted(load_lengths(tmp_path)) == [3, 3, 3, 3, 4]


def test_files_with_repeated_episodes_are_not_deduplicated(tmp_path):
    write_npz(tmp_path, "a", 3, 3, 4)
    write_npz(tmp_path, "b", 3, 3, 5)
    assert load_lengths(tmp_path) == [3, 3, 4, 3, 3, 5]


@pytest.mark.parametrize("write_recording", [write_video, write_npz])
def test_unrelated_checkpoints_and_logs_are_ignored(write_recording, tmp_path):
    write_recording(tmp_path, "a", 5)
    safetensors.numpy.save_file({"weight": np.zeros(3)}, tmp_path / "policy.safetensors")
    np.savez(tmp_path / "evaluations.npz", results=np.zeros(3))
    assert load_lengths(tmp_path) == [5]
