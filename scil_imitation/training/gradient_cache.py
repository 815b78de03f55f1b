"""Gradient caching (Gao et al., 2021): a contrastive loss over a batch of several minibatches."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch as th
from torch import nn

from scil_imitation.utils.torch_state import preserve_module_state

Minibatch = TypeVar("Minibatch")


class GradientCache(Generic[Minibatch]):
    """Holds the whole batch's embeddings, and the gradient of a loss with respect to them.

    First back-propagate a loss of `embeddings`. Then embed each minibatch again, with gradients,
    and back-propagate `compute_surrogate_loss`. Only one minibatch's activations exist at a time.

    Args:
        module: What `embed` runs. Its buffers and the random state are left unchanged, so that
            the second pass repeats the first.
        embed: Maps a minibatch to its (N, D) embeddings.
        minibatches: The parts of the batch, of equal size.
        device: The module's device.

    Attributes:
        embeddings: A (len(minibatches) * N, D) leaf tensor.
    """

    def __init__(
        self,
        module: nn.Module,
        embed: Callable[[Minibatch], th.Tensor],
        minibatches: Sequence[Minibatch],
        device: th.device,
    ) -> None:
        with preserve_module_state(module, device):
            parts = [embed(minibatch).detach() for minibatch in minibatches]
        self.embeddings = th.cat(parts).requires_grad_()
        self._minibatch_count = len(minibatches)

    def compute_surrogate_loss(self, index: int, embeddings: th.Tensor) -> th.Tensor:
        """Return a scalar whose gradient for minibatch `index`'s embeddings is the cached one."""
        if self.embeddings.grad is None:
            return embeddings.new_zeros(())
        return (embeddings * self.embeddings.grad.chunk(self._minibatch_count)[index]).sum()
