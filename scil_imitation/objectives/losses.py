"""The supervised contrastive loss, in chunks of anchors, so that memory is linear in batch size."""

from collections.abc import Callable
from typing import Protocol

import torch as th
from torch import nn
from torch.nn import functional as F

from scil_imitation.utils.argument_checks import require_positive
from scil_imitation.utils.precision import set_autocast_dtype

Positives = Callable[[slice], th.Tensor]
"""Maps a slice of anchors to their rows of the (N, N) mask of positive pairs.

The mask is boolean, or holds weights of which each row's largest is 1.
"""

_MIN_NORM = 1e-6
# A finite substitute for -inf, which would give NaN in a batch of one.
_MASKED_LOGIT = -1e30
_PAIR_CHUNK_SIZE = 2**21
_MIN_ANCHOR_CHUNK_SIZE = 256


class _AutogradContext(Protocol):
    """The members of an autograd function's `ctx` that this module uses."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[th.Tensor, ...]
    loss_gradient: th.Tensor

    def save_for_backward(self, *tensors: th.Tensor) -> None: ...


def _compute_rows_and_norms(embeddings: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """Return (N, D) rows in at least fp32, and their (N, 1) norms, with 1 for a near-zero norm."""
    rows = embeddings.flatten(1).to(th.promote_types(embeddings.dtype, th.float32))
    # Clamping the norm instead would give a zero row a gradient of 1 / epsilon.
    return rows, F.threshold(th.linalg.vector_norm(rows, dim=1, keepdim=True), _MIN_NORM, 1.0)


def normalize_rows(embeddings: th.Tensor) -> th.Tensor:
    """Return L2-normalised (N, D) rows in at least fp32. Near-zero rows are left unscaled."""
    return th.div(*_compute_rows_and_norms(embeddings))


def split_anchors(batch_size: int, n_anchors: int | None = None) -> list[slice]:
    """Split the anchors into chunks, to bound the size of their rows of an (N, N) matrix.

    Args:
        batch_size: N.
        n_anchors: The number of leading rows that are anchors; by default all.
    """
    chunk_size = max(_MIN_ANCHOR_CHUNK_SIZE, _PAIR_CHUNK_SIZE // batch_size)
    end = n_anchors or batch_size
    return [slice(start, min(start + chunk_size, end)) for start in range(0, end, chunk_size)]


def fill_diagonal(pairs: th.Tensor, anchors: slice, value: float) -> th.Tensor:
    """Set the diagonal to `value` in `pairs`, the `anchors` rows of an (N, N) matrix, in place."""
    pairs.diagonal(anchors.start).fill_(value)
    return pairs


def match_labels(labels: th.Tensor) -> Positives:
    """Return the SCIL paper's positives for (N,) labels: other samples with the anchor's label."""
    return lambda anchors: fill_diagonal(labels[anchors, None] == labels, anchors, False)


class _SupConSum(th.autograd.Function):
    """The sum of the anchors' losses.

    `forward` computes the gradient with each chunk, so that no similarities are saved.
    """

    @staticmethod
    def forward(
        ctx: _AutogradContext,
        embeddings: th.Tensor,
        positives: Positives,
        temperature: float,
        n_anchors: int,
    ) -> th.Tensor:
        rows, norms = _compute_rows_and_norms(embeddings)
        vectors = rows / norms
        total = vectors.new_zeros(())
        gradient = th.zeros_like(vectors)
        scaled = vectors / temperature
        for anchors in split_anchors(len(vectors), n_anchors):
            logits = fill_diagonal(vectors[anchors] @ scaled.T, anchors, _MASKED_LOGIT)
            log_probs = logits.log_softmax(dim=1)
            weights = logits.copy_(positives(anchors))
            positive_counts = weights.sum(dim=1, keepdim=True)
            weights /= positive_counts.clamp(min=1)
            total = total - weights.flatten() @ log_probs.flatten()
            if ctx.needs_input_grad[0]:
                logit_gradients = log_probs.exp_().mul_(positive_counts.clamp_(max=1)).sub_(weights)
                gradient[anchors].addmm_(logit_gradients, scaled)
                gradient.addmm_(logit_gradients.T, scaled[anchors])
        if ctx.needs_input_grad[0]:
            # Normalising removes the radial component of each row's gradient.
            radial = (gradient * vectors).sum(dim=1, keepdim=True)
            gradient.addcmul_(vectors, radial, value=-1).div_(norms)
            ctx.save_for_backward(gradient.reshape(embeddings.shape))
        return total

    @staticmethod
    @th.autograd.function.once_differentiable
    def backward(
        ctx: _AutogradContext, grad_output: th.Tensor
    ) -> tuple[th.Tensor, None, None, None]:
        return grad_output * ctx.saved_tensors[0], None, None, None


class SupConLoss(nn.Module):
    """SupCon as the SCIL paper uses it: one view of each sample, and no projection head.

    With `s = cosine / temperature`, the loss of anchor i is the mean, over the other samples p
    with i's label, of `-log(exp(s_ip) / sum over k != i of exp(s_ik))`. An anchor with no
    positive counts as 0. The mean over all anchors is scaled by `temperature / base_temperature`.

    Args:
        temperature: The divisor of the cosine similarities.
        base_temperature: The temperature at which the scale factor is 1.
    """

    def __init__(self, temperature: float = 0.07, base_temperature: float = 0.07) -> None:
        super().__init__()
        require_positive("temperature", temperature)
        require_positive("base_temperature", base_temperature)
        self.temperature = temperature
        self.base_temperature = base_temperature

    def forward(self, embeddings: th.Tensor, labels: th.Tensor) -> th.Tensor:
        """Return the scalar loss of (N, D) `embeddings`, of any norm, and their N `labels`.

        Raises:
            ValueError: If the batch is empty or the shapes do not match.
        """
        if embeddings.ndim < 2 or not 0 < len(embeddings) == labels.numel():
            raise ValueError(
                f"Got embeddings of shape {tuple(embeddings.shape)} and labels of shape "
                f"{tuple(labels.shape)}: pass (N, D) embeddings and N labels, with N at least 1. "
                "ActionDiscretizer turns actions into labels."
            )
        return self.compute_with_positives(
            embeddings, match_labels(labels.flatten().to(embeddings.device))
        )

    def compute_with_positives(
        self, embeddings: th.Tensor, positives: Positives, n_anchors: int | None = None
    ) -> th.Tensor:
        """Return the scalar loss for an arbitrary mask of positive pairs.

        Args:
            embeddings: Shape (N, D).
            positives: The mask.
            n_anchors: The number of leading rows that are anchors; by default all.
        """
        n_anchors = n_anchors or len(embeddings)
        with set_autocast_dtype(th.float32, embeddings.device):
            total = _SupConSum.apply(embeddings, positives, self.temperature, n_anchors)
            return total * (self.temperature / self.base_temperature / n_anchors)


class _AttachedLoss(th.autograd.Function):
    """The identity on `values`, whose backward pass gives `loss` a gradient of 1."""

    @staticmethod
    def forward(ctx: _AutogradContext, values: th.Tensor, loss: th.Tensor) -> th.Tensor:
        ctx.loss_gradient = th.ones_like(loss)
        return values.clone()

    @staticmethod
    def backward(ctx: _AutogradContext, grad_output: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return grad_output, ctx.loss_gradient


def attach_loss(values: th.Tensor, loss: th.Tensor) -> th.Tensor:
    """Return `values`, such that back-propagating through them back-propagates `loss` too.

    This adds a loss term to a trainer that has no hook for one.

    Args:
        values: A tensor that the trainer back-propagates through once per update.
        loss: The scalar to add to the trainer's loss.
    """
    return _AttachedLoss.apply(values, loss)
