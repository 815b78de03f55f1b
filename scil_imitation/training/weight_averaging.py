"""Polynomial-decay averaging of the weights (Shamir and Zhang, 2013)."""

import torch as th
from torch import nn

from scil_imitation.training.state import AveragingState

# The average lags behind the last weights by about this fraction of the updates in it.
_LAG_FRACTION = 0.1


class WeightAverage:
    """A running average of a module's trainable parameters, which needs no length of the run.

    If the module still holds the average of an earlier run, the constructor restores the
    unaveraged weights, so that the optimiser continues from its own last iterate.
    """

    @th.no_grad()
    def __init__(self, module: nn.Module, state: AveragingState) -> None:
        self._weights: list[th.Tensor] = [w for w in module.parameters() if w.requires_grad]
        self._state = state
        state.average = [tensor.to(self._weights[0].device) for tensor in state.average]
        is_valid = [t.shape for t in state.average] == [w.shape for w in self._weights]
        if state.unaveraged:
            is_valid = is_valid and all(map(th.equal, state.average, self._weights))
            if is_valid:
                self.restore()
            state.unaveraged = []
        elif state.count == 0:
            is_valid = False
        if not is_valid:
            state.average = self._clone_weights()
            state.count = 0

    @th.no_grad()
    def update(self) -> None:
        """Add the module's current weights to the average."""
        state = self._state
        th._foreach_lerp_(state.average, self._weights, 1 / (1 + _LAG_FRACTION * state.count))
        state.count += 1

    @th.no_grad()
    def apply(self) -> None:
        """Replace the module's weights with their average."""
        self._state.unaveraged = self._clone_weights()
        th._foreach_copy_(self._weights, self._state.average)

    @th.no_grad()
    def restore(self) -> None:
        """Undo `apply`."""
        th._foreach_copy_(self._weights, self._state.unaveraged)
        self._state.unaveraged = []

    def _clone_weights(self) -> list[th.Tensor]:
        return [weight.detach().clone() for weight in self._weights]
