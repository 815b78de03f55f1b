"""Record videos and input logs of scripted Doom: `python -m benchmarks.doom_video DIR`."""

import argparse
import contextlib
import csv
from pathlib import Path

from benchmarks.doom_controller import Combat
from benchmarks.environments.doom import STEPS_PER_SECOND
from scil_imitation.evaluation.video import open_video_writer


def record_episode(env: Combat, seed: int, video_path: Path) -> None:
    """Write one scripted episode to `video_path`, and its actions to a CSV file beside it."""
    env.reset(seed=seed)
    with (
        open_video_writer(video_path, STEPS_PER_SECOND) as write_frame,
        video_path.with_suffix(".csv").open("w", newline="") as file,
    ):
        log = csv.writer(file)
        log.writerow(["time", "turn", "walk", "fire"])
        step = 0
        done = False
        while not done:
            action = env.compute_scripted_action()
            write_frame(env.render())
            log.writerow(
                [f"{step / STEPS_PER_SECOND:.3f}", *action["stick"].round(3), *action["button"]]
            )
            _, _, terminated, truncated, _ = env.step(action)
            done = terminated or truncated
            step += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--games", type=int, default=12, help="number of episodes")
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(Combat()) as env:
        for index in range(args.games):
            record_episode(env, index, args.output_directory / f"game-{index:02}.mp4")


if __name__ == "__main__":
    main()
