"""`ConvGlobalMaxPool` matches a dense convolution and maximum, in outputs and gradients."""

import pytest
import torch as th
from torch.nn import functional as F

from scil_imitation.networks.pooling import ConvGlobalMaxPool


@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (5, 8, 3, 7), (2, 64, 22, 16)])
@pytest.mark.parametrize("memory_format", [th.contiguous_format, th.channels_last])
@pytest.mark.parametrize("nonzero_fraction", [0.0, 0.5])
def test_conv_global_max_pool_matches_conv2d_and_amax(shape, memory_format, nonzero_fraction):
    layer = ConvGlobalMaxPool(shape[1], 12).double()
    feature_map = th.randn(shape).double().contiguous(memory_format=memory_format).requires_grad_()
    actual = layer(feature_map)
    expected = F.conv2d(feature_map, layer.weight, layer.bias).amax(dim=(2, 3))
    grad_output = th.randn_like(expected).where(th.rand_like(expected) < nonzero_fraction, 0)
    inputs = [feature_map, *layer.parameters()]
    th.testing.assert_close(actual, expected)
    th.testing.assert_close(layer.eval()(feature_map), expected)
    th.testing.assert_close(
        th.autograd.grad(actual, inputs, grad_output),
        th.autograd.grad(expected, inputs, grad_output),
    )
