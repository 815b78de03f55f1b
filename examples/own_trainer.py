"""SupCon as an auxiliary loss in a custom PyTorch training loop."""

import gymnasium as gym
import numpy as np
import torch as th
from torch import nn

from scil_imitation.objectives import SupCon


def train(supcon_weight: float) -> tuple[nn.Module, th.Tensor, th.Tensor]:
    """Train a classifier on synthetic CartPole states, with cross-entropy plus SupCon.

    Args:
        supcon_weight: The weight of the SupCon loss.

    Returns:
        The encoder, the observations of shape (512, 4), and the actions of shape (512,).
    """
    th.manual_seed(0)
    observations = th.randn(512, 4)
    # The expert pushes the cart in the direction in which the pole is falling.
    actions = (observations[:, 2] + 0.5 * observations[:, 3] > 0).long()
    encoder = nn.Sequential(nn.Linear(4, 32), nn.Tanh())
    head = nn.Linear(32, 2)
    optimizer = th.optim.Adam([*encoder.parameters(), *head.parameters()], lr=0.01)
    supcon = SupCon(gym.spaces.Discrete(2))
    for indices in np.random.default_rng(0).integers(512, size=(200, 64)):
        embeddings = encoder(observations[indices])
        loss = nn.functional.cross_entropy(head(embeddings), actions[indices])
        loss = loss + supcon_weight * supcon(embeddings, actions[indices])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return encoder, observations, actions


if __name__ == "__main__":
    encoder, observations, actions = train(supcon_weight=1)
    print(SupCon(gym.spaces.Discrete(2)).metrics(encoder(observations), actions))
