import itertools
import statistics

import numpy as np
import pytest

from benchmarks.report import aggregates


def make_random_runs(seed, sizes=(5, 7, 6)):
    rng = np.random.default_rng(seed)
    return [rng.integers(6, size=size).astype(float) for size in sizes]


@pytest.mark.parametrize("seed", range(5))
def test_iqm_trims_quarter_at_each_end(seed):
    runs = make_random_runs(seed)
    pooled = sorted(itertools.chain(*runs))
    assert aggregates.compute_iqm(runs) == pytest.approx(statistics.mean(pooled[4:-4]))


@pytest.mark.parametrize("seed", range(5))
def test_probability_of_improvement_matches_pairwise_loop(seed):
    candidate = make_random_runs(seed)
    baseline = make_random_runs(seed + 10, (4, 7, 9))
    probabilities = [
        statistics.mean(
            0.5 if a == b else float(a > b) for a in candidate_values for b in baseline_values
        )
        for candidate_values, baseline_values in zip(candidate, baseline, strict=True)
    ]
    actual = aggregates.compute_probability_of_improvement(candidate, baseline)
    assert actual == pytest.approx(statistics.mean(probabilities))


def test_mean_interval_matches_student_t():
    # The critical value is t = 2.776 for 4 degrees of freedom.
    half_width = 2.776 * 0.5**0.5
    actual = aggregates.estimate_mean(np.arange(1.0, 6.0))
    assert actual == pytest.approx((3, 3 - half_width, 3 + half_width), abs=1e-3)


def test_bootstrap_is_stratified_by_task():
    constant_runs = [np.full(5, level) for level in (0.0, 1.0, 5.0, 9.0)]
    assert aggregates.bootstrap_statistic(aggregates.compute_iqm, constant_runs) == (3, 3, 3)


def test_bootstrap_interval_matches_normal_approximation():
    values = np.random.default_rng(0).normal(size=400)
    _, low, high = aggregates.bootstrap_statistic(lambda runs: runs[0].mean(axis=-1), [values])
    assert high - low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.05)


def test_normalize_gains_divides_by_best_mean():
    actual = aggregates.normalize_gains({"a": np.array([1.0, 3.0]), "b": np.array([2.0, 6.0])})
    assert {method: list(runs) for method, runs in actual.items()} == {
        "a": [0.25, 0.75],
        "b": [0.5, 1.5],
    }
    assert aggregates.normalize_gains({"a": np.array([-1.0, 0.5])}) is None


@pytest.mark.parametrize(
    ("candidate", "baseline", "expected"),
    [(3, 2, 1.5), (1, 0, np.inf), (1, -1, np.inf), (-1, 2, -0.5), (-2, -1, 0), (0, 0, 0)],
)
def test_iqm_ratio_handles_nonpositive_gains(candidate, baseline, expected):
    assert aggregates.compute_iqm_ratio([np.full(4, candidate)], [np.full(4, baseline)]) == expected


def test_bootstrap_interval_is_nan_for_single_run():
    value, *interval = aggregates.bootstrap_statistic(
        aggregates.compute_iqm, [np.array([1.0]), np.array([2.0, 3.0])]
    )
    assert value == 2
    assert np.isnan(interval).all()
