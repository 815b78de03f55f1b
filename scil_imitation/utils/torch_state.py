"""Helpers for torch's state: random generators, module buffers and modes, and devices."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch as th
from torch import nn

from scil_imitation.utils.frozen_modules import get_frozen_module_names, set_frozen_module_names

_Input = TypeVar("_Input")
_Output = TypeVar("_Output")


def is_accelerator(device: th.device) -> bool:
    """Return whether reading a tensor of `device` on the host waits for queued kernels."""
    return device.type != "cpu"


class DeviceConstant:
    """An array that is copied to each device once, so that an update makes no host transfer."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self._tensors: dict[th.device, th.Tensor] = {}

    def __reduce__(self) -> tuple[type, tuple[np.ndarray]]:
        return DeviceConstant, (self.values,)

    def get(self, device: th.device) -> th.Tensor:
        """Return the values as a tensor on `device`, which callers must not modify."""
        if th.compiler.is_compiling():
            # A tensor that is created during tracing holds no data, and must not be kept.
            return th.tensor(self.values, device=device)
        if device not in self._tensors:
            with th.inference_mode(False):
                self._tensors[device] = th.tensor(self.values, device=device)
        return self._tensors[device]


def fork_rng(device: th.device) -> contextlib.AbstractContextManager[None]:
    """Return a context manager that restores the CPU's and `device`'s generators on exit."""
    return th.random.fork_rng(devices=[device] if device.type == "cuda" else [])


def apply_with_shared_rng(
    transform: Callable[[_Input], _Output], items: Sequence[_Input], device: th.device
) -> list[_Output]:
    """Apply `transform` to each item, starting from the same random state each time.

    An observation and its successors thus get the same augmentation. The generators advance as
    for one call.
    """
    results = []
    for item in items[:-1]:
        with fork_rng(device):
            results.append(transform(item))
    return [*results, transform(items[-1])]


@contextlib.contextmanager
def use_seeded_rng(rng: np.random.Generator, device: th.device) -> Iterator[None]:
    """Seed torch from `rng` within the context: weight initialisation, dropout and shuffling."""
    with fork_rng(device):
        seed_generators(int(rng.integers(2**63)), device)
        yield


def seed_generators(seed: int, device: th.device) -> None:
    """Seed the CPU's generator and the device's. `torch.manual_seed` would seed every GPU's."""
    th.default_generator.manual_seed(seed)
    if device.type == "cuda":
        th.cuda.default_generators[device.index or 0].manual_seed(seed)


@contextlib.contextmanager
def preserve_module_state(module: nn.Module, device: th.device) -> Iterator[None]:
    """Disable gradients, and restore the generators and `module`'s buffers on exit.

    A repeated forward pass after the context therefore gives the same outputs.
    """
    snapshot = BufferSnapshot(module.modules())
    try:
        with fork_rng(device), th.no_grad():
            yield
    finally:
        # Autocast would otherwise reuse the weights it cast here, which carry no gradient.
        th.clear_autocast_cache()
        snapshot.restore()


class BufferSnapshot:
    """A copy of the modules' own buffers, such as BatchNorm's running statistics."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._copies = [
            (module, name, buffer.clone())
            for module in modules
            for name, buffer in module.named_buffers(recurse=False)
        ]

    def restore(self) -> None:
        """Copy the saved values into the buffers."""
        for module, name, values in self._copies:
            module.get_buffer(name).copy_(values)

    def restore_where(self, condition: th.Tensor) -> None:
        """Restore the buffers if the boolean scalar `condition` holds, without a host read."""
        for module, name, values in self._copies:
            buffer = module.get_buffer(name)
            th.where(condition, values, buffer, out=buffer)


@contextlib.contextmanager
def disable_distribution_validation() -> Iterator[None]:
    """Disable the argument validation of torch's distributions, which is slow and untraceable."""
    was_enabled = th.distributions.Distribution._validate_args
    th.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        th.distributions.Distribution.set_default_validate_args(was_enabled)


class TrainingMode:
    """Restores a module's training mode after `predict`, except for frozen submodules."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._frozen_names = get_frozen_module_names(module)
        self.restore()

    def restore(self) -> None:
        """Put the module in training mode if it is in evaluation mode."""
        if not self._module.training:
            set_frozen_module_names(self._module, self._frozen_names)


def keep_freed_memory() -> None:
    """Raise glibc's trim threshold, so that each update's activations cause no new page faults.

    glibc retains twice the size of the largest freed block, for blocks of up to 32 MiB (see
    mallopt(3)). This block is never written, so it costs nothing under any allocator.
    """
    th.empty(31 * 2**20, dtype=th.uint8)
