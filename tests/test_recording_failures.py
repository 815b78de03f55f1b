"""`RecordDemonstrations` when the disk fills."""

import contextlib
import resource

import gymnasium as gym
import numpy as np
import pytest

from scil_imitation import RecordDemonstrations, load_demonstrations
from scil_imitation.data import memory_map


class CountingEnv(gym.Env):
    """Sets every pixel to its step count, and terminates at 5."""

    observation_space = gym.spaces.Box(0, 255, (128, 128), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.zeros((128, 128), np.uint8), {}

    def step(self, action):
        self.step_count += 1
        return np.full((128, 128), self.step_count, np.uint8), 0, self.step_count == 5, False, {}


@contextlib.contextmanager
def limit_file_size(byte_count):
    """Make writes fail in the operating system, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def run_steps(env, count):
    for _ in range(count):
        env.step(1)


def load_episodes(directory):
    return [
        (episode.obs[:, 0, 0].tolist(), episode.terminal)
        for episode in load_demonstrations(directory)
    ]


@pytest.mark.parametrize("retry", ["close", "reset"])
@pytest.mark.parametrize("step_count", [3, 5], ids=["unfinished", "finished"])
def test_failed_save_is_retried(step_count, retry, tmp_path):
    env = RecordDemonstrations(CountingEnv(), tmp_path)
    env.reset()
    with limit_file_size(1000):
        with pytest.raises(OSError):
            run_steps(env, step_count)
            env.reset()
        with contextlib.suppress(OSError):
            env.close()
    getattr(env, retry)()
    env.close()
    assert load_episodes(tmp_path) == [(list(range(step_count + 1)), step_count == 5)]


@pytest.mark.parametrize("frames_in_memory", [1, 3])
def test_full_temporary_directory_preserves_earlier_steps(frames_in_memory, tmp_path, monkeypatch):
    monkeypatch.setattr(memory_map, "MAX_IN_MEMORY_BYTES", frames_in_memory * 128 * 128)
    env = RecordDemonstrations(CountingEnv(), tmp_path)
    env.reset()
    with limit_file_size(3 * 128 * 128 + 100), pytest.raises(OSError):
        run_steps(env, 4)
    env.close()
    assert load_episodes(tmp_path) == [([0, 1, 2], False)]


def test_chdir_does_not_change_output_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = RecordDemonstrations(CountingEnv(), "recordings")
    monkeypatch.chdir(tmp_path / "recordings")
    env.reset()
    run_steps(env, 5)
    assert len(list(tmp_path.glob("recordings/*.safetensors"))) == 1
