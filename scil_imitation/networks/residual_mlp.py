"""Gated residual blocks for vector inputs."""

import torch as th
from torch import nn
from torch.nn import functional as F


class GatedResidualBlock(nn.Module):
    """Adds a SwiGLU layer (Shazeer, 2020) of the layer-normalised input to the (N, width) input.

    The gate multiplies features, as a change of coordinate frame does.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        # This size gives about as many weights as two (width, width) layers.
        hidden_size = max(1, 2 * width // 3)
        self.norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 2 * hidden_size)
        self.project = nn.Linear(hidden_size, width)

    def forward(self, hidden: th.Tensor) -> th.Tensor:
        gates, values = self.expand(self.norm(hidden)).chunk(2, dim=-1)
        return hidden + self.project(F.silu(gates) * values)
