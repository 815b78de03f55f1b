"""Push-T with state observations (end-effector and block pose), and its human demonstrations."""

from pathlib import Path

import gymnasium as gym
import numpy as np

from benchmarks.type_aliases import Info, ResetResult, StepResult
from scil_imitation import Demonstrations

_MAX_STEPS = 300


def encode_states(states: np.ndarray) -> np.ndarray:
    """Replace the block's angle, which is discontinuous at 2 pi, with its cosine and sine."""
    positions = states[..., :4]
    angle = states[..., 4:]
    return np.concatenate([positions, np.cos(angle), np.sin(angle)], axis=-1).astype(np.float32)


class PushT(gym.Wrapper):
    """Push-T whose episode return is the maximum goal coverage reached."""

    def __init__(self) -> None:
        from gym_pusht.envs import PushTEnv  # An optional dependency.

        super().__init__(gym.wrappers.TimeLimit(PushTEnv(obs_type="state"), _MAX_STEPS))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (6,))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> ResetResult:
        self._max_coverage = 0.0
        return encode_states(self.env.reset(seed=seed, options=options)[0]), {}

    def step(self, action: np.ndarray) -> StepResult:
        state, coverage, terminated, truncated, _ = self.env.step(action)
        reward = max(0.0, float(coverage) - self._max_coverage)
        self._max_coverage += reward
        return encode_states(state), reward, terminated, truncated, {}


def load_human_demonstrations(path: Path) -> Demonstrations:
    """Read an .npz file with the arrays `state`, `action` and `episode_ends`."""
    with np.load(path) as arrays:
        observations = encode_states(arrays["state"])
        return Demonstrations.from_arrays(observations, arrays["action"], arrays["episode_ends"])
