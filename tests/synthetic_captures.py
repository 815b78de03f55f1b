"""A small video with a polled input log, for the tests of the agent and the command line."""

import numpy as np

from scil_imitation.evaluation.video import open_video_writer

EPISODE_LENGTH = 8
EPISODE_COUNT = 4
STEP_RATE = 10


def write_capture(directory):
    """Write random 36x64 frames with the controls stick, fire and weapon; return the video."""
    rng = np.random.default_rng(0)
    rows = ["time,episode,stick,fire,weapon"]
    with open_video_writer(directory / "run.mp4", STEP_RATE) as write_frame:
        for step in range(EPISODE_COUNT * EPISODE_LENGTH):
            write_frame(
                rng.integers(256, size=(9, 16, 3), dtype=np.uint8).repeat(4, 0).repeat(4, 1)
            )
            stick = rng.integers(-30000, 30000)
            rows.append(
                f"{step / STEP_RATE},{step // EPISODE_LENGTH},{stick},{step % 2},{step % 3}"
            )
    (directory / "run.csv").write_text("\n".join(rows))
    return directory / "run.mp4"
