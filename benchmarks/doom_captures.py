"""Record screen captures and input event logs of scripted Doom, as a tester's tools write them.

Each capture is a 16:9 video at 60 fps that starts in a menu. Its log has one key or mouse event
per row, with times in seconds since the Unix epoch, after a marker at the video's first frame.
"""

import argparse
import contextlib
import csv
from collections.abc import Iterator
from pathlib import Path

import av
import cv2
import numpy as np
import vizdoom

from benchmarks.doom_desktop import FRAME_HEIGHT, FRAME_RATE, FRAME_WIDTH, DesktopDoom

Controls = dict[str, int]

MENU_SECONDS = 1

_FIRST_CAPTURE_TIME = 1_750_000_000.0
_CAPTURE_INTERVAL_SECONDS = 61.337
# The demonstrator reacts to the screen every 50 to 100 ms, with noisy aim.
_REACTION_FRAME_COUNTS = range(3, 7)
_MOUSE_NOISE_STD = 6
_SEARCH_MOUSE_SPEED = 25
# It sweeps to the right until a monster is within this many pixels of the center.
_TARGET_RANGE = 32


def compute_controls(game: DesktopDoom, rng: np.random.Generator) -> Controls:
    """Return the demonstrator's keys and mouse counts per frame: aim at a monster and fire."""
    noise = rng.normal(0, _MOUSE_NOISE_STD)
    target = min(game.list_monsters(), key=lambda label: abs(_compute_offset(label)), default=None)
    if target is None or abs(_compute_offset(target)) > _TARGET_RANGE:
        return {"mouse_dx": round(_SEARCH_MOUSE_SPEED + noise), "s": 0, "space": 0}
    offset = _compute_offset(target)
    return {
        "mouse_dx": round(0.7 * offset + noise),
        # On-screen height is a proxy for proximity.
        "s": int(target.height > 45),
        "space": int(abs(offset) <= max(8, target.width / 2)),
    }


def _compute_offset(label: vizdoom.Label) -> float:
    """Return how many pixels the center of `label` is to the right of the screen's center."""
    return label.x + (label.width - FRAME_WIDTH) / 2


def generate_frames(game: DesktopDoom, seed: int) -> Iterator[tuple[np.ndarray, Controls]]:
    """Yield each frame of the menu and of one episode, with the input that follows it."""
    rng = np.random.default_rng(seed)
    game.reset(seed)
    menu = game.frame // 4
    for index, label in enumerate(["NEW GAME", "OPTIONS", "QUIT"]):
        cv2.putText(menu, label, (80, 50 + 25 * index), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (255, 0, 0))
    for _ in range(MENU_SECONDS * FRAME_RATE):
        yield menu, {"mouse_dx": int(rng.integers(-9, 10)), "s": 0, "space": 0}
    while not game.is_over:
        controls = compute_controls(game, rng)
        for _ in range(rng.choice(_REACTION_FRAME_COUNTS)):
            if not game.is_over:
                yield game.frame, controls
                game.step(controls)


def record_capture(game: DesktopDoom, seed: int, video_path: Path) -> None:
    """Write one episode to `video_path`, and its input events to a CSV file beside it."""
    start_time = _FIRST_CAPTURE_TIME + seed * _CAPTURE_INTERVAL_SECONDS
    rng = np.random.default_rng(seed)
    with (
        av.open(str(video_path), "w") as container,
        video_path.with_suffix(".csv").open("w", newline="") as file,
    ):
        stream = container.add_stream("h264", FRAME_RATE, {"preset": "ultrafast", "crf": "23"})
        stream.codec_context.height = FRAME_HEIGHT
        stream.codec_context.width = FRAME_WIDTH
        # The encoder's output depends on its thread count.
        stream.codec_context.thread_count = 1
        log = csv.writer(file)
        log.writerow(["time", "control", "value"])
        log.writerow([f"{start_time:.4f}", "recording_start", ""])
        previous: Controls = {"s": 0, "space": 0}
        for index, (frame, controls) in enumerate(generate_frames(game, seed)):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
            time = f"{start_time + (index + rng.uniform(0.1, 0.4)) / FRAME_RATE:.4f}"
            if controls["mouse_dx"]:
                log.writerow([time, "mouse_dx", controls["mouse_dx"]])
            for key in ("s", "space"):
                if controls[key] != previous[key]:
                    log.writerow([time, key, "down" if controls[key] else "up"])
            previous = controls
        container.mux(stream.encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--episodes", type=int, default=12, help="number of captures")
    parser.add_argument("--seed", type=int, default=0, help="seed of the first episode")
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    scores = []
    with contextlib.closing(DesktopDoom(has_labels=True)) as game:
        for index in range(args.episodes):
            path = args.output_directory / f"capture-{index:02}.mp4"
            record_capture(game, args.seed + index, path)
            scores.append(game.score)
    print(f"The demonstrator's mean score is {np.mean(scores):.2f}")


if __name__ == "__main__":
    main()
