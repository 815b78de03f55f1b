"""The demo's environment: `defend_the_center` with five actions and a scripted policy."""

from collections.abc import Sequence

import gymnasium as gym
import numpy as np
from imitation.data.types import TrajectoryWithRew

from benchmarks.environments.doom import DoomEnv

# Action name to (clockwise turn in degrees per tic, attack button).
ACTIONS = {
    "hard left": (-4.0, 0),
    "left": (-1.0, 0),
    "fire": (0.0, 1),
    "right": (1.0, 0),
    "hard right": (4.0, 0),
}

_HARD_LEFT, _LEFT, _FIRE, _RIGHT, _HARD_RIGHT = range(len(ACTIONS))
# In pixels from the screen center. A hard turn overshoots targets at smaller offsets.
_MIN_HARD_TURN_OFFSET = 18
_AIM_TOLERANCE = 3


class DefendTheCenter(DoomEnv):
    """Turn and shoot at approaching monsters. The reward is 1 per kill and -1 for dying."""

    action_space = gym.spaces.Discrete(len(ACTIONS))

    def __init__(self) -> None:
        super().__init__("defend_the_center", ["TURN_LEFT_RIGHT_DELTA", "ATTACK"])

    def compute_scripted_action(self) -> int:
        """Return the action that aims at, or fires on, the tallest visible monster."""
        target, offset = self._find_tallest_object()
        if target is None:
            return _HARD_RIGHT
        if abs(offset) <= max(_AIM_TOLERANCE, target.width / 3):
            return _FIRE
        if abs(offset) > _MIN_HARD_TURN_OFFSET:
            return _HARD_RIGHT if offset > 0 else _HARD_LEFT
        return _RIGHT if offset > 0 else _LEFT

    def _get_button_values(self, action: int | np.ndarray) -> Sequence[float]:
        return list(ACTIONS.values())[int(action)]


def record_episodes(env: DefendTheCenter, n_episodes: int, seed: int) -> list[TrajectoryWithRew]:
    """Return complete episodes of the scripted policy. `seed` applies to the first reset."""
    trajectories = []
    for index in range(n_episodes):
        observations = [env.reset(seed=seed if index == 0 else None)[0]]
        actions = []
        rewards = []
        terminated = truncated = False
        while not (terminated or truncated):
            actions.append(env.compute_scripted_action())
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            observations.append(observation)
            rewards.append(reward)
        trajectories.append(
            TrajectoryWithRew(
                np.stack(observations), np.array(actions), None, terminated, np.array(rewards)
            )
        )
    return trajectories
