"""Data-parallel training under `torchrun`. In a single process, every function is a no-op."""

import os
import warnings
from collections.abc import Iterable
from typing import TypeVar

import torch as th
from stable_baselines3.common.utils import get_device
from torch import distributed as dist

Value = TypeVar("Value")


def init_process_group(device: str | th.device) -> th.device:
    """Return this process's device. Under `torchrun`, first initialise the process group."""
    resolved = get_device(device)
    if dist.is_available() and dist.is_torchelastic_launched():
        if resolved.type == "cuda" and resolved.index is None:
            resolved = th.device("cuda", int(os.environ["LOCAL_RANK"]))
            th.cuda.set_device(resolved)
        if not dist.is_initialized():
            dist.init_process_group("nccl" if resolved.type == "cuda" else "gloo")
    return resolved


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


def broadcast_object(value: Value) -> Value:
    """Return the `value` of rank 0."""
    values = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def broadcast_tensors(tensors: Iterable[th.Tensor]) -> None:
    """Overwrite each tensor with that of rank 0."""
    if get_world_size() > 1:
        for tensor in tensors:
            dist.broadcast(tensor.detach(), 0)


def all_gather(rows: th.Tensor) -> th.Tensor:
    """Return the (N, ...) `rows` of all ranks as (world size * N, ...), differentiably."""
    if get_world_size() == 1:
        return rows
    # Not every build of torch has this module.
    from torch.distributed.nn import functional

    with warnings.catch_warnings():
        # The replacement that torch 2.13 suggests is private, and absent from earlier releases.
        warnings.simplefilter("ignore", FutureWarning)
        return th.cat(functional.all_gather(rows.contiguous()))


def average_gradients(parameters: Iterable[th.Tensor], loss: th.Tensor) -> th.Tensor:
    """Average the gradients over all ranks in place, and return the mean of the scalar `loss`."""
    if get_world_size() == 1:
        return loss
    gradients = [weight.grad for weight in parameters if weight.grad is not None]
    flat = th.cat([tensor.flatten() for tensor in [*gradients, loss]]) / get_world_size()
    dist.all_reduce(flat)
    averages = flat[:-1].split([gradient.numel() for gradient in gradients])
    for gradient, average in zip(gradients, averages, strict=True):
        gradient.copy_(average.view(gradient.shape))
    return flat[-1]
