"""Base class for ViZDoom scenarios with 60x80 RGB observations."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import cv2
import gymnasium as gym
import numpy as np
import vizdoom

from benchmarks.type_aliases import Info, ResetResult, StepResult

ActionT = TypeVar("ActionT")

TICS_PER_STEP = 4
TICS_PER_SECOND = vizdoom.DEFAULT_TICRATE
STEPS_PER_SECOND = TICS_PER_SECOND / TICS_PER_STEP
SCREEN_CENTER_X = 80

_MONSTER_NAMES = {"Demon", "MarineChainsawVzd"}


class DoomEnv(gym.Env[np.ndarray, ActionT]):
    """A ViZDoom scenario. Subclasses define the action space and map it to button values.

    Args:
        scenario: The name of a scenario that ships with ViZDoom.
        buttons: Names of `vizdoom.Button` members, in the order of `_get_button_values`.
        depth: Whether to render the depth buffer for the scripted policy.
    """

    observation_space = gym.spaces.Box(0, 255, (3, 60, 80), np.uint8)
    metadata = {"render_modes": ["rgb_array"], "render_fps": STEPS_PER_SECOND}  # noqa: RUF012
    render_mode = "rgb_array"
    _state: vizdoom.GameState

    def __init__(self, scenario: str, buttons: Sequence[str], *, depth: bool = False) -> None:
        game = vizdoom.DoomGame()
        game.load_config(str(Path(vizdoom.scenarios_path, f"{scenario}.cfg")))
        game.set_doom_config_path(os.devnull)
        game.set_window_visible(False)
        game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
        game.set_screen_format(vizdoom.ScreenFormat.RGB24)
        game.set_labels_buffer_enabled(True)
        game.set_depth_buffer_enabled(depth)
        game.set_available_buttons([getattr(vizdoom.Button, name) for name in buttons])
        game.init()
        self._game = game

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> ResetResult:
        super().reset(seed=seed)
        self._game.set_seed(int(self.np_random.integers(2**31)))
        self._game.new_episode()
        return self._read_observation(), {}

    def step(self, action: ActionT) -> StepResult:
        reward = self._game.make_action(self._get_button_values(action), TICS_PER_STEP)
        terminated = self._game.is_player_dead()
        truncated = self._game.is_episode_finished() and not terminated
        return self._read_observation(), reward, terminated, truncated, {}

    # gymnasium declares a TypeVar that no concrete return type satisfies.
    def render(self) -> np.ndarray:  # type: ignore[override]
        return self._state.screen_buffer

    def close(self) -> None:
        self._game.close()

    def _get_button_values(self, action: ActionT) -> Sequence[float]:
        raise NotImplementedError

    def _find_tallest_object(
        self, names: set[str] = _MONSTER_NAMES
    ) -> tuple[vizdoom.Label | None, float]:
        """Return the tallest visible object in `names` and its offset right of center, in pixels.

        This reads the labels buffer, which learned policies do not observe.
        """
        labels = [label for label in self._state.labels or [] if label.object_name in names]
        if not labels:
            return None, 0.0
        tallest = max(labels, key=lambda label: label.height)
        return tallest, tallest.x + tallest.width / 2 - SCREEN_CENTER_X

    def _read_observation(self) -> np.ndarray:
        # ViZDoom has no state after an episode ends, so the last one is reused.
        self._state = self._game.get_state() or self._state
        _, height, width = self.observation_space.shape
        resized = cv2.resize(self.render(), (width, height), interpolation=cv2.INTER_AREA)
        return resized.transpose(2, 0, 1)
