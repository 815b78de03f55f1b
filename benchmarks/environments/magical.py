"""MAGICAL's MoveToRegion and MoveToCorner, with egocentric observations and scripted policies."""

import collections
import collections.abc
import functools
import os
from types import ModuleType

import gymnasium as gym
import numpy as np

from benchmarks.type_aliases import Info, ResetResult, StepResult

TASK_IDS = {"move_to_region": "MoveToRegion", "move_to_corner": "MoveToCorner"}

# An action index is the sum of a movement, a turn and a gripper state.
_FORWARD = 1
_LEFT = 3
_RIGHT = 6
_CLOSE_GRIPPER = 9
_RANDOM_ACTION_PROBABILITY = 0.05
_CORNER = -1 + 1j


@functools.cache
def _import_magical() -> tuple[ModuleType, dict[str, tuple[str, ...]]]:
    """Return the legacy `gym` module, and the test variant IDs of each demonstration variant."""
    os.environ.setdefault("LP_NUM_THREADS", "0")
    # MAGICAL needs pymunk 5.6, which uses this alias. Python 3.10 removed it.
    collections.Sequence = collections.abc.Sequence  # type: ignore[attr-defined]
    import pyglet

    pyglet.options["headless"] = True
    import gym as legacy_gym
    import magical

    magical.register_envs()
    return legacy_gym, magical.benchmarks.DEMO_ENVS_TO_TEST_ENVS_MAP


class MagicalEnv(gym.Env):
    """One variant of a task. The episode's score is the reward of its last step.

    Args:
        name: A key of `TASK_IDS`.
        test_index: The test variant, modulo their count, or None for the demonstration variant.
    """

    observation_space = gym.spaces.Box(0, 255, (12, 96, 96), np.uint8)
    action_space = gym.spaces.Discrete(18)

    def __init__(self, name: str, test_index: int | None) -> None:
        legacy_gym, test_variants = _import_magical()
        self._task_id = TASK_IDS[name]
        variant = f"{self._task_id}-Demo-v0"
        if test_index is not None:
            variant = test_variants[variant][test_index % len(test_variants[variant])]
        self._env = legacy_gym.make(variant.replace("-v0", "-LoResCHW4E-v0"))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> ResetResult:
        super().reset(seed=seed)
        self._env.seed(int(self.np_random.integers(2**31)))
        return self._env.reset(), {}

    def step(self, action: int) -> StepResult:
        obs, _, done, info = self._env.step(int(action))
        return obs, info["eval_score"], done, False, {}

    def close(self) -> None:
        self._env.close()

    def compute_scripted_action(self) -> int:
        """Drive to the goal region, or to the block and, once it is gripped, to the corner."""
        if self.np_random.random() < _RANDOM_ACTION_PROBABILITY:
            return int(self.np_random.integers(_CLOSE_GRIPPER))
        # MAGICAL has no public accessor for the simulator state.
        world = self._env.unwrapped
        robot = world._robot.robot_body
        robot_position = complex(*robot.position)
        heading = 1j * np.exp(1j * robot.angle)

        def to_robot_frame(position: complex) -> complex:
            return (position - robot_position) / heading

        if self._task_id == "MoveToRegion":
            goal = to_robot_frame(complex(*world._MoveToRegionEnv__goal_ref.goal_body.position))
            return _steer_toward(goal) if abs(goal) > 0.2 else 0
        block = to_robot_frame(complex(*world._MoveToCornerEnv__shape_ref.shape_body.position))
        if abs(block) < 0.42 and abs(np.angle(block)) < 0.5:
            return _CLOSE_GRIPPER + _steer_toward(to_robot_frame(_CORNER))
        return _steer_toward(block)


def _steer_toward(goal: complex) -> int:
    """Return the open-gripper action toward `goal`, where +1 is ahead and +1j is to the left."""
    angle = np.angle(goal)
    action = _FORWARD if abs(angle) < 0.5 else 0
    if angle > 0.15:
        action += _LEFT
    elif angle < -0.15:
        action += _RIGHT
    return action
