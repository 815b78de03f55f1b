"""Timing cases for the contrastive loss in isolation."""

from collections.abc import Iterator
from functools import partial

import torch as th

from benchmarks.timing.runner import TimingCase, Workload, WorkloadPair
from scil_imitation import SupConLoss


def make_loss_workload(loss: th.nn.Module, batch_size: int) -> Workload:
    """Return a forward and backward pass on random embeddings of shape (batch_size, 512)."""
    embeddings = th.randn(batch_size, 512, requires_grad=True)
    labels = th.randint(18, (batch_size,))
    return lambda: loss(embeddings, labels).backward()


def generate_loss_cases() -> Iterator[TimingCase]:
    """`SupConLoss`, forward and backward, on 512 features in 18 classes."""
    from pytorch_metric_learning import losses as pml_losses

    def prepare(batch_size: int) -> WorkloadPair:
        return (
            make_loss_workload(pml_losses.SupConLoss(0.07), batch_size),
            make_loss_workload(SupConLoss(), batch_size),
        )

    for batch_size in (32, 256, 4096):
        name = f"Batch {batch_size:,}"
        yield TimingCase(name, "pytorch-metric-learning", partial(prepare, batch_size))
