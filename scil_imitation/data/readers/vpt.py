"""Parser for the JSON lines of OpenAI's Video PreTraining (VPT) recordings: one line per frame."""

import json
from pathlib import Path

import numpy as np

from scil_imitation.data.readers.tracks import InputLog, make_track

SUFFIX = ".jsonl"

_ATTACK_BUTTON = 0
_MAX_LINE_LENGTH = 2**20
# The recorder may stop the video and the log a few frames apart.
_MAX_COUNT_DIFFERENCE = 2
_MAX_COUNT_DIFFERENCE_FRACTION = 0.01


def read_log(path: Path, frame_times: np.ndarray) -> InputLog:
    """Return the keys, mouse buttons and mouse movement of each frame, at its `frame_times` entry.

    Raises:
        ValueError: If a line is invalid, or the numbers of lines and frames differ.
    """
    held_controls, movements = _read_steps(path)
    tolerance = max(_MAX_COUNT_DIFFERENCE, _MAX_COUNT_DIFFERENCE_FRACTION * len(frame_times))
    if not movements or abs(len(movements) - len(frame_times)) > tolerance:
        raise ValueError(
            f"{path} has {len(movements)} lines, but its video has {len(frame_times)} frames: "
            "download the recording again."
        )
    count = min(len(movements), len(frame_times))
    values = dict(zip(["mouse_dx", "mouse_dy"], np.transpose(movements[:count]), strict=True))
    for name in set().union(*held_controls):
        values[name] = np.array([name in held for held in held_controls[:count]], float)
    tracks = {name.lower(): make_track(name, column) for name, column in values.items()}
    zeros = np.zeros(count, int)
    return InputLog(frame_times[:count], tracks, zeros, zeros, has_fixed_controls=False)


def _read_steps(path: Path) -> tuple[list[set[str]], list[tuple[float, float]]]:
    """Return, for each line, the names of the held controls and the mouse's (dx, dy)."""
    held_controls: list[set[str]] = []
    movements: list[tuple[float, float]] = []
    is_attack_stuck = False
    previous_slot = None
    # Typed characters may be in another encoding, and are not used.
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line_number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_LENGTH), ""), 1):
            if not line.strip():
                continue
            try:
                step = json.loads(line)
                mouse = step["mouse"]
                new_buttons = mouse.get("newButtons", [])
                # A recording that starts with the attack button's press misses its release.
                if not movements:
                    is_attack_stuck = new_buttons == [_ATTACK_BUTTON]
                elif _ATTACK_BUTTON in new_buttons:
                    is_attack_stuck = False
                buttons = set(mouse["buttons"]) - ({_ATTACK_BUTTON} if is_attack_stuck else set())
                held = {*map(str, step["keyboard"]["keys"])}
                held |= {f"mouse_button_{button}" for button in buttons}
                # The scroll wheel selects slots too, which is equivalent to their number keys.
                slot = step.get("hotbar")
                if None not in (slot, previous_slot) and slot != previous_slot:
                    held.add(f"key.keyboard.{slot + 1}")
                movement = (float(mouse["dx"]), float(mouse["dy"]))
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise ValueError(
                    f"{path}, line {line_number}: expected a VPT step, with keyboard.keys, "
                    f"mouse.buttons, mouse.dx and mouse.dy ({error!r}). Save other logs as CSV."
                ) from None
            previous_slot = slot
            held_controls.append(held)
            movements.append(movement)
    return held_controls, movements
