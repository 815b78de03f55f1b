"""The report's tables. Each `render_*` function returns the Markdown blocks of one section."""

import numpy as np

from benchmarks.report import aggregates
from benchmarks.report.formatting import (
    format_estimate,
    format_mean,
    format_number,
    format_significance,
    format_table,
)
from benchmarks.report.runs import RunTable
from benchmarks.tasks import TASKS

# Each method with SupCon, and the same method without it.
_SUPCON_PAIRS = [
    ("scil", "bc_tuned"),
    ("scil_paper", "bc_tuned"),
    ("energy_scil", "energy"),
    *((f"bins_{n}", "bc_tuned") for n in (5, 9, 11)),
]
_TEST_SET_LABELS = {"procgen": ", unseen levels", "magical": ", test variants"}


def render_scores(runs: RunTable) -> list[str]:
    """Return the mean score of each task and method."""

    def format_row(task: str, label: str, column: str) -> list[str]:
        scores = [runs.get_values(task, method, column) for method in runs.methods]
        seed_counts = "/".join(dict.fromkeys(str(len(values)) for values in scores))
        random_score = runs.get_values(task, runs.methods[0], "random_score").mean()
        random_cell = format_number(random_score) if column == "score" else ""
        return [label, seed_counts, random_cell, *map(format_mean, scores)]

    rows = [
        format_row(task, task + _TEST_SET_LABELS.get(TASKS[task].suite, ""), "score")
        for task in runs.tasks
    ]
    rows += [
        format_row(task, f"{task}, training levels", "training_level_score")
        for task in runs.tasks
        if TASKS[task].suite in _TEST_SET_LABELS
    ]
    truncated_count = sum(int(row["cut_short"]) for row in runs.rows)
    episode_count = sum(int(row["episodes"]) for row in runs.rows)
    blocks = ["### Scores"]
    incomplete = sorted({row["task"] for row in runs.rows} - set(runs.tasks))
    if incomplete:
        blocks.append(f"Omitted because not every method has run: {', '.join(incomplete)}.")
    return [
        *blocks,
        format_table(["Task", "Seeds", "Random", *runs.methods], rows),
        f"{truncated_count:,} of {episode_count:,} episodes reached the step limit.",
    ]


def render_aggregates(runs: RunTable) -> list[str]:
    """Return each method's IQM over all tasks, and its comparison with `scil`."""
    gains_by_task = {
        task: aggregates.normalize_gains(
            {method: runs.compute_gains(task, method) for method in runs.methods}
        )
        for task in runs.tasks
    }
    blocks = [
        "### Over all tasks",
        "Each run's gain over a random policy is divided by the best method's mean gain on its "
        "task. IQM is the interquartile mean of those, with a stratified bootstrap interval.",
    ]
    omitted = [task for task, gains in gains_by_task.items() if not gains]
    if omitted:
        blocks.append(f"Omitted because no method beats a random policy: {', '.join(omitted)}.")
    if len(omitted) == len(gains_by_task):
        return blocks
    normalized = {
        method: [gains[method] for gains in gains_by_task.values() if gains]
        for method in runs.methods
    }

    def format_row(method: str) -> list[str]:
        iqm = aggregates.bootstrap_statistic(aggregates.compute_iqm, normalized[method])
        if method == "scil" or "scil" not in normalized:
            return [method, format_estimate(iqm), "", ""]
        pair = (normalized["scil"], normalized[method])
        ratio = aggregates.bootstrap_statistic(aggregates.compute_iqm_ratio, *pair)
        probability = aggregates.bootstrap_statistic(
            aggregates.compute_probability_of_improvement, *pair
        )
        return [method, *map(format_estimate, (iqm, ratio, probability))]

    header = ["Method", "IQM", "scil's IQM over it", "Probability that scil is better"]
    return [*blocks, format_table(header, map(format_row, runs.methods))]


def render_gains(runs: RunTable) -> list[str]:
    """Return the relative gains of the SCIL paper's Table I."""

    def format_gain(task: str, method: str, baseline: str) -> str:
        gains = runs.compute_gains(task, method)
        baseline_gains = runs.compute_gains(task, baseline)
        mean, low, _ = aggregates.estimate_mean(baseline_gains)
        text = "undefined" if mean <= 0 or low <= 0 else f"{gains.mean() / mean - 1:+.0%}"
        return text + format_significance(gains, baseline_gains)

    pairs = [pair for pair in [("scil", "bc"), *_SUPCON_PAIRS] if set(pair) <= set(runs.methods)]
    header = ["Task", *(f"{method} over {baseline}" for method, baseline in pairs)]
    rows = [[task, *(format_gain(task, *pair) for pair in pairs)] for task in runs.tasks]
    if any(TASKS[task].paper_gain for task in runs.tasks):
        header.append("The paper's Table I, %")
        rows = [[*row, TASKS[row[0]].paper_gain] for row in rows]
    return ["### Gains as in the paper", format_table(header, rows)]


def _compare_with_baseline(runs: RunTable, task: str, method: str, baseline: str) -> np.ndarray:
    """Return a mask of the points of the mean curve that reach the baseline's final score."""
    final_score = runs.compute_mean_curve(task, baseline)[-1, 2]
    return runs.compute_mean_curve(task, method)[:, 2] >= final_score


def render_training_times(runs: RunTable) -> list[str]:
    """Return the training times, separately for each kind of device."""
    if "bc" not in runs.methods:
        return []

    def format_cell(device_runs: RunTable, task: str, method: str) -> str:
        seconds = np.median(device_runs.get_curves(task, method)[..., 1], axis=0)
        reached = seconds[_compare_with_baseline(runs, task, method, "bc")]
        first = f"{reached[0]:.0f}" if len(reached) else "never"
        return f"{first} / {seconds[-1]:.0f}"

    rows = []
    for device in sorted({row["device"] for row in runs.rows}):
        device_runs = runs.filter_by("device", device)
        if device_runs.methods != runs.methods:
            continue
        for task in device_runs.tasks:
            cells = [format_cell(device_runs, task, method) for method in runs.methods]
            rows.append([task, *cells, device])
    return [
        "### Training time",
        "Median seconds until the mean curve first reaches bc's final score / total seconds. "
        "The methods ran separately on shared machines whose speed varies by a third or more; "
        "[Performance](performance.md) has controlled timings.",
        format_table(["Task", *runs.methods, "Device"], rows),
    ]


def render_convergence(runs: RunTable) -> list[str]:
    """Return the lowest validation error with and without SupCon, and the updates to reach it."""

    def format_row(task: str, method: str, baseline: str) -> list[str]:
        curve = runs.compute_mean_curve(task, method, "validation")
        baseline_curve = runs.compute_mean_curve(task, baseline, "validation")
        baseline_samples, baseline_error = baseline_curve[baseline_curve[:, 1].argmin()]
        reached = curve[curve[:, 1] <= baseline_error, 0]
        ratio = f"{reached[0] / baseline_samples:.2f}" if len(reached) else "never"
        errors = f"{curve[:, 1].min():.3f} / {baseline_error:.3f}"
        return [task, f"{method} / {baseline}", errors, ratio]

    pairs = [pair for pair in _SUPCON_PAIRS if set(pair) <= set(runs.methods)]
    rows = [format_row(task, *pair) for task in runs.tasks for pair in pairs]
    header = ["Task", "Method / baseline", "Lowest error", "Updates to baseline's lowest, ratio"]
    return [format_table(header, rows)]


def render_sample_efficiency(runs: RunTable, baseline: str) -> list[str]:
    """Return the environment steps that each method needs to reach `baseline`'s final score."""
    if baseline not in runs.methods:
        return []

    def format_cell(task: str, method: str) -> str:
        steps, seconds, scores = runs.compute_mean_curve(task, method).T
        reached = steps[_compare_with_baseline(runs, task, method, baseline)]
        first = f"{reached[0] / 1000:.1f}" if len(reached) else "never"
        return f"{first} / {format_number(scores.mean())} / {seconds[-1]:.0f}"

    rows = [[task, *(format_cell(task, method) for method in runs.methods)] for task in runs.tasks]
    return [
        "### Steps to the baseline's return",
        f"Thousands of steps until the mean curve first reaches {baseline}'s final score / mean "
        "score along the curve / training seconds.",
        format_table(["Task", *runs.methods], rows),
    ]
