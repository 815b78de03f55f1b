"""Fixed-horizon environments that RL can solve on one core, and their scripted experts."""

from collections.abc import Callable

import gymnasium as gym
import numpy as np
from imitation.policies.base import NonTrainablePolicy

from benchmarks.type_aliases import Info, Observations, ResetResult, StepResult

_GRID_SIZE = 9
_CELL_PIXELS = 4
_IMAGE_SIZE = _GRID_SIZE * _CELL_PIXELS
_BALL_COUNT = 4


class Catch(gym.Env):
    """Four balls fall in sequence, and a paddle moves left, stays or moves right."""

    observation_space = gym.spaces.Box(0, 255, (1, _IMAGE_SIZE, _IMAGE_SIZE), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> ResetResult:
        super().reset(seed=seed)
        self._paddle, *self._balls = self.np_random.integers(_GRID_SIZE, size=_BALL_COUNT + 2)
        self._step_count = 0
        return self._render_frame(), {}

    def step(self, action: int) -> StepResult:
        self._paddle = min(max(self._paddle + int(action) - 1, 0), _GRID_SIZE - 1)
        self._step_count += 1
        ball_index, row = divmod(self._step_count, _GRID_SIZE - 1)
        is_caught = row == 0 and self._paddle == self._balls[ball_index - 1]
        return self._render_frame(), float(is_caught), False, ball_index == _BALL_COUNT, {}

    def _render_frame(self) -> np.ndarray:
        ball_index, row = divmod(self._step_count, _GRID_SIZE - 1)
        cells = np.zeros((1, _GRID_SIZE, _GRID_SIZE), np.uint8)
        cells[0, [row, -1], [self._balls[ball_index], self._paddle]] = 255
        return cells.repeat(_CELL_PIXELS, axis=1).repeat(_CELL_PIXELS, axis=2)


def _compute_catch_action(frame: np.ndarray) -> np.ndarray:
    cells = frame[0, ::_CELL_PIXELS, ::_CELL_PIXELS]
    return np.asarray(1 + np.sign(cells[:-1].max(axis=0).argmax() - cells[-1].argmax()))


def _compute_cartpole_action(state: np.ndarray) -> np.ndarray:
    return np.asarray(state @ [0.1, 0.5, 10, 2] > 0, int)


def _compute_pendulum_action(state: np.ndarray) -> np.ndarray:
    """Use energy-based swing-up, and PD control near the upright position."""
    cos, sin, velocity = state
    energy_deficit = 15 * (1 - cos) - velocity**2 / 2
    torque = -10 * sin - 2 * velocity if cos > 0.85 else energy_deficit * velocity
    return np.array([torque], np.float32).clip(-2, 2)


ENV_FACTORIES: dict[str, Callable[[], gym.Env]] = {
    "cartpole": lambda: gym.make("seals:seals/CartPole-v0", max_episode_steps=100),
    "pendulum": lambda: gym.make("Pendulum-v1"),
    "catch": Catch,
    "catch_dagger": Catch,
}
_CONTROLLERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "cartpole": _compute_cartpole_action,
    "pendulum": _compute_pendulum_action,
    "catch": _compute_catch_action,
    "catch_dagger": _compute_catch_action,
}


class ScriptedExpert(NonTrainablePolicy):
    """A policy that depends only on the observation, so that DAgger can query it in any state."""

    def __init__(
        self, task_name: str, observation_space: gym.Space, action_space: gym.Space
    ) -> None:
        super().__init__(observation_space, action_space)
        self._task_name = task_name

    def _choose_action(self, obs: Observations) -> np.ndarray:
        return _CONTROLLERS[self._task_name](np.asarray(obs))
