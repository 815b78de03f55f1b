"""ViZDoom scenarios with gamepad actions (one stick, one button) and noisy scripted policies."""

from collections.abc import Sequence

import gymnasium as gym
import numpy as np

from benchmarks.environments.doom import DoomEnv

GamepadAction = dict[str, np.ndarray]

_STICK_NOISE_STD = 0.1
_BUTTON_FLIP_PROBABILITY = 0.02


class _GamepadEnv(DoomEnv[GamepadAction]):
    """A scenario in which the stick's first dimension turns and its second moves."""

    def __init__(self, scenario: str, move: str, button: str, *, depth: bool = False) -> None:
        super().__init__(scenario, ["TURN_LEFT_RIGHT_DELTA", move, button], depth=depth)
        self.action_space = gym.spaces.Dict(
            {"button": gym.spaces.MultiBinary(1), "stick": gym.spaces.Box(-1, 1, (2,))}
        )

    def compute_scripted_action(self) -> GamepadAction:
        """Return the scripted action, with Gaussian stick noise and random button flips."""
        turn, move, press = self._compute_noiseless_action()
        stick = self.np_random.normal(np.clip([turn, move], -1, 1), _STICK_NOISE_STD).clip(-1, 1)
        if self.np_random.random() < _BUTTON_FLIP_PROBABILITY:
            press = not press
        return {"button": np.array([press], np.int8), "stick": stick.astype(np.float32)}

    def _compute_noiseless_action(self) -> tuple[float, float, bool]:
        """Return the turn rate, the movement speed and the button state."""
        raise NotImplementedError

    def _get_button_values(self, action: GamepadAction) -> Sequence[float]:
        # Full deflection gives 6 degrees per tic, and about walking speed.
        return [*(action["stick"] * [6, 20]), *action["button"]]


class Combat(_GamepadEnv):
    """`defend_the_center`: turn, walk and shoot. The reward is 1 per kill and -1 for dying."""

    def __init__(self) -> None:
        super().__init__("defend_the_center", "MOVE_FORWARD_BACKWARD_DELTA", "ATTACK")

    def _compute_noiseless_action(self) -> tuple[float, float, bool]:
        monster, offset = self._find_tallest_object()
        if monster is None:
            return 0.7, 0, False
        # On-screen height is a proxy for proximity.
        retreat = -max(0, monster.height - 30) / 50
        return offset / 40, retreat, abs(offset) <= max(3, monster.width / 3)


class Navigation(_GamepadEnv):
    """`health_gathering_supreme`: turn, strafe and run through a maze to collect medikits.

    The reward is 1 per tic alive and -100 for dying.
    """

    def __init__(self) -> None:
        super().__init__(
            "health_gathering_supreme", "MOVE_LEFT_RIGHT_DELTA", "MOVE_FORWARD", depth=True
        )

    def _compute_noiseless_action(self) -> tuple[float, float, bool]:
        depths = np.asarray(self._state.depth_buffer)[50].astype(float)
        left, ahead, right = (sector.mean() for sector in np.split(depths, [60, 100]))
        wall_repulsion = (right - left) / (right + left + 1)
        medikit, offset = self._find_tallest_object({"CustomMedikit"})
        if medikit is not None:
            return offset / 40, wall_repulsion, abs(offset) < 40
        if ahead < 10:
            return 1, 0, False
        return 0.3 + wall_repulsion, wall_repulsion, True


SCENARIOS = {"defend_the_center": Combat, "health_gathering_supreme": Navigation}
