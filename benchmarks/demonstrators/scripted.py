"""Scripted policies that read simulator state."""

import numpy as np
from imitation.data.rollout import PolicyCallable
from stable_baselines3.common.vec_env import VecEnv

from benchmarks.type_aliases import Observations, Prediction
from scil_imitation.atari import ACTION_MEANINGS

# Space Invaders RAM addresses. Each invader row is a bit mask of columns, lowest row first.
_ROWS = slice(18, 24)
_FLEET_X = 26
_CANNON_X = 28
_BOMBS_Y = slice(81, 83)
_BOMBS_X = slice(83, 85)

_COLUMN_PITCH = 16
_CANNON_RANGE = (35, 117)
_DANGEROUS_HEIGHTS = range(50, 90)


def make_space_invaders_policy(venv: VecEnv) -> PolicyCallable:
    """Return a policy that always fires, dodges bombs and otherwise tracks the lowest invaders."""
    emulators = venv.env_method("get_wrapper_attr", "ale")

    def predict(obs: Observations, *_: object) -> Prediction:
        moves = [_choose_direction(emulator.getRAM().astype(int)) for emulator in emulators]
        return np.array([ACTION_MEANINGS.index(f"{move}FIRE") for move in moves]), None

    return predict


def _choose_direction(ram: np.ndarray) -> str:
    cannon = ram[_CANNON_X]
    for x, y in zip(ram[_BOMBS_X] - 4, ram[_BOMBS_Y], strict=True):
        if y in _DANGEROUS_HEIGHTS and abs(x - cannon) < 9:
            can_dodge_left = x - _CANNON_RANGE[0] > 8
            can_dodge_right = _CANNON_RANGE[1] - x > 8
            return "LEFT" if can_dodge_left and (cannon < x or not can_dodge_right) else "RIGHT"
    lowest = next((row for row in ram[_ROWS] if row), 0)
    columns = [ram[_FLEET_X] + _COLUMN_PITCH * n for n in range(6) if lowest >> n & 1]
    offset = min((x - cannon for x in columns), key=abs, default=0)
    if abs(offset) <= 2:
        return ""
    return "RIGHT" if offset > 0 else "LEFT"


def make_env_script_policy(venv: VecEnv) -> PolicyCallable:
    """Return a policy that calls each environment's `compute_scripted_action`."""
    scripts = venv.env_method("get_wrapper_attr", "compute_scripted_action")
    return lambda obs, state, episode_starts: (np.array([script() for script in scripts]), None)
