"""The labels of `ActionDiscretizer`."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from scil_imitation import ActionDiscretizer


def compute_labels(space, actions, **options):
    labels = ActionDiscretizer(space, **options)(th.tensor(np.array(actions)))
    assert labels.dtype == th.int64
    return labels.tolist()


def test_labels_are_mixed_radix_with_first_dimension_least_significant():
    assert compute_labels(spaces.Box(-1, 1, (2,)), [[1, 0], [-0.25, 0.25]]) == [
        4 + 5 * 2,
        2 + 5 * 2,
    ]


def test_n_bins_accepts_one_count_per_dimension():
    assert compute_labels(spaces.Box(0, 1, (2,)), [[1, 0.5], [0, 1]], n_bins=[2, 3]) == [3, 4]


def test_discrete_dimensions_are_not_binned():
    assert compute_labels(spaces.Discrete(9, start=-1), [-1, 7]) == [0, 8]
    assert compute_labels(spaces.MultiDiscrete([7, 3]), [[6, 0], [1, 2]]) == [6, 15]
    assert compute_labels(spaces.MultiBinary(3), [[True, False, True]]) == [5]


@pytest.mark.parametrize(
    ("space", "levels"),
    [(spaces.Box(-1, 1, (28,)), np.linspace(-1, 1, 5)), (spaces.MultiBinary(70), np.arange(2))],
)
def test_labels_stay_distinct_beyond_int64_range(space, levels):
    lowest = np.full(space.shape, levels[0])
    distinct = [lowest] + [
        np.where(np.arange(len(lowest)) == index, level, lowest)
        for index in range(len(lowest))
        for level in levels[1:]
    ]
    discretizer = ActionDiscretizer(space)
    labels = discretizer(np.array(distinct)).tolist()
    assert len(set(labels)) == len(distinct)
    assert discretizer(np.array(distinct[::-1])).tolist() == labels[::-1]


@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 1000))
def test_labels_match_reference_loop(dimension_count, n_bins, seed):
    rng = np.random.default_rng(seed)
    actions = rng.uniform(-3, 5, (4, dimension_count))[rng.integers(4, size=20)]
    actions += rng.normal(0, 0.02, actions.shape)
    bins = [[round(min(max((a + 2) / 6, 0), 1) * (n_bins - 1)) for a in row] for row in actions]
    labels = compute_labels(spaces.Box(-2, 4, (dimension_count,)), actions, n_bins=n_bins)
    assert [[a == b for a in labels] for b in labels] == [[a == b for a in bins] for b in bins]


@pytest.mark.parametrize("bound", [np.inf, np.finfo(np.float32).max])
def test_unbounded_dimensions_are_fitted_once(bound):
    discretizer = ActionDiscretizer(spaces.Box(-bound, bound, (1,)))
    assert discretizer(np.array([[10.0], [30.0], [50.0]])).tolist() == [0, 2, 4]
    assert discretizer(np.array([[30.0], [900.0]])).tolist() == [2, 4]


def test_constant_dimension_has_one_bin_and_outliers_use_edge_bins():
    space = spaces.Box(np.float32([0, 2]), np.float32([1, 2]))
    assert compute_labels(space, [[-9, 2], [9, 2], [9, 3]]) == [0, 4, 4]


@pytest.mark.parametrize(
    ("space", "actions", "options", "message"),
    [
        (spaces.Box(0, 1, (1,)), [[0], [np.nan]], {}, "step 1"),
        (spaces.Discrete(3), [0, 1, 3], {}, "step 2"),
        (spaces.Box(0, 1, (2,)), [[0, 0, 0]], {}, r"shape \(3,\)"),
        (spaces.Box(0, 1, (2,)), [[0, 0]], {"n_bins": [5, 5, 5]}, "3 entries for 2"),
        (spaces.Box(0, 1, (2,)), [[0, 0]], {"n_bins": 2.5}, "n_bins=2.5"),
    ],
)
def test_invalid_input_raises_value_error(space, actions, options, message):
    with pytest.raises(ValueError, match=message):
        compute_labels(space, actions, **options)
