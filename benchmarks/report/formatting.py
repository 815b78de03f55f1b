"""Markdown formatting of tables, numbers and significance tests."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy import stats

from benchmarks.report.aggregates import Estimate, estimate_mean


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def format_number(value: float) -> str:
    """Return `value` with two decimals, or with none from a magnitude of 100."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}"


def format_estimate(estimate: Estimate) -> str:
    """Return "value (low to high)", or only the value if the interval is NaN."""
    value, low, high = map(format_number, estimate)
    return value if np.isnan(estimate.low) else f"{value} ({low} to {high})"


def format_mean(values: np.ndarray) -> str:
    """Return the mean of `values` with its 95% interval."""
    return format_estimate(estimate_mean(values))


def format_significance(values: np.ndarray, baseline: np.ndarray) -> str:
    """Return ", better" or ", worse" if Welch's test rejects equal means at 5%, else ""."""
    if min(len(values), len(baseline)) < 2 or not (np.ptp(values) or np.ptp(baseline)):
        return ""
    # `ttest_ind` warns of precision loss when one sample is constant.
    result = stats.ttest_ind_from_stats(
        *_summarize_sample(values), *_summarize_sample(baseline), equal_var=False
    )
    if result.pvalue < 0.05:
        return ", better" if values.mean() > baseline.mean() else ", worse"
    return ""


def _summarize_sample(values: np.ndarray) -> tuple[float, float, int]:
    return values.mean(), values.std(ddof=1), len(values)
