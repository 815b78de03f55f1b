"""The report section that compares SupCon with self-supervised objectives."""

import numpy as np

from benchmarks.methods import OBJECTIVE_KWARGS
from benchmarks.report.formatting import (
    format_mean,
    format_number,
    format_significance,
    format_table,
)
from benchmarks.report.runs import RunTable

_VARIANT_TITLES = {"plain": "Joint", "aug": "Joint, augmented", "pre": "Pretrained"}


def _format_score_table(task: str, runs: RunTable, column: str) -> str:
    def format_cell(objective: str, variant: str) -> str:
        method = f"{objective}_{variant}"
        if method not in runs.methods:
            return ""
        scores = runs.get_values(task, method, column)
        baseline = runs.get_values(task, "none_aug" if variant == "aug" else "none_plain", column)
        text = format_mean(scores) + format_significance(scores, baseline)
        seconds = np.median(runs.get_values(task, method, "train_seconds"))
        return f"{text}; {seconds:.0f} s" if column == "score" else text

    variants = [
        variant
        for variant in _VARIANT_TITLES
        if any(method.endswith(variant) for method in runs.methods)
    ]
    rows = [
        [objective, *(format_cell(objective, variant) for variant in variants)]
        for objective in OBJECTIVE_KWARGS
    ]
    return format_table(["Objective", *(_VARIANT_TITLES[variant] for variant in variants)], rows)


def _render_task(task: str, runs: RunTable) -> list[str]:
    seed_counts = sorted({len(runs.get_runs(task, method)) for method in runs.methods})
    seeds = "One seed" if seed_counts == [1] else f"{' or '.join(map(str, seed_counts))} seeds"
    first_row = runs.rows[0]
    blocks = [
        f"### {task}",
        f"{seeds}, of {int(first_row['samples']):,} samples. "
        f"A random policy scores {format_number(float(first_row['random_score']))}.",
        _format_score_table(task, runs, "score"),
    ]
    if first_row["training_level_score"]:
        blocks += [
            "Those are unseen levels. On the training levels:",
            _format_score_table(task, runs, "training_level_score"),
        ]
    return blocks


def render_section(runs: RunTable) -> list[str]:
    """Return the Markdown blocks of the section, with one subsection per task."""
    blocks = [
        "## Other objectives",
        'Scores and median training times. "Better" and "worse" are relative to no objective '
        "with the same augmentation.",
    ]
    for task in dict.fromkeys(row["task"] for row in runs.rows):
        blocks += _render_task(task, runs.filter_by("task", task))
    return blocks
