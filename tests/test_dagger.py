"""`SCILDAgger` on frame stacks, and its parity with imitation's trainer."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from imitation.algorithms import dagger
from imitation.policies.base import NonTrainablePolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from scil_imitation import Demonstrations, SCILDAgger
from scil_imitation.data import memory_map
from scil_imitation.data.readers import rollouts
from tests.helpers import assert_same_trajectories, make_trainer

EPISODE_LENGTH = 16
IMAGE_SIZE = 16


class IncreasingBrightnessEnv(gym.Env):
    observation_space = spaces.Box(0, 255, (1, IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    action_space = spaces.Box(-1000, 1000, (1,))
    _episode_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=0 if self._episode_count == 0 else None)
        self._step_count = 0
        self._episode_count += 1
        return self._sample_frame(), {}

    def step(self, action):
        self._step_count += 1
        return self._sample_frame(), 0.0, self._step_count == EPISODE_LENGTH, False, {}

    def _sample_frame(self):
        return self.np_random.integers(
            5 * self._episode_count, size=(1, IMAGE_SIZE, IMAGE_SIZE), dtype=np.uint8
        )


class MeanBrightnessExpert(NonTrainablePolicy):
    def _choose_action(self, obs):
        return np.array([obs[-1].mean()], np.float32)


def make_dagger(scratch_dir, cls=SCILDAgger):
    venv = VecFrameStack(DummyVecEnv([IncreasingBrightnessEnv]), 4, "first")
    bc_trainer = make_trainer(venv.observation_space, venv.action_space, demonstrations=None)
    return cls(
        venv=venv,
        scratch_dir=scratch_dir,
        expert_policy=MeanBrightnessExpert(venv.observation_space, venv.action_space),
        bc_trainer=bc_trainer,
        rng=np.random.default_rng(0),
        custom_logger=bc_trainer.logger,
    )


def train_round(trainer):
    trainer.train(
        1,
        rollout_round_min_episodes=1,
        rollout_round_min_timesteps=1,
        bc_train_kwargs={"n_batches": 1, "log_rollouts_venv": None, "progress_bar": False},
    )
    return trainer.bc_trainer._data.train.demonstrations


def test_rounds_preserve_bins_and_read_and_store_each_frame_once(tmp_path, monkeypatch):
    read_paths = []
    read_episodes = rollouts.read_episodes

    def record_and_read_episodes(paths):
        read_paths.extend(paths)
        return read_episodes(paths)

    monkeypatch.setattr(rollouts, "read_episodes", record_and_read_episodes)
    # The frames exceed this limit after 10 rounds, and are then memory-mapped.
    monkeypatch.setattr(memory_map, "MAX_IN_MEMORY_BYTES", 10 * EPISODE_LENGTH * IMAGE_SIZE**2)
    trainer = make_dagger(tmp_path)
    probe_actions = np.linspace(0, 100, 500)[:, None]
    first_demonstrations = train_round(trainer)
    first_episode = list(first_demonstrations)
    first_bins = trainer.bc_trainer.supcon.discretizer(probe_actions)
    for _ in range(19):
        demonstrations = train_round(trainer)
    assert len(first_bins.unique()) > 1
    assert th.equal(trainer.bc_trainer.supcon.discretizer(probe_actions), first_bins)
    assert len(read_paths) == len(set(read_paths)) == 20
    # The extra frame is the zero frame that pads the stacks.
    assert demonstrations.columns[""].pool.nbytes == (20 * (EPISODE_LENGTH + 1) + 1) * IMAGE_SIZE**2
    assert not trainer._all_demos
    assert_same_trajectories(first_demonstrations, first_episode)
    assert_same_trajectories(demonstrations, Demonstrations(read_episodes(read_paths)))


def test_training_matches_simple_dagger_trainer(tmp_path):
    def train_three_rounds(cls):
        th.manual_seed(0)
        trainer = make_dagger(tmp_path / cls.__name__, cls)
        for _ in range(3):
            demonstrations = train_round(trainer)
        return demonstrations, trainer.policy.state_dict()

    expected_demonstrations, expected_weights = train_three_rounds(dagger.SimpleDAggerTrainer)
    actual_demonstrations, actual_weights = train_three_rounds(SCILDAgger)
    assert_same_trajectories(actual_demonstrations, expected_demonstrations)
    th.testing.assert_close(actual_weights, expected_weights)


def test_unpickled_trainer_continues_with_all_rounds(tmp_path):
    trainer = make_dagger(tmp_path)
    train_round(trainer)
    restored = th.load(trainer.save_trainer()[0], weights_only=False)
    restored.venv = trainer.venv
    restored.logger = trainer.logger
    assert len(train_round(restored)) == 2 * EPISODE_LENGTH


def test_extend_and_update_rejects_a_round_without_demonstrations(tmp_path):
    with pytest.raises(dagger.NeedsDemosException, match="collect round 0"):
        make_dagger(tmp_path).extend_and_update()
