"""Soft positives from future action sequences match a reference loop."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from scil_imitation import SCILGAIL, Demonstrations
from scil_imitation.data.action_runs import select_future_action_offsets
from scil_imitation.objectives import SupCon
from tests.helpers import (
    DISCRETE_SPACE,
    assert_same_weights,
    flatten_weights,
    make_random_batches,
    make_trained_trainer,
    make_trainer,
)
from tests.test_adversarial import make_adversarial_trainer
from tests.test_mixed_actions import GAMEPAD_SPACE


def compute_reference_loss(embeddings, sequences):
    vectors = th.nn.functional.normalize(embeddings.double(), dim=1)
    discounts = 0.8 ** th.arange(sequences.shape[1], dtype=th.float64)
    total = 0
    for anchor in range(len(vectors)):
        others = [index for index in range(len(vectors)) if index != anchor]
        differences = (sequences[others] != sequences[anchor]).double().mean(dim=2)
        weights = (-(differences @ discounts) / discounts.sum() / 0.1).softmax(dim=0)
        total = total - weights @ (vectors[others] @ vectors[anchor] / 0.07).log_softmax(dim=0)
    return total / len(vectors)


@pytest.mark.parametrize(
    ("space", "column_count"), [(spaces.Discrete(2), 1), (spaces.MultiBinary(3), 3)]
)
def test_loss_and_gradient_match_reference(space, column_count):
    embeddings = th.randn(40, 5, requires_grad=True)
    sequences = th.randint(2, (40, 4, column_count))
    actual = SupCon(space, positives="sequence")(embeddings, sequences)
    expected = compute_reference_loss(embeddings, sequences)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4)
    gradients = [th.autograd.grad(loss, embeddings) for loss in (actual, expected)]
    th.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_single_sample_has_zero_loss():
    supcon = SupCon(DISCRETE_SPACE, positives="sequence")
    assert supcon(th.randn(1, 5), th.zeros(1, 4, 1)) == 0


@pytest.mark.parametrize(("run_length", "stride"), [(1, 1), (4, 1), (16, 4)])
def test_offsets_scale_with_the_run_length(run_length, stride):
    actions = np.arange(20).repeat(run_length) % 3
    demonstrations = Demonstrations.from_arrays(np.zeros((len(actions), 1)), actions)
    assert select_future_action_offsets(demonstrations) == tuple(range(0, 9 * stride, stride))


@pytest.mark.parametrize("action_space", [DISCRETE_SPACE, GAMEPAD_SPACE])
def test_trainer_contrasts_sequences_over_the_whole_batch(action_space):
    options = {"actions": action_space, "optimizer_cls": th.optim.SGD, "supcon_weight": 1}
    whole = make_trained_trainer(positives="sequence", **options)
    split = make_trained_trainer(positives="sequence", minibatch_size=4, **options)
    assert_same_weights(split, whole, atol=1e-6)
    single_actions = make_trained_trainer(**options)
    assert not th.allclose(flatten_weights(whole.policy), flatten_weights(single_actions.policy))


def test_sources_without_episodes_are_rejected():
    with pytest.raises(ValueError, match="consecutive"):
        make_trainer(positives="sequence", demonstrations=make_random_batches())
    with pytest.raises(ValueError, match="consecutive"):
        make_adversarial_trainer(SCILGAIL, positives="sequence")
