"""Selection of positive pairs, and the quantile bins that it uses."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from scil_imitation import ActionDiscretizer, Demonstrations
from scil_imitation.objectives import losses
from scil_imitation.objectives.positives import PositiveSelector
from tests.helpers import (
    VECTOR_SPACE,
    flatten_weights,
    get_log_rows,
    make_random_trajectories,
    make_trained_trainer,
    sample_space,
)


def compute_positive_mask(space, actions, rule="auto"):
    positives = PositiveSelector(space, rule, 5)(th.tensor(np.array(actions)))
    return th.cat([positives(anchors) for anchors in losses.split_anchors(len(actions))]).numpy()


@pytest.mark.parametrize("batch_size", [32, 256])
@pytest.mark.parametrize("action_size", [1, 2, 6, 17, 60])
@pytest.mark.parametrize("kind", ["continuous", "binary", "mixed"])
def test_auto_rule_finds_positives_and_negatives_at_any_action_size(kind, action_size, batch_size):
    continuous = spaces.Box(-1, 1, (action_size,))
    binary = spaces.MultiBinary(action_size)
    space = {
        "continuous": continuous,
        "binary": binary,
        "mixed": spaces.Dict(a=continuous, b=binary),
    }[kind]
    options = {
        "demonstrations": make_random_trajectories(VECTOR_SPACE, space, [256]),
        "batch_size": batch_size,
    }
    trainer = make_trained_trainer(VECTOR_SPACE, space, supcon_weight=0.1, **options)
    baseline = make_trained_trainer(VECTOR_SPACE, space, supcon_weight=0, **options)
    assert get_log_rows(trainer)[0]["bc/supcon_positive_share"] == 1
    assert get_log_rows(trainer)[0]["bc/supcon_negative_similarity"] is not None
    assert (flatten_weights(trainer.policy) - flatten_weights(baseline.policy)).abs().max() > 1e-4


def test_bins_rule_finds_no_positives_in_17_dimensions():
    trainer = make_trained_trainer(VECTOR_SPACE, spaces.Box(-1, 1, (17,)), positives="bins")
    assert get_log_rows(trainer)[0]["bc/supcon_positive_share"] == 0


def test_positive_mask_matches_reference_loop(monkeypatch):
    monkeypatch.setattr(losses, "_PAIR_CHUNK_SIZE", 1)
    monkeypatch.setattr(losses, "_MIN_ANCHOR_CHUNK_SIZE", 7)
    space = spaces.Box(-np.inf, np.inf, (3,))
    rng = np.random.default_rng(0)
    actions = np.float32(rng.normal(size=(50, 3)) * [1, 1000, 0.001])
    bins = actions.argsort(axis=0).argsort(axis=0) // 10
    standardized = actions / actions.std(axis=0)
    has_bin_match_cases = set()
    for anchor, mask_row in enumerate(compute_positive_mask(space, actions)):
        others = [k for k in range(50) if k != anchor]
        same_bin = [k for k in others if (bins[k] == bins[anchor]).all()]
        others.sort(key=lambda k: np.linalg.norm(standardized[k] - standardized[anchor]))
        assert np.flatnonzero(mask_row).tolist() == (same_bin or sorted(others[:3]))
        has_bin_match_cases.add(bool(same_bin))
    assert has_bin_match_cases == {True, False}


def test_equidistant_actions_are_not_positives():
    assert not compute_positive_mask(spaces.Discrete(9), [0, 1, 5]).any()
    assert not compute_positive_mask(spaces.MultiBinary(3), np.eye(3)).any()
    assert not compute_positive_mask(spaces.Box(-1, 1, (2,)), [[0.5, 0.1]]).any()
    categorical_actions = [[0, 0], [0, 8], [1, 1]]
    assert compute_positive_mask(spaces.MultiDiscrete([9, 9]), categorical_actions).nonzero()[
        1
    ].tolist() == [1, 0]


def test_quantile_bins_separate_small_values_and_keep_zeros_together():
    mouse_deltas = np.r_[-9:0, [0] * 30, 1:10][:, None]
    space = spaces.Box(-1000, 1000, (1,))
    assert len(ActionDiscretizer(space)(mouse_deltas).unique()) == 1
    labels = ActionDiscretizer(space, quantiles=True)(mouse_deltas)
    assert labels.unique_consecutive(return_counts=True)[1].tolist() == [9, 30, 9]


def test_quantile_bins_isolate_rare_extreme_values():
    discretizer = ActionDiscretizer(spaces.Box(-1, 1, (1,)), quantiles=True)
    labels = discretizer(np.r_[-1, [0] * 98, 1][:, None])
    assert labels.unique_consecutive(return_counts=True)[1].tolist() == [1, 98, 1]


def test_metrics_do_not_depend_on_chunk_size(monkeypatch):
    space = spaces.Box(-1, 1, (3,))
    demonstrations = Demonstrations.from_arrays(
        sample_space(VECTOR_SPACE, 64), sample_space(space, 64)
    )
    unchunked_rows = get_log_rows(
        make_trained_trainer(VECTOR_SPACE, space, demonstrations=demonstrations, batch_size=64)
    )
    monkeypatch.setattr(losses, "_PAIR_CHUNK_SIZE", 1)
    monkeypatch.setattr(losses, "_MIN_ANCHOR_CHUNK_SIZE", 7)
    chunked_rows = get_log_rows(
        make_trained_trainer(VECTOR_SPACE, space, demonstrations=demonstrations, batch_size=64)
    )
    assert chunked_rows[0] == pytest.approx(unchunked_rows[0], rel=1e-5)


def test_unknown_rule_raises():
    with pytest.raises(ValueError, match="positives='nearest'"):
        make_trained_trainer(positives="nearest")
