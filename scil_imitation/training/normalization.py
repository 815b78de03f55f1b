"""Recomputation of BatchNorm's running statistics for weights that were not trained with them."""

import math
from collections.abc import Iterator

import numpy as np
import torch as th
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from scil_imitation.data.batches import Batch
from scil_imitation.data.shuffled_loader import ShuffledLoader
from scil_imitation.data.sources import Loader
from scil_imitation.policies.actor import Actor
from scil_imitation.training import distributed
from scil_imitation.utils import torch_state

_SAMPLE_COUNT = 2048
_MIN_BATCH_SIZE = 64


def find_tracking_layers(module: nn.Module) -> list[_NormBase]:
    """Return the normalisation layers whose running statistics a training pass updates."""
    return [
        layer
        for layer in module.modules()
        if isinstance(layer, _NormBase) and layer.training and layer.track_running_stats
    ]


@th.no_grad()
def recompute_running_statistics(actor: Actor, loader: Loader, rng: np.random.Generator) -> None:
    """Set each unfrozen layer's running statistics to their mean over batches from `loader`.

    Unlike `torch.optim.swa_utils.update_bn`, this leaves frozen layers and the critic's layers
    unchanged, and disables dropout as inference does.
    """
    policy = actor.policy
    momenta = {layer: layer.momentum for layer in find_tracking_layers(policy)}
    if not momenta:
        return
    modes = {module: module.training for module in policy.modules()}
    try:
        for module in modes:
            module.training = module in momenta
        with torch_state.use_seeded_rng(rng, policy.device):
            for batch_count, batch in enumerate(_sample_batches(loader, rng), start=1):
                for layer in momenta:
                    layer.momentum = 1 / batch_count
                actor(batch.to(policy.device))
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum
        for module, mode in modes.items():
            module.training = mode
    distributed.broadcast_tensors(policy.buffers())


def _sample_batches(loader: Loader, rng: np.random.Generator) -> Iterator[Batch]:
    if not isinstance(loader, ShuffledLoader):
        return loader.sample()
    size = max(loader.size, _MIN_BATCH_SIZE)
    return (loader.sample_batch(rng, size) for _ in range(math.ceil(_SAMPLE_COUNT / size)))
