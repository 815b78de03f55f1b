"""Statistics over runs, after Agarwal et al. (2021). A run is a training seed, not an episode."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from scil_imitation.evaluation.returns import compute_confidence_interval

# One array per task, with one value per run. Bootstrap resampling adds a leading axis.
Runs = Sequence[np.ndarray]

_RESAMPLE_COUNT = 10_000


class Estimate(NamedTuple):
    """A point estimate and its 95% confidence interval."""

    value: float
    low: float
    high: float


def estimate_mean(values: np.ndarray) -> Estimate:
    """Return the mean with Student's t interval, which is NaN for a single run."""
    return Estimate(float(np.mean(values)), *compute_confidence_interval(values))


def normalize_gains(gains: Mapping[str, np.ndarray]) -> dict[str, np.ndarray] | None:
    """Divide each method's gains by the highest mean gain. Return None unless that is positive."""
    best = max(values.mean() for values in gains.values())
    return {method: values / best for method, values in gains.items()} if best > 0 else None


def compute_iqm(runs: Runs) -> np.ndarray:
    """Return the interquartile mean of the runs of all tasks."""
    return stats.trim_mean(np.concatenate(runs, axis=-1), 0.25, axis=-1)


def compute_iqm_ratio(runs: Runs, baseline: Runs) -> np.ndarray:
    """Return IQM(runs) / IQM(baseline).

    If the denominator is not positive, return inf for a positive numerator and 0 otherwise.
    """
    numerator = compute_iqm(runs)
    denominator = compute_iqm(baseline)
    ratio = numerator / np.where(denominator > 0, denominator, 1)
    return np.select([denominator > 0, numerator > 0], [ratio, np.inf], 0)


def compute_probability_of_improvement(runs: Runs, baseline: Runs) -> np.ndarray:
    """Return P(a run beats a baseline run), averaged over tasks. Ties count as one half."""
    signs = [
        np.sign(values[..., :, None] - baseline_values[..., None, :])
        for values, baseline_values in zip(runs, baseline, strict=True)
    ]
    return np.mean([(sign.mean(axis=(-2, -1)) + 1) / 2 for sign in signs], axis=0)


def bootstrap_statistic(statistic: Callable[..., np.ndarray], *methods: Runs) -> Estimate:
    """Return `statistic(*methods)` with a bootstrap interval, stratified by task and method.

    The interval is NaN if any stratum has a single run.
    """
    value = float(statistic(*methods))
    if any(len(values) < 2 for runs in methods for values in runs):
        return Estimate(value, np.nan, np.nan)
    rng = np.random.default_rng(0)
    resampled = [
        [rng.choice(values, (_RESAMPLE_COUNT, len(values))) for values in runs] for runs in methods
    ]
    low, high = np.quantile(statistic(*resampled), [0.025, 0.975], method="nearest")
    return Estimate(value, low, high)
