"""Peak memory for 3 hours of frames and for a large batch: `python -m benchmarks.memory FILE`.

Requires Linux's /proc, and temporarily twice the recording's 14 GB of disk space.
"""

import argparse
import contextlib
import os
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch as th
from imitation.data.types import Trajectory

from benchmarks.timing.loss import make_loss_workload
from benchmarks.timing.runner import measure_interleaved
from benchmarks.timing.synthetic import DISCRETE_ACTIONS, make_trainer, make_training_workload
from scil_imitation import SCILBC, Demonstrations, SupConLoss, load_demonstrations

EPISODE_LENGTH = 2000
_BATCHES_PER_ROUND = 100


def generate_episodes(n_steps: int) -> Iterator[Trajectory]:
    """Yield episodes of random 84x84 RGB frames, so that deduplication removes none."""
    rng = np.random.default_rng(0)
    for _ in range(n_steps // EPISODE_LENGTH):
        random_bits = rng.bit_generator.random_raw((EPISODE_LENGTH + 1, 3, 84 * 84 // 8))
        frames = random_bits.view(np.uint8).reshape(-1, 3, 84, 84).transpose(0, 2, 3, 1)
        yield Trajectory(frames, rng.integers(DISCRETE_ACTIONS.n, size=EPISODE_LENGTH), None, True)


@contextlib.contextmanager
def report_usage(name: str) -> Iterator[None]:
    """Print the block's duration and peak anonymous RSS, which excludes the page cache."""
    peak_kb = 0
    start = time.perf_counter()
    finished = threading.Event()

    def poll_memory() -> None:
        nonlocal peak_kb
        while not finished.wait(0.02):
            status = Path("/proc/self/status").read_text()
            peak_kb = max(peak_kb, int(re.findall(r"RssAnon:\s*(\d+)", status)[0]))

    threading.Thread(target=poll_memory, daemon=True).start()
    yield
    finished.set()
    print(f"{name}: {time.perf_counter() - start:.1f} s, peak {peak_kb / 1e6:.2f} GB", flush=True)


def compare_throughput(path: Path) -> None:
    """Print training throughput on the memory-mapped file and on in-memory demonstrations."""
    with report_usage("Loading and building the trainer"):
        demonstrations = load_demonstrations(path)
        mapped_trainer = make_trainer(demonstrations, SCILBC)
    print(demonstrations)
    with report_usage("Training, alternating with 4,000 steps in memory"):
        in_memory_trainer = make_trainer(Demonstrations(generate_episodes(4000)), SCILBC)
        workloads = (
            make_training_workload(in_memory_trainer, _BATCHES_PER_ROUND),
            make_training_workload(mapped_trainer, _BATCHES_PER_ROUND),
        )
        seconds = np.median(measure_interleaved(workloads, round_count=5), axis=1)
    in_memory, mapped = _BATCHES_PER_ROUND * mapped_trainer.batch_size / seconds
    print(f"Samples/s: {in_memory:.0f} in memory, {mapped:.0f} mapped ({mapped / in_memory:.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="created if it does not exist")
    parser.add_argument("--steps", type=int, default=650_000)
    args = parser.parse_args()
    th.set_num_threads(1)
    if not args.file.exists():
        with report_usage("Collecting and saving"):
            Demonstrations(generate_episodes(args.steps)).save(args.file)
    with args.file.open("rb") as file:
        # Evict the file from the page cache, so that training reads from disk.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    compare_throughput(args.file)
    with report_usage("The loss at batch 16,384"):
        make_loss_workload(SupConLoss(), 16384)()


if __name__ == "__main__":
    main()
