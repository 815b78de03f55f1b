"""MuJoCo's HalfCheetah through envpool: 17 state values and 6 torques."""

import gymnasium as gym
import numpy as np

from benchmarks.type_aliases import EnvPool, Info, ResetResult, StepResult


def make_pool(n_envs: int, seed: int) -> EnvPool:
    """Return `n_envs` HalfCheetah environments."""
    import envpool  # Imported lazily because it requires Qt.

    return envpool.make_gymnasium("HalfCheetah-v4", num_envs=n_envs, num_threads=1, seed=seed)


class HalfCheetah(gym.Env):
    """Episodes of 1,000 steps, rewarded for forward velocity minus a control cost."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (17,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (6,))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> ResetResult:
        super().reset(seed=seed)
        self._pool = make_pool(1, int(self.np_random.integers(2**31)))
        return self._pool.reset()[0][0], {}

    def step(self, action: np.ndarray) -> StepResult:
        obs, reward, terminated, truncated, _ = self._pool.step(np.array([action], float))
        return obs[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), {}
