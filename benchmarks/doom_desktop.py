"""Doom as a desktop game: a 16:9 screen at 60 fps, with keyboard and mouse input."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import vizdoom

FRAME_RATE = 60
FRAME_HEIGHT = 144
FRAME_WIDTH = 256

_DEGREES_PER_MOUSE_COUNT = 0.1
_BUTTON_BY_KEY = {"s": vizdoom.Button.MOVE_BACKWARD, "space": vizdoom.Button.ATTACK}
_MONSTER_NAMES = {"Demon", "MarineChainsawVzd"}
_MAX_FRAME_COUNT = 8 * FRAME_RATE


class DesktopDoom:
    """ViZDoom's `defend_the_center`, with one tic per frame and a time limit of 8 seconds.

    Args:
        step_rate: Calls of `step` per second of game time. It should divide `FRAME_RATE`.
        has_labels: Whether `list_monsters` is available, which makes rendering slower.

    Attributes:
        frame: The current screen: uint8 RGB, of shape (`FRAME_HEIGHT`, `FRAME_WIDTH`, 3).
        score: The number of kills in this episode.
        is_over: Whether the player has died or the time is up.
    """

    frame: np.ndarray
    score: int
    is_over: bool

    def __init__(self, step_rate: float = FRAME_RATE, *, has_labels: bool = False) -> None:
        game = vizdoom.DoomGame()
        game.load_config(str(Path(vizdoom.scenarios_path, "defend_the_center.cfg")))
        game.set_doom_config_path(os.devnull)
        game.set_window_visible(False)
        game.set_screen_resolution(vizdoom.ScreenResolution.RES_256X144)
        game.set_screen_format(vizdoom.ScreenFormat.RGB24)
        game.set_labels_buffer_enabled(has_labels)
        game.set_episode_timeout(_MAX_FRAME_COUNT)
        game.set_death_penalty(0)
        game.set_available_buttons([vizdoom.Button.TURN_LEFT_RIGHT_DELTA, *_BUTTON_BY_KEY.values()])
        game.init()
        self._game = game
        self._frames_per_step = round(FRAME_RATE / step_rate)

    def reset(self, seed: int) -> None:
        """Start an episode."""
        self._game.set_seed(seed)
        self._game.new_episode()
        self._read_state()

    def step(self, controls: Mapping[str, float]) -> None:
        """Hold the keys `s` and `space` for one step, and move the mouse by `mouse_dx` counts."""
        degrees_per_frame = _DEGREES_PER_MOUSE_COUNT * controls["mouse_dx"] / self._frames_per_step
        keys = [controls[key] for key in _BUTTON_BY_KEY]
        self._game.make_action([degrees_per_frame, *keys], self._frames_per_step)
        self._read_state()

    def list_monsters(self) -> list[vizdoom.Label]:
        """Return the bounding boxes of the visible monsters, which learned agents do not see."""
        return [label for label in self._labels if label.object_name in _MONSTER_NAMES]

    def close(self) -> None:
        """End the game's process."""
        self._game.close()

    def _read_state(self) -> None:
        self.score = int(self._game.get_total_reward())
        self.is_over = self._game.is_episode_finished()
        # ViZDoom has no state after an episode ends, so the last frame is kept.
        if (state := self._game.get_state()) is not None:
            self.frame = state.screen_buffer
            self._labels = state.labels or []
