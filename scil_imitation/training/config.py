"""Typed and validated settings of the loss and of one call of `train`."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

import torch as th
from imitation.algorithms.bc import BCTrainingMetrics
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from scil_imitation.type_aliases import PathLike, TensorObs
from scil_imitation.utils.argument_checks import require_count

Schedule = str | Callable[[float], float]
Criterion = str | Callable[[ActorCriticPolicy], float] | None
StoredArguments = dict[str, int | bool | str | None]

CRITERION_SIGNS = {
    "validation_loss": -1,
    "validation_error": -1,
    "validation_accuracy": 1,
    "return": 1,
}
"""For each named criterion, the sign that makes a higher score better."""

_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda remaining: 1.0,
    "linear": lambda remaining: remaining,
    "cosine": lambda remaining: (1 - math.cos(math.pi * remaining)) / 2,
}
_SCHEDULES["warmup_cosine"] = _SCHEDULES["cosine"]
_WARMUP_FRACTION = 0.03
# The arguments of `train` that a checkpoint holds, unless their value is a function.
_STORED_ARGUMENTS = (
    "n_epochs",
    "n_batches",
    "log_interval",
    "log_rollouts_n_episodes",
    "progress_bar",
    "lr_schedule",
    "keep_best",
    "patience",
    "checkpoint_interval",
)


class LossCalculator(Protocol):
    """The interface of imitation's `BehaviorCloningLossCalculator`."""

    def __call__(
        self, policy: ActorCriticPolicy, obs: TensorObs, acts: th.Tensor, /
    ) -> BCTrainingMetrics: ...


@dataclasses.dataclass
class LossConfig:
    """The prediction loss and its weight. Each update reads them, so a callback may change them."""

    calculator: LossCalculator
    prediction_weight: float


@dataclasses.dataclass(kw_only=True)
class TrainConfig:
    """The arguments of `SCILBC.train`. A resumed run can do without those that have a default."""

    n_epochs: int | None
    n_batches: int | None
    on_epoch_end: Callable[[], None] | None = None
    on_batch_end: Callable[[], None] | None = None
    log_interval: int
    log_rollouts_venv: VecEnv | None = None
    log_rollouts_n_episodes: int
    progress_bar: bool
    lr_schedule: Schedule
    keep_best: Criterion
    patience: int | None
    checkpoint_path: PathLike | None = None
    checkpoint_interval: int

    def __post_init__(self) -> None:
        if (self.n_epochs is None) == (self.n_batches is None):
            raise ValueError(
                f"Got n_epochs={self.n_epochs} and n_batches={self.n_batches}: "
                "pass exactly one of them."
            )
        length_name = "n_batches" if self.n_epochs is None else "n_epochs"
        require_count(length_name, getattr(self, length_name), minimum=0)
        require_count("log_interval", self.log_interval)
        require_count("checkpoint_interval", self.checkpoint_interval)
        _check_name_or_function("lr_schedule", self.lr_schedule, list(_SCHEDULES))
        if self.patience is not None:
            require_count("patience", self.patience)
            self.keep_best = self.keep_best or "validation_loss"
        _check_name_or_function("keep_best", self.keep_best, [None, *CRITERION_SIGNS])
        if self.keep_best == "return" and not self.has_rollouts:
            raise ValueError("keep_best='return' needs rollouts: pass log_rollouts_venv.")
        if self.checkpoint_path is not None:
            self.checkpoint_path = Path(self.checkpoint_path).expanduser().absolute()

    @classmethod
    def from_stored_arguments(
        cls, stored: StoredArguments, overrides: Mapping[str, object]
    ) -> "TrainConfig":
        """Return the config of a resumed run, from `get_stored_arguments` and `resume`'s own."""
        arguments = {name: stored[name] for name in _STORED_ARGUMENTS if name in stored}
        if missing := [name for name in _STORED_ARGUMENTS if name not in {*stored, *overrides}]:
            raise ValueError(f"A checkpoint cannot hold functions: pass {missing} to resume again.")
        return cls(**{**arguments, **overrides})  # type: ignore[arg-type]

    def get_stored_arguments(self) -> StoredArguments:
        """Return the arguments that are plain data. `checkpoint_path` is never among them."""
        arguments = {name: getattr(self, name) for name in _STORED_ARGUMENTS}
        return {name: value for name, value in arguments.items() if not callable(value)}

    @property
    def has_rollouts(self) -> bool:
        return self.log_rollouts_venv is not None and self.log_rollouts_n_episodes > 0

    def compute_learning_rate_factor(self, index: int, length: int) -> float:
        """Return the factor on the learning rate of update `index` in a run of `length` updates."""
        schedule = self.lr_schedule if callable(self.lr_schedule) else _SCHEDULES[self.lr_schedule]
        factor = schedule(1 - index / length)
        if self.lr_schedule == "warmup_cosine":
            factor *= min(1, (index + 1) / (_WARMUP_FRACTION * length))
        return factor


def _check_name_or_function(argument: str, value: object, names: list[str | None]) -> None:
    if not callable(value) and value not in names:
        raise ValueError(f"{argument}={value!r} is not valid: pass one of {names}, or a function.")
