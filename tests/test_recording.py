"""The recording wrapper, Minari, plain `.npz`, and frames that exceed the memory limit."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from scil_imitation import Demonstrations, RecordDemonstrations, load_demonstrations
from scil_imitation.data import device_transfer, memory_map
from scil_imitation.data.readers import rollouts
from tests.helpers import (
    IMAGE_SPACE,
    VECTOR_SPACE,
    assert_same_trajectories,
    assert_same_weights,
    make_random_trajectories,
    make_trained_trainer,
    make_trajectory,
    sample_space,
)
from tests.test_mixed_actions import COMPOSITE_SPACES, GAMEPAD_SPACE, sample_actions
from tests.test_resuming import make_frame_stack_options
from tests.test_spaces import OBSERVATIONS


class InPlaceEnv(gym.Env):
    """Overwrites its observation, and the action passed to `step`, in place."""

    observation_space = spaces.Dict(screen=IMAGE_SPACE, state=VECTOR_SPACE)
    action_space = GAMEPAD_SPACE

    def reset(self, *, seed=None, options=None):
        self._obs = {
            "screen": np.zeros(IMAGE_SPACE.shape, np.uint8),
            "state": np.zeros(4, np.float32),
        }
        return self._obs, {}

    def step(self, action):
        action["stick"][:] = 0
        for part in self._obs.values():
            part += 1
        return self._obs, 0, self._obs["state"][0] == 3, False, {}


def test_wrapper_saves_episodes_on_termination_reset_and_close(tmp_path):
    env = RecordDemonstrations(InPlaceEnv(), tmp_path / "demonstrations")
    actions = sample_actions(GAMEPAD_SPACE, 6)
    sticks = [action["stick"].copy() for action in actions]
    for length in (3, 0, 1, 2):
        env.reset()
        for _ in range(length):
            env.step(actions.pop(0))
    assert len(load_demonstrations(tmp_path / "demonstrations")) == 4
    env.close()
    demonstrations = load_demonstrations(tmp_path / "demonstrations")
    assert demonstrations.episode_ends.tolist() == [3, 4, 6]
    assert demonstrations.terminals.tolist() == [True, False, False]
    np.testing.assert_array_equal(demonstrations.actions["stick"], sticks)
    for key, part in next(iter(demonstrations)).obs.items():
        assert part.reshape(4, -1)[:, 0].tolist() == [0, 1, 2, 3], key
    make_trained_trainer(
        env.observation_space, GAMEPAD_SPACE, demonstrations=demonstrations, n_batches=1
    )
    with pytest.raises(gym.error.ResetNeeded):
        env.step(env.action_space.sample())


def test_load_rejects_recordings_of_different_environments(tmp_path):
    for name in ("CartPole-v1", "MountainCar-v0"):
        with RecordDemonstrations(gym.make(name), tmp_path) as env:
            env.reset()
            env.step(1)
    with pytest.raises(ValueError, match="separate directory"):
        load_demonstrations(tmp_path)


def sample_by_part(space, count, seed):
    if isinstance(space, spaces.Tuple):
        return tuple(sample_space(part, count, seed) for part in space)
    return sample_space(space, count, seed)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize(
    "actions",
    [spaces.Discrete(3), GAMEPAD_SPACE, COMPOSITE_SPACES["tuple"]],
    ids=["discrete", "dict", "tuple"],
)
def test_load_minari_dataset(data_format, actions, tmp_path):
    space = spaces.Dict(screen=IMAGE_SPACE, state=VECTOR_SPACE)
    storage = MinariStorage.new(
        tmp_path / "data", space, actions, data_format=data_format, jpeg_encoding=False
    )
    steps = [(sample_space(space, n + 1, n), sample_by_part(actions, n, n), n) for n in (5, 3)]
    storage.update_episodes(
        EpisodeBuffer(
            observations=obs,
            actions=acts,
            rewards=[0] * n,
            terminations=np.arange(n) == 4,
            truncations=np.arange(n) == 2,
        )
        for obs, acts, n in steps
    )
    demonstrations = load_demonstrations(tmp_path)
    assert demonstrations.terminals.tolist() == [True, False]
    for actual, (obs, acts, _) in zip(demonstrations, steps, strict=True):
        np.testing.assert_equal(dict(actual.obs.items()), obs)
        parts = dict(enumerate(acts)) if isinstance(acts, tuple) else acts
        if isinstance(parts, dict):
            for key, part in parts.items():
                np.testing.assert_equal(actual.acts[str(key)], part)
        else:
            np.testing.assert_equal(actual.acts, acts)
    make_trained_trainer(space, actions, demonstrations=demonstrations, n_batches=1)


def test_load_rejects_minari_dataset_with_only_env_spec(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/metadata.json").write_text(json.dumps({"env_spec": "{}"}))
    with pytest.raises(ValueError, match="does not state its spaces"):
        load_demonstrations(tmp_path)


def test_load_plain_npz(tmp_path, monkeypatch):
    path = tmp_path / "demonstrations.npz"
    obs = sample_space(IMAGE_SPACE, 9)
    acts = np.arange(9)
    np.savez(path, Observations=obs, actions=acts, episode_ends=[4, 9])
    expected = [make_trajectory(obs[[0, 1, 2, 3, 3]], acts[:4], False)]
    expected.append(make_trajectory(obs[[4, 5, 6, 7, 8, 8]], acts[4:], False))
    assert_same_trajectories(load_demonstrations(path), expected)
    np.savez_compressed(path, obs=0 * obs, acts=acts, episode_ends=[4, 8])
    with pytest.raises(ValueError, match="the number of steps, 9"):
        load_demonstrations(path)
    monkeypatch.setattr(rollouts, "_MAX_NPZ_BYTES", 10 * path.stat().st_size)
    with pytest.raises(ValueError, match="unpacks to over"):
        load_demonstrations(path)


def test_frames_over_memory_limit_use_temporary_file(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_map, "MAX_IN_MEMORY_BYTES", 10_000)
    episodes = make_random_trajectories(IMAGE_SPACE)
    demonstrations = Demonstrations(episodes)
    assert isinstance(demonstrations.columns[""].pool, np.memmap)
    assert_same_trajectories(demonstrations, episodes)

    np.save(tmp_path / "frames.npy", episodes[0].obs.transpose(0, 2, 3, 1))
    frames = np.load(tmp_path / "frames.npy", mmap_mode="r")
    Demonstrations.from_arrays(frames, np.zeros(41)).save(tmp_path / "demonstrations")
    assert np.array_equal(
        load_demonstrations(tmp_path / "demonstrations").observations(range(41)), frames
    )


@pytest.mark.parametrize("memory_budget", [0, 2**40], ids=["prefetched", "resident"])
@pytest.mark.parametrize("name", ["stacks", "dict", "float image", "colour stack", "discrete"])
def test_gpu_loading_paths_give_same_weights_as_cpu(name, memory_budget, monkeypatch):
    def train_policy():
        options = (
            make_frame_stack_options() if name == "stacks" else {"observations": OBSERVATIONS[name]}
        )
        return make_trained_trainer(**options, n_batches=6)

    expected = train_policy()
    monkeypatch.setattr(device_transfer, "is_cuda", lambda _: True)
    monkeypatch.setattr(device_transfer, "get_memory_budget", lambda _: memory_budget)
    actual = train_policy()
    assert (actual._data.train._resident is None) == (memory_budget == 0)
    assert_same_weights(expected, actual)
