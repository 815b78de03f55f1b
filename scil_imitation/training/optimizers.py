"""Optimiser settings and learning-rate schedules."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch as th
from torch.optim.lr_scheduler import LambdaLR

from scil_imitation.training.presets import TrainingPreset


def enable_fused_kernel(
    optimizer_cls: type[th.optim.Optimizer], kwargs: Mapping[str, object]
) -> Mapping[str, object]:
    """Return `kwargs` with `fused=True` for Adam and AdamW, unless they select another kernel."""
    selects_implementation = kwargs.keys() & {"fused", "foreach", "differentiable"}
    if optimizer_cls in (th.optim.Adam, th.optim.AdamW) and not selects_implementation:
        return {**kwargs, "fused": True}
    return kwargs


def select_optimizer(
    optimizer_cls: type[th.optim.Optimizer], kwargs: Mapping[str, object], preset: TrainingPreset
) -> tuple[type[th.optim.Optimizer], Mapping[str, object]]:
    """Return the class and arguments of the optimiser, with the preset's learning rate for Adam.

    Adam becomes AdamW if the preset has weight decay or a schedule. Other classes are unchanged.
    """
    if optimizer_cls not in (th.optim.Adam, th.optim.AdamW):
        return optimizer_cls, kwargs
    if preset.weight_decay or preset.lr_schedule != "constant":
        optimizer_cls = th.optim.AdamW
    return optimizer_cls, enable_fused_kernel(optimizer_cls, {"lr": preset.learning_rate, **kwargs})


def has_scheduler(optimizer: th.optim.Optimizer) -> bool:
    """Return whether one of torch's learning-rate schedulers has been attached to `optimizer`."""
    return "initial_lr" in optimizer.param_groups[0]


@contextlib.contextmanager
def schedule_learning_rate(
    optimizer: th.optim.Optimizer,
    schedule: Callable[[int, int], float],
    base_learning_rates: Sequence[float],
    *,
    start: int,
    length: int,
) -> Iterator[LambdaLR]:
    """Yield a scheduler at update `start` of `length`, and restore the base rates afterwards.

    `LambdaLR` computes each rate from the update's index alone, so a resumed run is exact. torch's
    linear and cosine schedulers are recursive, and would round differently.
    """
    groups = optimizer.param_groups
    user_initial_rates = [group.get("initial_lr") for group in groups]
    for group, rate in zip(groups, base_learning_rates, strict=True):
        group["initial_lr"] = rate

    def compute_factor(index: int) -> float:
        # The scheduler also steps after the last update, where `schedule` need not be defined.
        return schedule(index, length) if index < length else 1.0

    try:
        with warnings.catch_warnings():
            # Raised when a resumed run's scheduler starts past index 0.
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            scheduler = LambdaLR(optimizer, compute_factor, last_epoch=start - 1)
        yield scheduler
    finally:
        for group, rate, initial_rate in zip(
            groups, base_learning_rates, user_initial_rates, strict=True
        ):
            group["lr"] = rate
            del group["initial_lr"]
            if initial_rate is not None:
                group["initial_lr"] = initial_rate
