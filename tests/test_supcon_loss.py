"""SupConLoss against a float64 reference loop and pytorch-metric-learning."""

import math

import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st
from pytorch_metric_learning import losses as pml_losses

from scil_imitation import SupConLoss
from scil_imitation.objectives.losses import split_anchors
from tests.helpers import compute_supcon_reference


def compute_value_and_gradient(loss, embeddings, *args):
    embeddings = embeddings.clone().requires_grad_()
    value = loss(embeddings, *args)
    return value.detach().double(), th.autograd.grad(value, embeddings)[0].double()


@pytest.mark.parametrize("temperature", [0.005, 0.01, 0.07, 1.0])
@pytest.mark.parametrize("n_classes", [4, 200])
def test_loss_matches_float64_reference(temperature, n_classes):
    embeddings = th.randn(256, 96)
    labels = th.randint(n_classes, (256,))
    th.testing.assert_close(
        compute_value_and_gradient(SupConLoss(temperature), embeddings, labels),
        compute_value_and_gradient(
            compute_supcon_reference, embeddings, labels.tolist(), temperature
        ),
        rtol=0,
        atol=1e-4,
    )


@given(
    st.lists(st.integers(-2, 3), min_size=2, max_size=12),
    st.integers(2, 6),
    st.floats(0.02, 2),
    st.floats(1e-3, 1e3),
)
def test_small_batches_match_reference_at_any_scale(labels, width, temperature, scale):
    embeddings = scale * th.randn(len(labels), width, dtype=th.float64)
    actual = compute_value_and_gradient(SupConLoss(temperature), embeddings, th.tensor(labels))

    def compute_reference(rows):
        return compute_supcon_reference(rows, labels, temperature) + 0 * rows.sum()

    th.testing.assert_close(actual, compute_value_and_gradient(compute_reference, embeddings))


@pytest.mark.parametrize("temperature", [0.07, 0.5])
def test_loss_matches_pytorch_metric_learning_when_every_anchor_has_a_positive(temperature):
    embeddings = th.randn(60, 16)
    labels = th.arange(60) % 5
    th.testing.assert_close(
        compute_value_and_gradient(SupConLoss(temperature, temperature), embeddings, labels),
        compute_value_and_gradient(pml_losses.SupConLoss(temperature), embeddings, labels),
        rtol=1e-4,
        atol=1e-6,
    )


@pytest.mark.parametrize("labels", [[0, 1, 1, 3], [2, 2, 2, 2], [0, 1, 2, 3]])
def test_sparse_labels_match_reference_with_finite_gradient(labels):
    embeddings = th.randn(4, 8)
    value, gradient = compute_value_and_gradient(SupConLoss(), embeddings, th.tensor(labels))
    assert value.item() == pytest.approx(
        compute_supcon_reference(embeddings, labels).item(), abs=1e-5
    )
    assert gradient.isfinite().all()


def test_chunked_loss_matches_pytorch_metric_learning():
    embeddings = th.randn(1700, 24)
    labels = th.arange(1700) % 11
    assert len(split_anchors(1700)) > 1
    th.testing.assert_close(
        compute_value_and_gradient(lambda *args: 3 * SupConLoss()(*args), embeddings, labels),
        compute_value_and_gradient(
            lambda *args: 3 * pml_losses.SupConLoss(0.07)(*args), embeddings, labels
        ),
        rtol=1e-4,
        atol=1e-7,
    )


def test_single_sample_has_zero_loss_and_gradient():
    value, gradient = compute_value_and_gradient(SupConLoss(), th.randn(1, 8), th.tensor([0]))
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e-9])
def test_near_zero_embedding_has_bounded_gradient(scale):
    embeddings = th.rand(8, 16)
    embeddings[3] *= scale
    _, gradient = compute_value_and_gradient(SupConLoss(), embeddings, th.arange(8) % 2)
    assert gradient.abs().max() < 1 / 0.07


@pytest.mark.parametrize("dtype", [th.float16, th.bfloat16])
def test_half_precision_loss_is_computed_in_fp32(dtype):
    embeddings = (300 * th.randn(32, 64)).to(dtype)
    labels = th.arange(32) % 3
    with th.autocast("cpu", dtype):
        value = SupConLoss(0.01)(embeddings, labels)
    assert value.dtype == th.float32
    assert value.item() == pytest.approx(
        compute_supcon_reference(embeddings, labels, 0.01).item(), abs=1e-4
    )


def test_identical_embeddings_give_log_of_batch_size_minus_one():
    assert SupConLoss()(th.ones(10, 4), th.arange(10) % 2).item() == pytest.approx(math.log(9))


def test_invalid_temperature_and_label_shape_raise():
    with pytest.raises(ValueError, match="temperature=0"):
        SupConLoss(0)
    with pytest.raises(ValueError, match=r"labels of shape \(4, 2\)"):
        SupConLoss()(th.randn(4, 8), th.zeros(4, 2))
