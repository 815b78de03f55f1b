"""`SupCon` and `attach_loss`, used outside this package's trainers."""

import pytest
import torch as th
from gymnasium import spaces

from examples import own_trainer
from scil_imitation import attach_loss, objectives
from tests.helpers import compute_supcon_reference


def test_example_reduces_supcon_loss():
    losses = []
    for weight in (0, 1):
        encoder, observations, actions = own_trainer.train(weight)
        losses.append(compute_supcon_reference(encoder(observations[:64]), actions[:64]))
    assert losses[1] < 0.9 * losses[0]


def test_attach_loss_changes_gradient_but_not_values():
    x = th.tensor([1.0, 2.0], requires_grad=True)
    values = attach_loss(3 * x, x.square().sum())
    (10 * values.sum()).backward()
    assert values.tolist() == [3, 6]
    assert x.grad.tolist() == [32, 34]


@pytest.mark.parametrize(
    ("space", "actions"),
    [
        (spaces.Discrete(3), [0.5, 1.0]),
        (spaces.Discrete(3), [0, 3]),
        (spaces.Box(-1, 1, (1,)), [[0.0], [th.nan]]),
    ],
)
def test_supcon_rejects_actions_outside_space(space, actions):
    with pytest.raises(ValueError, match="action"):
        objectives.SupCon(space)(th.eye(2), th.tensor(actions))
