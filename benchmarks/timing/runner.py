"""Interleaved timing of a baseline and this library, so that load spikes affect both equally."""

import dataclasses
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch as th

Workload = Callable[[], object]
# The baseline's workload, then this library's.
WorkloadPair = tuple[Workload, Workload]

_MIN_ROUND_SECONDS = 0.2


@dataclasses.dataclass(frozen=True)
class TimingCase:
    """One row of a timing table.

    Attributes:
        name: The row's label.
        baseline: The baseline's label.
        prepare: Builds both workloads. It is not timed.
        operation_count: Updates or steps per workload call. Times are reported per operation.
    """

    name: str
    baseline: str
    prepare: Callable[[], WorkloadPair]
    operation_count: int = 1


def measure_seconds(workload: Workload, repeat_count: int = 1) -> float:
    """Return the mean wall-clock time of `repeat_count` calls, including queued CUDA work."""
    start = time.perf_counter()
    for _ in range(repeat_count):
        workload()
    if th.cuda.is_initialized():
        th.cuda.synchronize()
    return (time.perf_counter() - start) / repeat_count


def measure_interleaved(workloads: WorkloadPair, round_count: int) -> np.ndarray:
    """Return seconds per call, with shape (2, round_count), after one warm-up call each."""
    repeat_counts = [
        max(1, int(_MIN_ROUND_SECONDS / measure_seconds(workload))) for workload in workloads
    ]
    rounds = [list(map(measure_seconds, workloads, repeat_counts)) for _ in range(round_count)]
    return np.transpose(rounds)


def format_header(thread_counts: list[int]) -> str:
    """Return the Markdown header for the rows of `run_case`."""
    labels = ["1 thread" if count == 1 else f"{count} threads" for count in thread_counts]
    titles = ["Case", "Baseline", f"Baseline, {labels[0]}", "Ours", "Speed-up"]
    for label in labels[1:]:
        titles += [f"Ours, {label}", "Speed-up"]
    return f"| {' | '.join(titles)} |\n{'| --- ' * len(titles)}|"


def run_case(case: TimingCase, thread_counts: list[int], round_count: int) -> str:
    """Time `case` at each thread count and return its Markdown row."""
    workloads = case.prepare()
    cells = [case.name, case.baseline]
    for index, thread_count in enumerate(thread_counts):
        th.set_num_threads(thread_count)
        baseline_times, library_times = measure_interleaved(workloads, round_count)
        if index == 0:
            cells.append(_format_duration(statistics.median(baseline_times) / case.operation_count))
        cells.append(_format_duration(statistics.median(library_times) / case.operation_count))
        ratios = baseline_times / library_times
        cells.append(f"{np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})")
    return f"| {' | '.join(cells)} |"


def _format_duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"
