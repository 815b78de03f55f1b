"""A run's learning curve, with a training clock that excludes evaluation."""

import contextlib
import time
from collections.abc import Callable, Iterator

import torch as th
from sacred.run import Run
from stable_baselines3.common.policies import BasePolicy


class LearningCurve:
    """Collects curve points and logs them to Sacred. Call `start` before adding any.

    Attributes:
        points: Rows of (sample count, training seconds, score).
        validation_errors: Rows of (sample count, validation error).
    """

    def __init__(self, run: Run, threads: int, score_policy: Callable[[BasePolicy], float]) -> None:
        self.points: list[list[float]] = []
        self.validation_errors: list[list[float]] = []
        self._run = run
        self._score_policy = score_policy
        # Runs share a machine. For one thread, process CPU time is independent of other load.
        is_single_core = threads == 1 and not th.cuda.is_available()
        self._clock = time.process_time if is_single_core else time.perf_counter

    def start(self) -> None:
        """Start the training clock."""
        self._start_time = self._clock()

    @contextlib.contextmanager
    def pause_clock(self) -> Iterator[float]:
        """Exclude the block from the training time, and yield the seconds elapsed before it."""
        seconds = self._clock() - self._start_time
        yield seconds
        self._start_time = self._clock() - seconds

    def record_policy(self, sample_count: int, policy: BasePolicy) -> None:
        """Evaluate `policy` and add its score."""
        with self.pause_clock() as seconds:
            self.add_point(sample_count, seconds, self._score_policy(policy))

    def add_point(self, sample_count: int, seconds: float, score: float) -> None:
        """Append to `points`."""
        self.points.append([sample_count, round(seconds, 2), round(score, 3)])
        self._run.log_scalar("train_seconds", seconds, sample_count)
        self._run.log_scalar("score", score, sample_count)

    def add_validation_error(self, sample_count: int, error: float) -> None:
        """Append to `validation_errors`."""
        self.validation_errors.append([sample_count, round(error, 4)])
        self._run.log_scalar("validation_error", error, sample_count)
