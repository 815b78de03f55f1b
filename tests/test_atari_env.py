"""`atari.make_env`, checked against SB3's Atari wrappers."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common import atari_wrappers, vec_env

from scil_imitation import atari


@pytest.mark.parametrize("game", ["MsPacman", "SpaceInvaders"])
def test_observations_and_rewards_match_sb3_wrappers(game):
    options = {"frameskip": 1, "full_action_space": True, "max_num_frames_per_episode": 600}
    env = atari_wrappers.NoopResetEnv(gym.make(f"ale_py:ALE/{game}-v5", **options))
    env = atari_wrappers.WarpFrame(atari_wrappers.MaxAndSkipEnv(env))
    reference_venv = vec_env.VecTransposeImage(vec_env.DummyVecEnv([lambda: env]))
    reference_venv.seed(3)
    venv = atari.make_env(game, seed=3, frame_stack=1, max_steps=150)
    np.testing.assert_array_equal(venv.reset(), reference_venv.reset())
    reward_and_done_sums = np.zeros(2)
    for action in np.random.default_rng(0).integers(18, size=(320, 1)):
        step = venv.step(action)[:3]
        np.testing.assert_equal(step, reference_venv.step(action)[:3])
        reward_and_done_sums += np.concatenate(step[1:])
    assert reward_and_done_sums.all()
