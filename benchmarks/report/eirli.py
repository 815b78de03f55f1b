"""The report section that compares our scores with EIRLI's (Chen et al. 2021)."""

from benchmarks.report.formatting import format_number, format_table
from benchmarks.report.runs import RunTable

# With joint training: BC, BC with augmentation, and the best of the five auxiliary objectives.
# MAGICAL's are means of the test variants in Table A7. The others are from the preprint's
# analysis/joint.csv, at commit 4a747f6 of HumanCompatibleAI/eirli.
_EIRLI_SCORES = {
    "coinrun": (6.51, 6.68, 6.86),
    "fruitbot": (2.25, 13.65, 10.88),
    "jumper": (4.57, 3.90, 4.84),
    "reacher_easy": (452, 874, 912),
    "finger_spin": (940, 730, 755),
    "cheetah_run": (617, 690, 724),
    "move_to_region": (0.74, 0.70, 0.73),
    "move_to_corner": (0.64, 0.77, 0.80),
}
_HEADER = [
    "Task",
    "EIRLI's BC",
    "Augmented",
    "Its best objective",
    "bc",
    "scil",
    "Our best method",
    "Our samples",
]


def _format_row(task: str, runs: RunTable) -> list[str]:
    methods = runs.filter_by("task", task).methods
    means = {method: runs.get_values(task, method).mean() for method in methods}
    best_method = max(means, key=means.__getitem__)
    return [
        task,
        *map(format_number, _EIRLI_SCORES[task]),
        *(format_number(means[method]) if method in means else "" for method in ("bc", "scil")),
        f"{format_number(means[best_method])}, {best_method}",
        f"{runs.get_values(task, best_method, 'samples').max():,.0f}",
    ]


def render_section(runs: RunTable) -> list[str]:
    """Return the Markdown blocks of the section, or none if no task is shared with EIRLI."""
    tasks = [task for task in _EIRLI_SCORES if any(row["task"] == task for row in runs.rows)]
    if not tasks:
        return []
    return [
        "## Beside EIRLI",
        "Scores on unseen levels and test variants, with those of Chen et al. (2021): their "
        "appendix for MAGICAL, and their preprint for the rest. **The budgets differ widely.** "
        "They train on 1.9 million samples of MAGICAL and 32 million or more elsewhere, from other "
        "demonstrators. Both best columns are selected post hoc.",
        format_table(_HEADER, [_format_row(task, runs) for task in tasks]),
    ]
