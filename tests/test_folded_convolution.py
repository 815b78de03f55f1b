"""`folded_convolution.encode` matches the extractor's `forward`, in outputs and gradients."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from scil_imitation.networks import folded_convolution
from scil_imitation.networks.extractors import ImageExtractor
from tests.helpers import IMAGE_SPACE, sample_space


def assert_encode_matches_forward(extractor, frames):
    extractor.double()
    actual = folded_convolution.encode(extractor, frames, 1 / 255, th.float64)
    expected = extractor(frames.double() / 255)
    grad_output = th.randn_like(expected)
    parameters = list(extractor.parameters())
    th.testing.assert_close(actual, expected)
    th.testing.assert_close(
        th.autograd.grad(actual, parameters, grad_output),
        th.autograd.grad(expected, parameters, grad_output),
    )


@given(st.integers(1, 5), st.integers(36, 70), st.integers(36, 70), st.integers(1, 3))
def test_encode_matches_nature_cnn_at_any_size(channels, height, width, batch_size):
    space = spaces.Box(0, 255, (channels, height, width), np.uint8)
    assert_encode_matches_forward(NatureCNN(space, 8), th.tensor(sample_space(space, batch_size)))


@pytest.mark.parametrize("shape", [(4, 84, 84), (45, 38, 3), (40, 40), (2, 37, 41, 3)])
@pytest.mark.parametrize("network", ["deep", "pooled", "nature"])
def test_encode_matches_image_extractor_in_any_layout(shape, network):
    space = spaces.Box(0, 255, shape, np.uint8)
    extractor = ImageExtractor(space, network)
    extractor.standardize.fit(lambda: [th.tensor(sample_space(space, 3, seed=1)).sqrt() / 16])
    assert_encode_matches_forward(extractor, th.tensor(sample_space(space, 2)))


def test_bf16_is_close_to_fp32():
    extractor = NatureCNN(IMAGE_SPACE)
    frames = th.tensor(sample_space(IMAGE_SPACE, 8))
    with th.autocast("cpu", th.bfloat16):
        actual = folded_convolution.encode(extractor, frames, 1 / 255, th.bfloat16)
    expected = extractor(frames / 255)
    assert actual.dtype == th.bfloat16
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    "modify",
    [
        lambda net: net.cnn.__setitem__(1, nn.Tanh()),
        lambda net: net.cnn.__setitem__(0, nn.Conv2d(3, 32, 8, 4, padding=1)),
        lambda net: net.linear.append(nn.Dropout()),
        lambda net: net.cnn[2].register_forward_hook(lambda *_: None),
        lambda net: nn.utils.parametrizations.spectral_norm(net.cnn[0]),
    ],
)
def test_can_encode_rejects_modified_network(modify):
    extractor = NatureCNN(IMAGE_SPACE)
    assert folded_convolution.can_encode(extractor)
    modify(extractor)
    assert not folded_convolution.can_encode(extractor)
