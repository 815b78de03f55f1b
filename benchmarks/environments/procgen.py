"""Procgen's easy mode through envpool, with an explicit level for each episode."""

import itertools
from collections.abc import Sequence
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor

from benchmarks.type_aliases import Info, ResetResult, StepResult

_MOVES = [f"{x}{y}" or "NOOP" for x in ("LEFT", "", "RIGHT") for y in ("DOWN", "", "UP")]
ACTION_MEANINGS = (*_MOVES, *"DAWSQE")
# Maps each action to the simplest action with the same effect in that game.
CANONICAL_ACTIONS = {
    "coinrun": (0, 1, 2, 3, 4, 5, 6, 7, 8, 4, 4, 4, 4, 4, 4),
    "fruitbot": (1, 1, 1, 4, 4, 4, 7, 7, 7, 9, 4, 4, 4, 4, 4),
    "jumper": (1, 1, 2, 4, 4, 5, 7, 7, 8, 4, 4, 4, 4, 4, 4),
}


class ProcgenEnv(gym.Env):
    """Cycles through `levels`, one per episode."""

    observation_space = gym.spaces.Box(0, 255, (3, 64, 64), np.uint8)
    action_space = gym.spaces.Discrete(15)

    def __init__(self, game: str, levels: Sequence[int]) -> None:
        self._name = f"{game.title()}Easy-v0"
        self._levels = itertools.cycle(levels)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> ResetResult:
        import envpool  # Imported lazily because it requires Qt.

        # envpool samples levels at random, so each episode uses a new single-level pool.
        self._pool = envpool.make_gymnasium(
            self._name, num_envs=1, num_threads=1, start_level=next(self._levels), num_levels=1
        )
        return self._pool.reset()[0][0], {}

    def step(self, action: int) -> StepResult:
        obs, reward, terminated, truncated, _ = self._pool.step(np.array([action]))
        return obs[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), {}


def make_env(game: str, levels: Sequence[int], n_envs: int) -> VecEnv:
    """Partition `levels` to match the episode quotas of `run_episodes`, so each runs once."""
    partitions = [levels[::-1][start::n_envs] for start in range(min(n_envs, len(levels)))][::-1]
    return VecMonitor(DummyVecEnv([partial(ProcgenEnv, game, subset) for subset in partitions]))
